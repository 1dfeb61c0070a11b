import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardwright
from benchmarks.reports import unet_graph
from planner.pins.resolve import parse_layout
from tests.planner.reports.plans import large_mlp, mlp, pipelined, transformer
from tests.support import cluster_of, graph_of, random_plan

GRAPHS = {
    "uneven": (mlp(batch=7, width=10, inner=13), (2, 3)),
    "transformer": (transformer(layers=1, batch=4, seq=8), (2, 2)),
    "unet": (unet_graph(batch=2, size=8, width=4, depth=1), (2, 2)),
}


def slices(plan, notations, shape):
    """Each device's box, and which term of a sum it holds."""
    layout = plan.program.layouts[notations.layout]
    terms = layout.mesh.index(layout.partial).tolist()
    return [layout.box(shape, device) for device in range(plan.program.devices)], terms


def layouts_of(plan, name):
    if name in plan.tensors:
        return slices(plan, plan.tensors[name].layout, plan.tensors[name].shape)
    op = plan.ops[name]
    kernel = next(plan.program.kernels[step.kernel] for step in plan.program.steps() if getattr(step, "op", "") == name)
    shapes = [*(shape for shape, _ in kernel.operands), kernel.rule.result.shape]
    return [slices(plan, each, shape) for each, shape in zip((*op.inputs, op.output), shapes, strict=True)]


def lost(exported, *starts):
    return {name for loss in exported.losses if loss.reason.startswith(starts) for name in loss.names}


@pytest.mark.parametrize("target", ["mindspore", "paddle", "hlo", "dtensor"])
@pytest.mark.parametrize(("kind", "seed"), [("uneven", 0), ("uneven", 1), ("transformer", 0), ("unet", 0)])
def test_exported_strategies_given_back_reproduce_the_layouts(kind, seed, target):
    graph, mesh = GRAPHS[kind]
    plan = random_plan(graph, mesh, seed)
    exported = shardwright.export(plan, target)
    again = random_plan(graph, mesh, seed + 100, strategies=json.loads(exported.to_json()))
    inexact = lost(exported, "Only the cut counts")
    assert target == "mindspore" or not inexact
    for name in exported.strategies:
        if name in inexact:
            assert again.ops[name].strategy == plan.ops[name].strategy
        else:
            assert layouts_of(again, name) == layouts_of(plan, name), name
    weights = {name for name, held in plan.tensors.items() if held.kind != "input"}
    wanted = weights if target == "dtensor" else weights | plan.ops.keys()
    assert wanted - exported.strategies.keys() == lost(exported, "Left out")


def test_a_pipeline_comes_back_with_its_recipe():
    plan = pipelined()
    exported = shardwright.export(plan, "hlo")
    assert exported.recipe == {"tp": 2, "pp": 2, "virtual_stages": 1}
    again = shardwright.plan(
        graph=plan.graph, cluster=plan.cluster, strategies=exported.strategies, recipe=exported.recipe
    )
    assert all(
        again.ops[name].output.hlo == plan.ops[name].output.hlo for name in plan.ops if name in exported.strategies
    )
    assert "embed.weight" in lost(exported, "Pipeline rank 0") & lost(exported, "Pipeline rank 1")


@pytest.mark.parametrize("target", ["mindspore", "paddle", "hlo"])
def test_expert_parallelism_inside_data_parallelism_comes_back_as_a_dispatch(target):
    inputs = {"x": [64, 16], "choices": {"shape": [64, 2], "dtype": "int64"}, "gates": [64, 2]}
    graph = graph_of(inputs, {"up": [2, 2, 32, 16], "down": [2, 16, 32]}, [("moe", "moe", [*inputs, "up", "down"])])
    request = {"graph": graph, "cluster": "h100-sxm:1x4", "mode": "infer"}
    plan = shardwright.plan(request, recipe={"dp": 4, "ep": 2})
    again = shardwright.plan(request, strategies=shardwright.export(plan, target).strategies)
    for each in (plan, again):
        assert {(split.what, split.ways) for split in shardwright.explain(each).layers[0].splits} == {
            ("batch", 2),
            ("experts", 2),
        }


def test_mindspore_is_told_where_its_device_order_differs():
    on_slow_axis = {"mesh": [2, 2], "dims_mapping": [1, -1]}
    plan = shardwright.plan(graph=mlp(), cluster="cpu:4", strategies={"hidden": [on_slow_axis], "up": [[2, 1], [1, 2]]})
    exported = shardwright.export(plan, "mindspore")
    assert (exported.strategies["hidden"], exported.strategies["up"]) == ([[2, 1]], [[2, 1], [1, 2]])
    assert {"hidden", "up"} & lost(exported, "Only the cut counts hold, as MindSpore's fixed device order") == {
        "hidden"
    }


def test_tiles_that_dtensor_cuts_twice_are_not_hlo():
    twice = {"mesh": [2, 2], "placements": ["Shard(0)", "Shard(0)"]}
    plan = shardwright.plan(graph=mlp(width=10), cluster="cpu:4", strategies={"w1": twice})
    assert shardwright.export(plan, "dtensor").strategies["w1"] == twice
    assert "w1" in lost(shardwright.export(plan, "hlo"), "Left out, as its uneven", "Left out (ZeRO")


def test_a_parameter_held_in_another_view_is_exported_only_if_its_tiles_are_slices():
    ops = [("view", "reshape", ["qkv"], {"shape": [3, 4, 6]}), ("y", "mul", ["view", "x"])]
    graph, outcomes = graph_of({"x": [3, 4, 6]}, {"qkv": [12, 6]}, ops), set()

    def elements(layout, shape):
        whole = np.arange(72).reshape(shape)
        return [whole[tuple(slice(*span) for span in layout.box(shape, rank))].ravel().tolist() for rank in range(2)]

    for seed in range(12):
        plan = random_plan(graph, (2,), seed, mode="infer")
        held, exported = plan.tensors["qkv"], shardwright.export(plan, "hlo")
        if pin := exported.strategies.get("qkv"):
            stored = plan.program.layouts[held.layout.layout]
            assert elements(parse_layout("qkv", pin, (12, 6), 2), (12, 6)) == elements(stored, held.shape)
        else:
            assert "qkv" in lost(exported, "Left out")
        outcomes.add((held.layout.cuts, pin is not None))
    assert {((1, 2, 1), False), ((1, 1, 2), True)} <= outcomes


def test_an_unknown_target_is_refused():
    with pytest.raises(shardwright.InvalidInputError, match="Did you mean 'dtensor'"):
        shardwright.export(pipelined(), "tensor")


def test_distribute_tensor_gives_each_rank_our_slices(tmp_path):
    plans = [random_plan(mlp(batch=7, width=width, inner=12), (2, 2), seed) for seed in range(6) for width in (10, 8)]
    # Tensor parallelism and then FSDP cut one dim, against the order of the mesh's axes.
    plans.append(shardwright.plan(graph=large_mlp(), cluster=cluster_of(4), recipe={"fsdp": 2, "tp": 2}))
    cases = []
    for plan in plans:
        strategies = shardwright.export(plan, "dtensor").strategies
        assert strategies.keys() == {"w1", "w2"}
        for name, pin in strategies.items():
            held = plan.tensors[name]
            boxes = slices(plan, held.layout, held.shape)[0]
            assert [parse_layout(name, pin, held.shape, 4).box(held.shape, rank) for rank in range(4)] == boxes
            cases.append({**pin, "shape": held.shape, "boxes": boxes})
    assert any("process_ids" in case for case in cases)
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("distribute.py")
    done = subprocess.run([sys.executable, "-P", script, tmp_path], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == [str(len(cases))] * 4, done.stderr[-3000:]
