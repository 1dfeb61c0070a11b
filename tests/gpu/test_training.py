"""Training on CUDA. One rank uses NCCL; two use it too with two GPUs, and otherwise share one GPU over gloo."""

import json

import pytest
import torch
from torch.optim import AdamW

import shardwright
from spmd_runtime.training.launch import local_capacity, run_plan
from tests.spmd_runtime.training.models import (
    ADAMW,
    OneDevice,
    assert_close,
    assert_copies_agree,
    batches,
    decoder,
    plan_for,
    train,
)
from tests.spmd_runtime.training.pool import close_pools, on_ranks
from tests.spmd_runtime.training.test_launch import mlp

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
WIDTH, DATA = 32, batches(6)


@pytest.fixture(scope="module", autouse=True)
def own_pools():
    """Ranks that other tests started may have been shown no GPU."""
    close_pools()
    yield
    close_pools()


def start(seed=0, **request):
    model = decoder(seed, width=WIDTH)
    trainer = shardwright.parallelize(model, plan_for(model, **request))
    assert trainer.device.type == "cuda"
    return trainer, trainer.optimizer(AdamW, **ADAMW)


def reference_curve():
    reference = OneDevice(decoder(width=WIDTH))
    return train(reference, reference.optimizer(AdamW, **ADAMW), DATA)


@pytest.mark.parametrize("recipe", [{"tp": 2}, {"fsdp": 2}, {"pp": 2, "micro_batch": 1}], ids=str)
@on_ranks(2)
def test_training_follows_one_cpu(recipe):
    trainer, optimizer = start(recipe=recipe)
    assert_close(train(trainer, optimizer, DATA), reference_curve(), 1e-3)
    assert_copies_agree(trainer)
    share = [each[trainer.samples].cuda() for each in DATA[0]]
    assert_close(trainer.step_share(*share), trainer.evaluate(*DATA[0]))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@on_ranks(2)
def test_mixed_precision_stays_near_float32(precision):
    trainer, optimizer = start(recipe={"fsdp": 2}, training={"precision": precision})
    assert_close(train(trainer, optimizer, DATA[:3]), reference_curve()[:3], 5e-2)


@on_ranks(2)
def save_on_two(folder):
    trainer, optimizer = start(recipe={"tp": 2})
    train(trainer, optimizer, DATA[:3])
    trainer.save(folder, optimizer)


@on_ranks(1)
def resume_on_one(folder):
    trainer, optimizer = start(seed=1)
    trainer.load(folder, optimizer)
    curve = train(trainer, optimizer, DATA[3:])
    trainer.save(folder, optimizer)
    trainer.export(folder / "whole.safetensors")
    with torch.device("meta"):
        model = decoder(width=WIDTH)
    again = shardwright.parallelize(model, trainer.plan, weights=folder / "whole.safetensors")
    assert_close(again.evaluate(*DATA[0]), trainer.evaluate(*DATA[0]))
    return curve


def test_a_checkpoint_resumes_on_another_device_count(tmp_path):
    save_on_two(tmp_path)
    assert_close(resume_on_one(tmp_path), reference_curve()[3:], 1e-3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_is_verified_measured_and_traced(tmp_path, ranks):
    plan = shardwright.plan(graph=mlp(4096, 4096), cluster=f"h100-sxm:1x{ranks}", recipe={"tp": ranks})
    report = run_plan(plan, verify=True, trace_path=tmp_path / "trace.json", outputs_path=tmp_path / "out")
    assert report.verification["ok"] and report.losses[-1] != report.losses[0]
    assert report.device == local_capacity().device
    assert report.backend == ("nccl" if ranks <= local_capacity().count else "gloo")
    assert report.peak_memory_bytes == pytest.approx(plan.estimate.peak_memory_bytes, rel=0.25)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
