import json
from collections import Counter
from functools import partial

import pytest
import torch

import shardwright
from planner.layouts.layout import Layout
from planner.layouts.mesh import Mesh
from planner.program import Compute
from spmd_runtime.communication.communicator import converse
from spmd_runtime.communication.in_process import InProcess
from spmd_runtime.communication.moves import Reshard, transfer
from spmd_runtime.execution.wiring import kernel_axes
from spmd_runtime.executor import Executor
from spmd_runtime.generation import generate_tensors
from spmd_runtime.simulation import run_all_ranks
from spmd_runtime.training.local_ranks import run_on_local_ranks
from tests.spmd_runtime.checks import check_moves, check_plan, on_real_rank
from tests.spmd_runtime.models import language_model, plans_on_four_ranks
from tests.support import cluster_of, graph_of, random_plan

CPU = torch.device("cpu")
MOVE_KINDS = {"local", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "exchange", "halo"}


@pytest.fixture(scope="module")
def plans():
    return list(plans_on_four_ranks())


def test_moves_give_the_values_of_pieces():
    assert set(check_moves(InProcess(6), CPU, 300)) == MOVE_KINDS


def test_an_exchange_rounds_a_sum_alike_on_every_copy():
    mesh, group = Mesh((3,)), (0, 1, 2)
    reshard = Reshard((), Layout(mesh, (), partial=(0,)), Layout(mesh, ()))
    terms = torch.tensor([1.0, 1e8, -1e8])
    talks = [transfer("exchange", [reshard], device, group)([terms[device]], False) for device in group]
    assert converse(InProcess(3).collective(group, [group] * 3), talks) == [[0], [0], [0]]


def test_plans_match_the_reference_step_after_step(plans):
    for plan in plans:
        check_plan(InProcess(4), CPU, plan)


def test_moves_and_plans_on_real_gloo_ranks(plans, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    kinds, backend, _ = run_on_local_ranks(4, partial(on_real_rank, plans[6:], 120))
    assert (set(kinds), backend) == (MOVE_KINDS, "gloo")


class Counting(InProcess):
    """Counts collectives by message and group size."""

    def __init__(self, program):
        super().__init__(program.world_size)
        self.counts = Counter()

    def collective(self, ranks, groups):
        start = super().collective(ranks, groups)

        def counted(messages, overlap):
            self.counts[type(messages[0]).__name__, len(groups[0])] += 1
            return start(messages, overlap)

        return counted


def test_a_run_issues_the_collectives_that_the_plan_lists(plans):
    messages = {"all_reduce": "AllReduce", "all_gather": "AllGather", "reduce_scatter": "ReduceScatter"}
    for plan in plans:
        listed, communicator = Counter(), Counting(plan.program)
        for each in plan.collectives:
            if each.kind != "send_recv":
                listed[messages.get(each.kind, "AllToAll"), each.group_size] += each.runs
        if plan.program.pipeline_ranks > 1 and plan.mode == "train":
            listed["AllReduce", plan.program.pipeline_ranks] += 1  # The last stage tells the others the loss.
        for step in plan.program.steps():
            if isinstance(step, Compute) and plan.program.kernels[step.kernel].dispatch_axes:
                mesh, axes = kernel_axes(plan.program, step.kernel)
                listed["AllToAll", mesh.count(axes)] += plan.program.micro_batches  # Experts learn their token counts.
        run_all_ranks(plan, generate_tensors(plan.graph), communicator=communicator)
        assert communicator.counts == listed, plan.parallelism.summary


def test_the_callers_tiles_are_not_changed_and_gradients_share_no_memory():
    ops = [("sum", "add", ["a", "b"]), ("scaled", "mul", ["sum", "x"]), ("loss", "sum", ["scaled"])]
    for seed in range(8):
        plan = random_plan(graph_of({"x": [4, 6]}, {"a": [4, 6], "b": [4, 6]}, ops), (2,), seed)
        tensors, executor = generate_tensors(plan.graph), Executor(plan, InProcess(2))
        results = executor.run(executor.shard(tensors), executor.feed(tensors))
        gradients = [gradient for found in results.values() for gradient in found.gradients.values()]
        for number, gradient in enumerate(gradients):
            gradient.fill_(number)
        assert [gradient.unique().tolist() for gradient in gradients] == [[0], [1], [2], [3]]
        assert all(torch.equal(tensors[name], same) for name, same in generate_tensors(plan.graph).items())


def test_repeats_share_a_dropout_mask_and_other_tiles_and_steps_do_not():
    graph = graph_of({"x": [2, 256]}, {}, [("dropped", "dropout", ["x"])])
    request = {"graph": graph, "cluster": cluster_of(4), "mode": "infer", "strategies": {"dropped": [[2, 1]]}}
    plan, ones = shardwright.plan(request), {"x": torch.ones(2, 256)}
    first, again, later = (run_all_ranks(plan, ones, step=step, exact_random=False) for step in (0, 0, 1))
    dropped = first.tensors["dropped"]
    assert plan.ops["dropped"].repeat == 2 and not first.disagreements
    assert dropped.unique().tolist() == [0, 2] and not torch.equal(dropped[0], dropped[1])
    assert torch.equal(dropped, again.tensors["dropped"]) and not torch.equal(dropped, later.tensors["dropped"])
    executor = Executor(plan, InProcess(4))
    evaluated = executor.run(executor.shard({}), executor.feed(ones), dropout=False)
    assert torch.equal(executor.outputs(evaluated)["dropped"], ones["x"])


def test_recomputation_replays_dropout():
    request = {"graph": language_model(), "cluster": cluster_of(1)}
    kept, remade = (
        shardwright.plan(request | {"recipe": {"recompute": how, "micro_batch": 2}}) for how in ("none", "full")
    )
    assert any(op.recomputed for op in remade.ops.values())
    tensors = generate_tensors(kept.graph)
    torch.testing.assert_close(*(run_all_ranks(plan, tensors, exact_random=False).tensors for plan in (kept, remade)))


def test_a_job_of_another_size_is_refused(plans):
    with pytest.raises(shardwright.ShardwrightError, match="for 4 devices, but the job has 2 ranks"):
        Executor(plans[0], InProcess(2))


def test_a_trace_names_the_programs_steps(plans, tmp_path):
    tensors, executor = generate_tensors(plans[4].graph), Executor(plans[4], InProcess(4))
    with executor.trace(tmp_path / "trace.json"):
        executor.run(executor.shard(tensors), executor.feed(tensors))
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"conv", "conv (backward)"} <= names
