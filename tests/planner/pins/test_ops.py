"""Pins on ops, by cut counts and by layouts."""

import re

import pytest

import shardwright
from benchmarks.conformance.plans import checked_plan, mapped_slices, op, request, slices, with_loss
from tests.support import collective_counts

MATMUL = {"x": (8, 12), "w": (12, 6)}, op("y", "matmul", "x", "w"), (8, 6)
BROADCAST_MATMUL = {"x": (8, 12), "w": (2, 12, 6)}, op("y", "matmul", "x", "w"), (2, 8, 6)
ADD = {"x": (8, 6), "w": (6,)}, op("y", "add", "x", "w"), (8, 6)
OUTER = {"x": (8, 1), "w": (1, 6)}, op("y", "mul", "x", "w"), (8, 6)
ROW = {"x": (1, 6)}, op("y", "tanh", "x"), (1, 6)
GROUPS = {"x": (2, 8, 5, 5), "w": (8, 4, 2, 2)}, op("y", "conv", "x", "w", groups=2, padding=[[0, 0]] * 2), (2, 8, 4, 4)
HEADS = {"q": (2, 8, 4, 4), "k": (2, 2, 4, 4), "v": (2, 2, 4, 4)}, op("y", "attention", "q", "k", "v"), (2, 8, 4, 4)
LOSS = {"x": (8, 6), "labels": (8, 6)}, op("y", "cross_entropy", "x", "labels"), ()


def pinned(case, pin, devices=8):
    shapes, step, result = case
    return with_loss(request(devices, shapes, [step], {"y": pin}), result)


def on(mesh, *mappings):
    return [{"mesh": mesh, "dims_mapping": mapping} for mapping in mappings]


@pytest.mark.parametrize(
    ("case", "counts", "repeat"),
    [
        (MATMUL, [[2, 2], [2, 1]], 2),
        (MATMUL, [[1, 1], [1, 1]], 8),
        (MATMUL, [[1, 8], [8, 1]], 1),
        (ADD, [[2, 4], [4]], 1),
        (OUTER, [[4, 1], [1, 2]], 1),
        (ROW, [[2, 2]], 2),
        (GROUPS, [[2, 2, 1, 1], [2, 1, 1, 1]], 2),
        (GROUPS, [[2, 1, 1, 1], [4, 1, 1, 1]], 1),
        (GROUPS, [[2, 2, 1, 1], [1, 2, 1, 1]], 2),
        (GROUPS, [[1, 2, 1, 1], [4, 1, 1, 2]], 1),
        (HEADS, [[1, 4, 1, 1], [1, 2, 1, 1], [1, 2, 1, 1]], 2),
        (HEADS, [[2, 4, 1, 1], [2, 1, 1, 1], [2, 1, 1, 1]], 1),
        (LOSS, [[2, 4], [2, 4]], 1),
    ],
)
def test_cut_counts_are_honoured(case, counts, repeat):
    found = checked_plan(pinned(case, counts)).ops["y"]
    assert (list(map(list, found.strategy)), found.repeat) == (counts, repeat)


@pytest.mark.parametrize(
    ("case", "counts", "mesh", "mappings"),
    [
        (MATMUL, [[2, 2], [2, 1]], [2, 2, 2], [[0, 1], [1, -1]]),
        (BROADCAST_MATMUL, [[2, 1], [2, 1, 2]], [2, 2, 2], [[1, -1], [0, -1, 2]]),
        (HEADS, [[1, 4, 1, 1], [1, 2, 1, 1], [1, 2, 1, 1]], [2, 4], [None, [-1, 0, -1, -1], [-1, 0, -1, -1]]),
    ],
)
def test_ranks_hold_what_the_device_matrix_gives_them(case, counts, mesh, mappings):
    plan = shardwright.plan(pinned(case, counts))
    for found, mapping, shape in zip(plan.ops["y"].inputs, mappings, case[0].values(), strict=True):
        assert mapping is None or slices(plan, found, shape) == mapped_slices(mesh, mapping, shape)


@pytest.mark.parametrize(("output", "kind"), [([[2, 1]], "all_reduce"), ([[8, 1]], "reduce_scatter")])
def test_output_counts_choose_the_reduction(output, kind):
    shapes, step, _ = MATMUL
    plan = checked_plan(request(8, shapes, [step], {"y": {"inputs": [[2, 4], [4, 1]], "output": output}}))
    assert collective_counts(plan) == {kind: 1}


@pytest.mark.parametrize(
    ("case", "layouts", "strategy"),
    [
        (MATMUL, on([2, 3], [1, 0], [0, -1]), ((3, 2), (2, 1))),
        (MATMUL, on([2, 3], [1, 0], [-1, -1]), ((3, 2), (1, 1))),
        (ADD, on([2, 3], [0, 1], [-1]), ((2, 3), (1,))),
        (MATMUL, ["{maximal device=4}"] * 2, ((6, 1), (6, 1))),
        (MATMUL, ["{devices=[3,2]5,0,3,1,2,4}", "{maximal device=1}"], ((3, 2), (6, 1))),
        (MATMUL, [{"mesh": [2, 3], "placements": ["Partial()", "Shard(0)"]}, "{replicated}"], ((3, 1), (1, 1))),
        (ADD, [{"mesh": [2, 3], "placements": ["Partial()", "Shard(0)"]}, "{replicated}"], ((3, 1), (1,))),
        (ADD, [{"mesh": [2, 3], "placements": ["Shard(1)"] * 2}, "{devices=[6]<=[6]}"], ((1, 6), (6,))),
    ],
)
def test_layouts_in_any_notation_pin_an_op(case, layouts, strategy):
    assert checked_plan(pinned(case, layouts, 6)).ops["y"].strategy == strategy


def test_a_contracted_cut_leaves_a_partial_sum_as_in_paddle():
    output = shardwright.plan(pinned(MATMUL, on([2, 3], [1, 0], [0, -1]), 6)).ops["y"].output
    assert output.paddle == {"mesh": [2, 3], "dims_mapping": [1, -1], "partial_dims": [0]}


@pytest.mark.parametrize(
    ("case", "pin", "words"),
    [
        (
            MATMUL,
            [[1, 4], [2, 2]],
            "the contracted dim is cut 4 ways in x but 2 ways in w. Use [[1,4],[4,2]] or [[1,2],[2,2]].",
        ),
        (ADD, [[2, 4], [1]], "a shared dim is cut 4 ways in x but 1 way in w."),
        (GROUPS, [[1, 4, 1, 1], [1, 2, 1, 1]], "a shared dim is cut 4 ways in x"),
        (HEADS, [[1, 8, 1, 1], [1, 2, 1, 1], [1, 4, 1, 1]], "a shared dim is cut 2 ways in k but 4 ways in v."),
        (MATMUL, [[4, 2], [2, 2]], "the cuts need 16 devices, but there are 8."),
        (MATMUL, [[3, 1], [1, 1]], "the cuts need 3 devices, which does not divide 8."),
        (ROW, [[2, 2, 2]], "x has 2 dims"),
        (ROW, [[0, 1]], "the cut counts [0, 1] of x must be at least 1."),
        (MATMUL, [[2, 2]], "the pin must be a list with one entry for each of the op's inputs (x, w)"),
        (MATMUL, on([2, 4], [-1, 0], [1, -1]), "the contracted dim is cut 2 ways in x but 4 ways in w."),
        (MATMUL, on([2, 2, 2], [-1, 0], [1, -1]), "x and w give the tiles of a shared dim to different devices."),
        (MATMUL, on([2, 4], [0, -1], [-1, 0]), "no device holds some of the pairs of tiles"),
        (ROW, ["{unreduced}"], "x cannot be a partial sum, as tanh is not linear in it."),
        (ROW, {"input": [[1, 2]], "output": [1, 2]}, "unknown key 'input'. Did you mean 'inputs'?"),
    ],
)
def test_an_inconsistent_pin_is_refused_with_the_reason(case, pin, words):
    with pytest.raises(shardwright.StrategyError, match=re.escape(f"y: {words}")):
        shardwright.plan(pinned(case, pin))
