from functools import partial

import pytest
import torch

import shardwright
from spmd_runtime.communication.backends import start_on_nccl
from spmd_runtime.communication.distributed import Distributed
from spmd_runtime.communication.in_process import InProcess
from spmd_runtime.generation import generate_tensors
from spmd_runtime.kernels import attention
from spmd_runtime.messages import AllGather, AllReduce, AllToAll, ReduceScatter
from spmd_runtime.simulation import run_all_ranks
from spmd_runtime.training.group import joined
from spmd_runtime.training.local_ranks import run_on_local_ranks
from spmd_runtime.verification import verify
from tests.spmd_runtime.checks import check_plan, on_real_rank
from tests.spmd_runtime.memory import measured_over_estimate, peak_bytes
from tests.spmd_runtime.models import expert_model, image_model, language_model, one_device_plan, plans_on_four_ranks
from tests.spmd_runtime.op_cases import CASES
from tests.spmd_runtime.strategies import check_every_strategy
from tests.support import cluster_of, graph_of, random_plan

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("floats", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.04)])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_kernel_under_every_strategy(case, floats, tolerance, monkeypatch):
    monkeypatch.setattr(attention, "MASKED_BLOCK_ROWS", 5)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    check_every_strategy(case, (3,), floats, GPU, tolerance)


def test_plans_verify():
    for plan in plans_on_four_ranks([0]):
        report = verify(plan, device="cuda")
        assert report.ok, report.summary


def test_a_bad_index_is_a_clear_error():
    plan = random_plan(language_model(1), (2,), 0)
    with pytest.raises(shardwright.ShardwrightError, match="an index is 11"):
        shardwright.simulate(plan, generate_tensors(plan.graph) | {"ids": torch.full((4, 12), 11)}, "cuda")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("settings", [{"micro_batch": 2}, {"training": {"compile": True}}], ids=str)
def test_fused_and_compiled_kernels(dtype, settings):
    check_plan(InProcess(1), GPU, one_device_plan(language_model(dtype=dtype), **settings))


def test_nccl_with_one_rank():
    with joined(device=GPU):
        assert torch.distributed.get_backend() == "nccl"
        communicator, values = Distributed(), torch.arange(6, device=GPU).bfloat16()
        check_plan(communicator, GPU, one_device_plan(language_model()))
        # A group of one needs no backend, so the calls that larger groups make are made here directly.
        for message in (AllReduce(values), AllGather(values), ReduceScatter(values), AllToAll(values, [6], [6])):
            (work,), result = start_on_nccl(torch.distributed.group.WORLD, message, True)
            work.wait()
            assert torch.equal(result(), values)


def test_two_real_ranks():
    """On one GPU they share it through gloo, and with two GPUs they use NCCL."""
    plans = [random_plan(graph, (2,), 0) for graph in (language_model(dtype="bfloat16"), image_model(), expert_model())]
    plans.append(random_plan(language_model(4), (1,), 0, pipeline_ranks=2, virtual_stages=2, micro_batches=4))
    assert run_on_local_ranks(2, partial(on_real_rank, plans, 60))[2] == "cuda"


def attention_plan(shape, devices, **attrs):
    tensors = {name: {"shape": shape, "dtype": "bfloat16", "requires_grad": True} for name in "qkv"}
    graph = graph_of(tensors, {}, [("attend", "attention", list("qkv"), attrs), ("loss", "sum", ["attend"])])
    strategies = {"attend": [[1, 1, devices, 1], [1] * 4, [1] * 4]}
    return shardwright.plan({"graph": graph, "cluster": cluster_of(devices), "strategies": strategies})


@pytest.mark.parametrize("window", [None, 1024])
def test_long_causal_attention_on_cut_queries_makes_no_square_mask(window):
    length = 32_768
    plan = attention_plan([1, 2, length, 64], 2, causal=True, window=window)
    tensors = generate_tensors(plan.graph)
    assert peak_bytes(lambda: shardwright.simulate(plan, tensors, GPU), GPU) < length**2 / 4
    assert verify(attention_plan([1, 2, 8192, 64], 2, causal=True, window=window), device=GPU).ok


def test_fused_attention_dropout_has_one_mask_in_both_passes():
    plan = attention_plan([1, 2, 256, 64], 2, causal=True, dropout=0.5)
    tensors = generate_tensors(plan.graph) | {"v": torch.ones(1, 2, 256, 64) / 64}
    found, again = (run_all_ranks(plan, tensors, GPU, exact_random=False).tensors for _ in range(2))
    # The loss is linear in the values.
    assert float((found["grad.v"].float() / 64).sum()) == pytest.approx(float(found["loss"]), rel=0.01)
    assert found["loss"] == again["loss"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "settings", [{}, {"recompute": "full"}, {"micro_batch": 2}, {"training": {"attention": "unfused"}}], ids=str
)
def test_real_memory_follows_the_estimate(dtype, settings):
    graph = language_model(8, dtype, batch=8, seq=2048, hidden=256, vocabulary=8192)
    ratio = measured_over_estimate(one_device_plan(graph, **settings), InProcess(1), GPU)
    print(f"measured over estimated memory, {dtype} {settings}: {ratio:.3f}")
    assert ratio == pytest.approx(1, abs=0.1)
