import json
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import shardwright
from planner.errors import DoesNotFitError, InvalidInputError, RunError
from shardwright.cli import app
from spmd_runtime.generation import generate_tensors
from spmd_runtime.training.launch import local_capacity, run_plan
from spmd_runtime.training.local_ranks import run_on_local_ranks
from tests.spmd_runtime.training.models import OneDevice, assert_close, batches, decoder, plan_for
from tests.spmd_runtime.training.pool import on_ranks
from tests.support import graph_of


def mlp(batch=256, width=256):
    ops = [("a", "matmul", ["x", "w1"]), ("b", "relu", ["a"]), ("c", "matmul", ["b", "w2"])]
    weights = {"w1": [width, width], "w2": [width, width]}
    return graph_of({"x": [batch, width], "y": [batch, width]}, weights, [*ops, ("loss", "mse_loss", ["c", "y"])])


def test_the_command_runs_verifies_traces_and_records(tmp_path):
    path, trace = tmp_path / "plan.json", tmp_path / "trace.json"
    (plan := shardwright.plan(graph=mlp(), cluster="cpu:1x2", recipe={"tp": 2})).save(path)
    handler = signal.getsignal(signal.SIGTERM)
    result = CliRunner().invoke(app, ["run", str(path), "--steps", "2", "--verify", "--record", "--trace", str(trace)])
    assert result.exit_code == 0, result.exception
    assert all(text in result.stdout for text in ("Measured", "Predicted", "Verified: equal", "Ranks: 2"))
    (measured,) = shardwright.load_plan(path).measurements
    assert (measured.device, measured.backend, measured.steps) == ("cpu", "gloo", 2)
    assert measured.peak_memory_bytes == pytest.approx(plan.estimate.peak_memory_bytes, rel=0.25)
    spans = {each["name"] for each in json.loads(trace.read_text())["traceEvents"]}
    assert "aten::_fused_adamw_" in spans
    assert spans & {"aten::mm", "mkldnn::_linear_pointwise"}
    assert signal.getsignal(signal.SIGTERM) == handler


@on_ranks(2)
def run_on_adopted_ranks(plan, **options):
    return run_plan(plan, **options)


def test_given_tensors_are_trained_and_written(tmp_path):
    model, (batch,) = decoder(), batches(1)
    tensors = {**dict(model.named_parameters()), "scale": model.scale, "tokens": batch[0], "labels": batch[1].int()}
    save_file(tensors | {"stray": torch.ones(1)}, tmp_path / "in")
    plan = plan_for(model, ranks=2, recipe={"pp": 2, "micro_batch": 2}, training={"optimizer": "sgd"})
    report = run_on_adopted_ranks(
        plan, steps=2, verify=True, tensors_path=tmp_path / "in", outputs_path=tmp_path / "out"
    )
    reference, losses = OneDevice(model), []
    optimizer = reference.optimizer(torch.optim.SGD)
    for _ in range(2):
        losses.append(reference.step(*batch).item())
        optimizer.step()
        optimizer.zero_grad()
    assert_close(report.losses, losses, 1e-6)
    assert_close(load_file(tmp_path / "out"), reference.state_dict() | {"scale": model.scale}, 1e-6)
    assert report.verification["ok"] and "'stray'" in report.warnings[0]


def test_inference_writes_outputs_and_generates_what_the_file_lacks(tmp_path):
    plan = shardwright.plan(graph=mlp(4, 4) | {"outputs": ["c"]}, cluster="cpu:1x2", mode="infer", recipe={"dp": 2})
    save_file({"w2": torch.eye(4)}, tmp_path / "in")
    report = run_on_adopted_ranks(plan, seed=7, tensors_path=tmp_path / "in", outputs_path=tmp_path / "out")
    generated = generate_tensors(plan.graph, 7)
    assert_close(load_file(tmp_path / "out"), {"c": (generated["x"] @ generated["w1"]).relu()})
    assert report.losses == []


def test_what_cannot_run_is_refused_before_any_rank_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("spmd_runtime.training.launch.run_on_local_ranks", None)
    with pytest.raises(
        DoesNotFitError, match=f"needs 128 ranks, and this machine can start {local_capacity().max_ranks}"
    ):
        run_plan(shardwright.plan(graph=mlp(), cluster="h100-sxm:16x8", recipe={"dp": 128}))
    with pytest.raises(DoesNotFitError, match="on one cpu, which has"):
        run_plan(shardwright.plan(graph=mlp(8, 2**20), cluster={"device": "cpu", "memory_gib": 2**17}))
    plan = shardwright.plan(graph=mlp(), cluster="cpu:1x2")
    for tensors, message in (({"w1": torch.ones(2)}, "w1 has the shape"), ({"w": torch.ones(2)}, "not in the plan")):
        save_file(tensors, tmp_path / "in")
        with pytest.raises(InvalidInputError, match=message):
            run_plan(plan, tensors_path=tmp_path / "in")
    with pytest.raises(InvalidInputError, match="Cannot write"):
        run_plan(plan, outputs_path=tmp_path / "absent" / "out")


def fail_on_rank_1(progress):
    if dist.get_rank() == 1:
        raise InvalidInputError("token 99 is out of range")
    dist.barrier()
    time.sleep(600)


def test_the_first_failure_ends_all_ranks_and_is_the_one_reported():
    with pytest.raises(InvalidInputError, match="Rank 1 failed: token 99 is out of range"):
        run_on_local_ranks(2, fail_on_rank_1)


def test_stopping_leaves_no_process():
    before = set(psutil.Process().children())
    with pytest.raises(RunError, match="stopped"):
        run_plan(shardwright.plan(graph=mlp(), cluster="cpu:1x2"), should_stop=lambda: True)
    assert set(psutil.Process().children()) <= before
