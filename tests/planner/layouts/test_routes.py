import math

import numpy as np
import pytest

from cost_models import Cluster
from planner.layouts.exchange import pieces, received_elements
from planner.layouts.links import links_of
from planner.layouts.routes import route
from planner.pins.resolve import parse_layout
from planner.tensors import TensorType
from tests.planner.layouts.drawing import DEVICE_COUNTS, lower_bound_elements, random_pin, random_shape
from tests.support import cluster_of


def drawn(seed, partial):
    random = np.random.default_rng(seed)
    shape, devices = random_shape(random), int(random.choice(DEVICE_COUNTS))
    return shape, *(parse_layout("x", random_pin(random, shape, devices, partial), shape, devices) for _ in range(2))


def route_of(shape, source, target, fewest_bytes):
    links = links_of(Cluster(**cluster_of(source.mesh.size)))
    return route(TensorType(shape, "float32"), source, target, links, fewest_bytes)


def index(box):
    return tuple(slice(*span) for span in box)


def scattered(terms, layout):
    """Each device's tile of its own term."""
    devices = range(layout.mesh.size)
    return [
        terms[layout.mesh.index(layout.partial)[each]][index(layout.box(terms.shape[1:], each))] for each in devices
    ]


def exchanged(shape, tiles, source, target):
    """The target's tiles, and how many elements each device got from the others."""
    results, received = [], []
    for device in range(len(tiles)):
        result, mine = np.zeros(target.local_shape(shape, device), int), pieces(shape, source, target, device)
        for piece in (each for each in mine if each.receiver == device):
            result[index(piece.target)] += tiles[piece.sender][index(piece.source)]
        results.append(result)
        received.append(sum(result[index(each.target)].size for each in mine if each.receiver == device != each.sender))
    return results, received


def gathered(shape, tiles, layout):
    """The whole tensor. It checks that copies agree."""
    terms = np.zeros((layout.mesh.count(layout.partial), *shape), int)
    for device, tile in enumerate(tiles):
        terms[layout.mesh.index(layout.partial)[device]][index(layout.box(shape, device))] = tile
    assert all(map(np.array_equal, scattered(terms, layout), tiles))
    return terms.sum(0)


@pytest.mark.parametrize("fewest_bytes", [False, True])
@pytest.mark.parametrize("seed", range(80))
def test_a_route_keeps_the_values_and_states_its_bytes(seed, fewest_bytes):
    shape, source, target = drawn(seed, partial=True)
    terms = np.random.default_rng(seed).integers(1, 1000, (source.mesh.count(source.partial), *shape))
    tiles = scattered(terms, source)
    for hop in route_of(shape, source, target, fewest_bytes):
        tiles, received = exchanged(shape, tiles, hop.source, hop.target)
        assert received == received_elements(shape, hop.source, hop.target).tolist()
        if hop.kind == "all_reduce":
            # A ring sums on the way, so it moves 2/g of what the pieces would.
            assert hop.recv_elements == pytest.approx(2 * max(received) / hop.source.mesh.count(hop.axes))
        else:
            assert hop.recv_elements == max(received)
        for group in hop.source.mesh.groups(hop.axes).tolist():
            assert {each.sender for each in pieces(shape, hop.source, hop.target, group[0])} <= set(group)
    assert np.array_equal(gathered(shape, tiles, target), terms.sum(0))


@pytest.mark.parametrize("seed", range(150))
def test_the_fewest_bytes_are_the_lower_bound(seed):
    shape, source, target = drawn(seed, partial=False)
    moved = sum(hop.recv_elements for hop in route_of(shape, source, target, True))
    assert moved == lower_bound_elements(shape, source, target)


@pytest.mark.parametrize("seed", range(60))
def test_a_canonical_layout_holds_the_same_slices(seed):
    shape, layout, _ = drawn(seed, partial=True)
    canonical = layout.canonical()
    assert canonical.canonical() == canonical
    assert all(layout.box(shape, device) == canonical.box(shape, device) for device in range(layout.mesh.size))


@pytest.mark.parametrize(
    ("source", "target", "kinds", "elements"),
    [
        ("S(0) R", "R R", ["all_gather"], 288),
        ("S(0) R", "S(1) R", ["all_to_all"], 144),
        ("S(0) R", "R S(1)", ["local", "all_gather"], 72),
        ("R R", "S(0) S(1)", ["local"], 0),
        ("S(0) R", "P R", ["local"], 0),
        ("R P", "R R", ["all_reduce"], 864),
        ("R P", "R S(0)", ["reduce_scatter"], 432),
        ("S(0) S(1)", "S(1) S(0)", ["all_to_all"], 72),
        ("P P", "S(0) R", ["reduce_scatter", "all_reduce"], 720),
    ],
)
def test_named_collectives_are_used_where_they_fit(source, target, kinds, elements):
    shape = (24, 24)
    ends = (parse_layout("x", {"mesh": [2, 4], "placements": each.split()}, shape, 8) for each in (source, target))
    hops = route_of(shape, *ends, True)
    assert ([hop.kind for hop in hops], sum(hop.recv_elements for hop in hops)) == (kinds, elements)


def test_a_small_partial_sum_is_not_sent_to_everyone_to_save_latency():
    shape = (8, 8)
    source = parse_layout("x", "{unreduced}", shape, 8)
    target = parse_layout("x", "{devices=[2,1,4]7,0,5,2,3,4,1,6 last_tile_dim_replicate}", shape, 8)
    assert sum(hop.recv_elements for hop in route_of(shape, source, target, True)) <= 1.4 * math.prod(shape)
