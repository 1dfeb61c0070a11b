import numpy as np
import pytest

from planner.errors import InvalidInputError
from planner.pins.hlo import print_hlo
from planner.pins.placements import print_mapping, print_placements
from planner.pins.resolve import parse_layout
from tests.planner.layouts.drawing import DEVICE_COUNTS, random_pin, random_shape


def rows(pin, size, devices):
    layout = parse_layout("x", pin, (size,), devices)
    return [list(range(*layout.box((size,), device)[0])) for device in range(devices)]


@pytest.mark.parametrize(
    ("pin", "held"),
    [
        ("{replicated}", [[0, 1, 2, 3]] * 4),
        ("{maximal device=2}", [[], [], [0, 1, 2, 3], []]),
        ("{devices=[4]2,0,3,1}", [[1], [3], [0], [2]]),
        ("sharding={devices=[4]<=[2,2]T(1,0)}", [[0], [2], [1], [3]]),
        ('{devices=[4]<=[4] metadata={op_name="w"}}', [[0], [1], [2], [3]]),
        ("{devices=[2,2]0,2,1,3 last_tile_dim_replicate}", [[0, 1], [2, 3]] * 2),
        ("{devices=[2,2]<=[4] last_tile_dims={replicated}}", [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ({"mesh": [2, 2], "dims_mapping": [1]}, [[0, 1], [2, 3]] * 2),
        ({"mesh": [2, 2], "dims_mapping": [[1, 0]]}, [[0], [2], [1], [3]]),
        ({"mesh": [4], "process_ids": [3, 2, 1, 0], "placements": ["Shard(dim=-1)"]}, [[3], [2], [1], [0]]),
        ([2], [[0, 1], [0, 1], [2, 3], [2, 3]]),
    ],
    ids=str,
)
def test_each_notation_gives_its_slices(pin, held):
    assert rows(pin, 4, 4) == held


def test_uneven_shards_follow_the_notations_own_rule():
    assert list(map(len, rows("{devices=[4]<=[4]}", 10, 4))) == [3, 3, 3, 1]
    assert list(map(len, rows({"mesh": [2, 2], "placements": ["Shard(0)", "Shard(0)"]}, 10, 4))) == [3, 2, 3, 2]
    assert list(map(len, rows("{devices=[4]<=[4]}", 5, 4))) == [2, 2, 1, 0]


def meaning(layout, shape):
    """Each device's slice, and the sets of devices that hold one term of a partial sum."""
    devices, term = range(layout.mesh.size), layout.mesh.index(layout.partial)
    boxes = [layout.box(shape, each) if all(layout.local_shape(shape, each)) else None for each in devices]
    return boxes, {frozenset(np.flatnonzero(term == each).tolist()) for each in term}


@pytest.mark.parametrize("seed", range(150))
def test_a_printed_layout_means_the_same(seed):
    random = np.random.default_rng(seed)
    shape, devices = random_shape(random), int(random.choice(DEVICE_COUNTS))
    pin = random_pin(random, shape, devices, partial=True)
    layout = parse_layout("x", pin, shape, devices).canonical()
    printed = {
        "hlo": print_hlo(layout, shape),
        "paddle": print_mapping(layout),
        "dtensor": print_placements(layout, shape),
    }
    own = "hlo" if isinstance(pin, str) else "dtensor" if "placements" in pin else "paddle"
    # Paddle's placements take any order of devices, but DTensor's do not.
    assert printed[own] is not None or (own == "dtensor" and "process_ids" in pin)
    for each in filter(None, printed.values()):
        assert meaning(parse_layout("x", each, shape, devices), shape) == meaning(layout, shape)


@pytest.mark.parametrize(
    ("pin", "words"),
    [
        ("{devices=[2,2]", "is not an HLO sharding"),
        ("{devices=[4]<=[4]}", "tiles 1 dims, but the tensor has 2"),
        ("{devices=[2,4]<=[8]}", "for 8 devices, but there are 4"),
        ("{devices=[2,2]0,1,1,3}", "each of the devices 0 to 3 once"),
        ("{devices=[2,2]<=[2,2]T(0,0)}", "must permute"),
        ("{devices=[2,1,2]<=[4] last_tile_dims={manual}}", "not manual"),
        ("{maximal device=4}", "no device 4"),
        ({"mesh": [2, 2], "dims_mapping": [0, 0]}, "used twice"),
        ({"mesh": [2, 2], "dims_mapping": [0, -1], "partial_dims": [0]}, "used twice"),
        ({"mesh": [2, 2], "dims_mapping": [2, -1]}, "no axis 2"),
        ({"mesh": [3], "dims_mapping": [0, -1]}, "has 3 devices, but there are 4"),
        ({"mesh": [4], "dim_mapping": [0, -1]}, "Did you mean 'dims_mapping'"),
        ({"mesh": [4], "placements": ["Shard(2)"]}, "names no dim"),
        ({"mesh": [4], "placements": ["Partial(max)"]}, "which is a sum"),
        (3, "must be an HLO string"),
    ],
    ids=str,
)
def test_a_bad_layout_is_refused_with_the_reason(pin, words):
    with pytest.raises(InvalidInputError, match=words):
        parse_layout("x", pin, (8, 8), 4)
