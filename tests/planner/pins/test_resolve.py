"""Names and globs."""

import pytest

import shardwright
from benchmarks.conformance.plans import checked_plan, op
from tests.support import cluster_of

COLUMNS, ROWS = "{devices=[1,4]<=[4]}", "{devices=[4,1]<=[4]}"


def stack(pins, layers=2):
    ops, last = [], "x"
    for layer in range(layers):
        up, act, down, out = (f"layers.{layer}.{name}" for name in ("up", "act", "down", "out"))
        ops += [op(up, "matmul", last, f"{up}.weight"), op(act, "tanh", up)]
        ops += [op(down, "matmul", act, f"{down}.weight"), op(out, "add", down, last)]
        last = out
    graph = {
        "inputs": [{"name": name, "shape": [8, 4]} for name in ("x", "target")],
        "parameters": [{"name": each["inputs"][1], "shape": [4, 4]} for each in ops if each["op"] == "matmul"],
        "ops": [*ops, op("loss", "mse_loss", last, "target")],
        "outputs": ["loss"],
    }
    return {"graph": graph, "cluster": cluster_of(4), "strategies": pins}


def test_globs_reach_every_folded_layer_and_an_exact_name_wins():
    shuffled = "{devices=[4,1]2,0,3,1}"
    pins = {
        "layers.*.up.weight": COLUMNS,
        "layers.5.up.weight": shuffled,
        "layers.*.down": [[1, 4], [4, 1]],
        "layers.19.down": [[2, 1], [1, 2]],
        "layers.7.act": ROWS,
    }
    plan = shardwright.plan(stack(pins, layers=20))
    assert plan.ops["layers.7.up"].template != "layers.7.up"
    for layer in range(20):
        assert plan.tensors[f"layers.{layer}.up.weight"].layout.hlo == (shuffled if layer == 5 else COLUMNS)
        assert plan.ops[f"layers.{layer}.down"].strategy == (((2, 1), (1, 2)) if layer == 19 else ((1, 4), (4, 1)))
    values = plan.program.values
    assert (4, 1) in [plan.program.layouts[each.layout].counts for each in values if each.tensor == "layers.7.act"]


def test_globs_in_different_notations_may_agree():
    pins = {"*.up.weight": COLUMNS, "*.0.up.w*": {"mesh": [2, 2], "placements": ["Shard(1)", "Shard(1)"]}}
    pins |= {"*.down": [[1, 4], [4, 1]], "*.0.dow?": [COLUMNS, ROWS]}
    assert checked_plan(stack(pins)).tensors["layers.0.up.weight"].layout.hlo == COLUMNS


def test_a_tied_weight_is_pinned_by_any_of_its_names():
    given = stack({"head.weight": ROWS})
    given["graph"]["parameters"][0]["aliases"] = ["head.weight"]
    assert shardwright.plan(given).tensors["layers.0.up.weight"].layout.hlo == ROWS


@pytest.mark.parametrize(
    ("pins", "words"),
    [
        (
            {"*.weight": ROWS, "*.up.weight": COLUMNS},
            r"layers.0.up.weight: the pins '\*.up.weight' and '\*.weight' disagree",
        ),
        ({"layers.0.upp": ROWS}, "matches no tensor or op. Did you mean 'layers.0.up'"),
        ({"*.weight": [[2, 2]]}, "matches no op"),
        ({"up.weight": ROWS}, r"Did you mean '\*.up.weight'"),
        ({"x": [[2, 2]]}, "x: a list pins an op, but this is a tensor"),
        (
            {"*.up.weight": "{unreduced}"},
            r"layers.0.up.weight \(pinned by '\*.up.weight'\): a parameter or buffer cannot",
        ),
        ({"layers.0.up": {"output": None}}, "the pin is empty"),
    ],
)
def test_a_pin_that_cannot_be_placed_is_refused(pins, words):
    with pytest.raises(shardwright.StrategyError, match=words):
        shardwright.plan(stack(pins))
