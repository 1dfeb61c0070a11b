import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import shardwright
from planner.errors import DoesNotFitError, InvalidInputError, RunError
from planner.graph.schema import Graph
from shardwright.cli import app
from spmd_runtime.communication import in_process
from spmd_runtime.generation import generate_tensors
from spmd_runtime.kernels import KERNELS
from spmd_runtime.simulation import simulate
from spmd_runtime.verification import verify
from tests.spmd_runtime.models import image_model, language_model
from tests.support import cluster_of, graph_of, random_plan


@pytest.fixture(scope="module")
def plan():
    strategies = {"x0": [[2, 1], [1, 1]], "loss": [[1, 1, 2], [1, 1]]}
    return shardwright.plan({"graph": language_model(1), "cluster": cluster_of(2), "strategies": strategies})


@pytest.fixture
def tensors(plan):
    return generate_tensors(plan.graph)


def test_arrays_aliases_and_spare_names_are_accepted(plan, tensors):
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    arrays |= {"head.weight": arrays.pop("table").astype(np.float64), "ids": arrays["ids"].astype(np.int32), "spare": 0}
    torch.testing.assert_close(simulate(plan, arrays), simulate(plan, tensors))


def test_results_have_the_graphs_shapes_and_dtypes():
    plan = random_plan(language_model(1, "bfloat16"), (2, 3), 0)
    found = simulate(plan, generate_tensors(plan.graph))
    assert set(found) == {"loss", *(f"grad.{parameter.name}" for parameter in plan.graph.parameters)}
    for parameter in plan.graph.parameters:
        gradient = found[f"grad.{parameter.name}"]
        assert (gradient.shape, gradient.dtype) == (parameter.shape, torch.bfloat16)


def test_unused_parameters_get_zeros_and_buffers_their_update():
    plan = random_plan(image_model(), (2,), 0)
    tensors = generate_tensors(plan.graph)
    found = simulate(plan, {name: tensor for name, tensor in tensors.items() if name != "unused"})
    mean = torch.nn.functional.conv2d(tensors["image"], tensors["weight"], padding=1).mean((0, 2, 3))
    torch.testing.assert_close(found["update.running"], tensors["running"] + mean)
    assert found["grad.unused"].tolist() == [0, 0] and found["grad.image"].shape == (3, 2, 9, 7)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ids", lambda ids: ids[:, :5], r"ids has the shape \[4, 5\], but the plan is for \[4, 12\]"),
        ("ids", lambda ids: ids + 0.5, "ids is float32, but the plan is for int64"),
        ("ids", lambda ids: ids.fill_(11), "x0: an index is 11, but must be from 0 to 10"),
        ("ids", lambda ids: ids.fill_(-1), "x0: an index is -1"),
        ("labels", lambda labels: labels.fill_(-100), "a label other than the ignored 3 is -100"),
        ("table", lambda table: table.to("meta"), "table is on the meta device"),
        ("table", lambda _: "weights.bin", "table must be a tensor or an array"),
        ("head.weight", lambda _: torch.zeros(11, 16), "one tied weight, but differ"),
    ],
)
def test_bad_tensors_are_refused(plan, tensors, name, change, message):
    with pytest.raises(InvalidInputError, match=message):
        simulate(plan, tensors | {name: change(tensors.get(name))})


def test_a_misspelt_name_and_an_unknown_device_are_refused(plan, tensors):
    with pytest.raises(InvalidInputError, match="Give cpu, cuda"):
        simulate(plan, tensors, "gpu")
    tensors["label"] = tensors.pop("labels")
    with pytest.raises(InvalidInputError, match=r"'labels' .* is missing\. Did you mean 'label'"):
        simulate(plan, tensors)


def test_generated_tensors_depend_only_on_the_seed_and_the_name():
    small, large = (generate_tensors(Graph.model_validate(language_model(layers)), 3) for layers in (1, 2))
    assert all(torch.equal(tensor, large[name]) for name, tensor in small.items())
    assert not torch.equal(large["layer0.q.weight"], large["layer1.q.weight"])
    assert float(small["layer0.q.weight"].std()) == pytest.approx(16**-0.5, rel=0.2)


def test_generated_indices_fit_every_reader_through_views():
    ops = [
        ("flat", "reshape", ["ids"], {"shape": [400]}),
        ("few", "embedding", ["small", "flat"]),
        ("many", "embedding", ["large", "ids"]),
    ]
    graph = graph_of({"ids": {"shape": [20, 20], "dtype": "int64"}}, {"small": [5, 2], "large": [50, 2]}, ops)
    assert generate_tensors(Graph.model_validate(graph))["ids"].unique().tolist() == [0, 1, 2, 3, 4]


def test_verify_finds_a_wrong_backward(plan, monkeypatch):
    assert verify(plan).ok
    right = KERNELS["gelu"]
    monkeypatch.setitem(
        KERNELS, "gelu", lambda site, **attrs: right(site, **attrs)._replace(backward=lambda up, *_: [up])
    )
    wrong = {tensor.name for tensor in verify(plan).tensors if not tensor.ok}
    assert "grad.layer0.out.bias" in wrong and "loss" not in wrong


def test_verify_finds_copies_that_disagree(monkeypatch):
    graph = graph_of({"x": [4, 4]}, {"w": [4, 4]}, [("y", "matmul", ["x", "w"]), ("loss", "sum", ["y"])])
    plan = shardwright.plan({"graph": graph, "cluster": cluster_of(2), "recipe": {"dp": 2, "zero": 0}})
    right = in_process._replies
    monkeypatch.setattr(in_process, "_replies", lambda sent: [each + at for at, each in enumerate(right(sent))])
    assert [(tensor.error < 1e-5, tensor.copies_agree) for tensor in verify(plan).tensors] == [(True, False)] * 2


def test_verify_does_not_pass_on_nan(plan):
    assert "NaN" in verify(plan, tensors={"head.weight": torch.full((11, 16), torch.nan)}).worst.problem


def test_verify_refuses_what_this_machine_cannot_hold():
    graph = graph_of({"x": [2**20, 2**20]}, {}, [("y", "relu", ["x"])])
    plan = shardwright.plan({"graph": graph, "cluster": cluster_of(256), "mode": "infer", "mesh": [256]})
    with pytest.raises(DoesNotFitError, match="all 256 ranks"):
        verify(plan)


def test_the_command_reports_a_match_and_fails_on_a_mismatch(plan, tmp_path):
    path, weights = str(tmp_path / "plan.json"), str(tmp_path / "weights.safetensors")
    plan.save(path)
    matching = CliRunner().invoke(app, ["verify", path])
    assert matching.exit_code == 0 and "7 of 7 tensors match" in matching.output
    save_file({"table": torch.full((11, 16), torch.nan)}, weights)
    assert isinstance(CliRunner().invoke(app, ["verify", path, "--tensors", weights]).exception, RunError)
    assert isinstance(CliRunner().invoke(app, ["verify", path, "--tensors", path]).exception, InvalidInputError)
