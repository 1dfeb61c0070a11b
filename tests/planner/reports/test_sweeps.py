import csv
import io
from functools import cache

import pytest

import shardwright
from planner.reports.sweeps import Variations, requests_of
from planner.request import request_from
from tests.planner.reports.plans import large_mlp, mlp


@cache
def swept():
    """The weights, their gradients and AdamW's state take 512 MiB."""
    cluster = {"device": "h100-sxm", "devices_per_node": 2}
    return shardwright.sweep(graph=large_mlp(), cluster=cluster, devices=[2, 1], memory_gib=[0.45, 8])


def test_it_finds_the_smallest_cluster_that_fits_and_says_why_others_do_not():
    assert [(each.memory_gib, each.devices, each.fits) for each in swept().points] == [
        (0.45, 1, False), (0.45, 2, True), (8, 1, True), (8, 2, True),
    ]  # fmt: skip
    assert [each.cluster for each in swept().smallest] == ["h100-sxm:1x2", "h100-sxm:1x1"]
    assert "No plan fits" in str(swept())


def test_a_point_is_what_planning_it_alone_gives():
    alone = shardwright.plan(graph=large_mlp(), cluster={"device": "h100-sxm", "devices_per_node": 2, "memory_gib": 8})
    figures = swept().points[-1].figures
    assert figures.plan_id == alone.id
    assert figures.gpu_hours_per_1000_steps == pytest.approx(1000 * 2 * alone.estimate.step_time_s / 3600)


def test_csv_and_page_hold_every_point():
    rows = list(csv.DictReader(io.StringIO(swept().to_csv())))
    assert [(row["fits"], row["smallest"], bool(row["step_time_s"])) for row in rows[:2]] == [
        ("False", "False", False), ("True", "True", True),
    ]  # fmt: skip
    page = shardwright.report(swept())
    assert (page.count("<circle"), page.count("<title>No plan</title>")) == (3 * 3, 3 * 1)


def test_a_pin_that_a_setting_cannot_honour_is_a_row_and_not_a_misfit():
    sweep = shardwright.sweep(graph=mlp(), cluster="cpu:2", strategies={"hidden": [[2, 1]]}, devices=[1, 2])
    assert [each.fits for each in sweep.points] == [None, True]
    assert "need 2 devices" in sweep.points[0].reason


def test_another_device_type_has_its_own_memory_and_keeps_the_network():
    cluster = {"device": "h100-sxm", "devices_per_node": 8, "memory_gib": 10, "inter_node_gb_per_s": 12}
    request = request_from({"model": {"hf_config": {}, "batch": 4}, "cluster": cluster}, {})
    first, second = requests_of(request, Variations(device_types=["h200"], devices=[32], batches=[8, 16]))
    assert (first.cluster.name, first.cluster.spec.inter_node_gb_per_s) == ("h200:4x8", 12)
    assert first.cluster.spec.memory_gib > 100
    assert (first.model.batch, second.model.batch) == (8, 16)


@pytest.mark.parametrize(
    ("varied", "words"),
    [
        ({"batches": [8]}, "shapes are fixed"),
        ({"devices": [12]}, "do not fill nodes of 8"),
        ({"devices": [8], "cluster": "h200"}, "how many devices a node has"),
        ({"devices": [0]}, "greater than or equal to 1"),
        ({"device_types": ["h900"]}, "h900"),
        ({"devices": [4], "mesh": [8]}, "On h200:1x4"),
        ({"devices": [8, 16], "memory_gib": list(range(1, 200))}, "limit is 256"),
    ],
)
def test_bad_sweeps_are_refused_before_any_search(varied, words):
    with pytest.raises(shardwright.InvalidInputError, match=words):
        shardwright.sweep({"graph": mlp(), "cluster": "h200:1x8"}, **varied)
