import pytest
import torch

from spmd_runtime.communication.in_process import InProcess
from spmd_runtime.executor import Executor
from spmd_runtime.generation import generate_tensors
from tests.spmd_runtime.checks import check_plan
from tests.spmd_runtime.memory import measured_over_estimate
from tests.spmd_runtime.models import language_model, one_device_plan

CPU = torch.device("cpu")


def operator_counts(plan):
    tensors, executor = generate_tensors(plan.graph), Executor(plan, InProcess(1))
    with torch.profiler.profile() as profile:
        executor.run(executor.shard(tensors), executor.feed(tensors))
    return {event.key: event.count for event in profile.key_averages()}


def test_a_bias_and_an_accumulation_run_inside_the_product():
    plan = one_device_plan(language_model(1), micro_batch=2)
    counts = operator_counts(plan)
    assert (counts["aten::addmm"], counts["aten::addmm_"]) == (2, 3)
    check_plan(InProcess(1), CPU, plan)


def test_fusion_groups_are_traced_forward_and_backward_once_for_all_layers(monkeypatch):
    """Inductor itself takes too long here. The GPU tests run it."""
    traces = []
    monkeypatch.setattr(torch, "compile", lambda graph, **_: traces.append(graph.code) or graph)
    counts = []
    for layers in (2, 4):
        check_plan(InProcess(1), CPU, one_device_plan(language_model(layers), training={"compile": True}))
        counts.append(len(traces))
    assert counts[1] == 2 * counts[0]
    assert any("gelu.default" in code and "add.Tensor" in code for code in traces)
    assert any("gelu_backward" in code and "mul" in code for code in traces)


@pytest.mark.parametrize(
    "settings",
    [{}, {"recompute": "full"}, {"micro_batch": 2}, {"training": {"attention": "unfused"}}],
    ids=str,
)
def test_real_memory_follows_the_estimate(settings):
    graph = language_model(4, batch=8, seq=128, hidden=64, vocabulary=512)
    assert measured_over_estimate(one_device_plan(graph, **settings), InProcess(1), CPU) == pytest.approx(1, abs=0.1)
