import re
import shutil
from html.parser import HTMLParser

import pytest

import shardwright
from benchmarks.reports import open_in_chromium
from planner.reports.pages.schedule import MEMORY_HEIGHT, Schedule
from planner.reports.pages.slices import held_tensors, slice_text
from tests.planner.reports.plans import HOSTILE, data_parallel, hostile, mlp, pipelined
from tests.support import graph_of, random_plan


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_and_nothing_is_loaded():
    comparison = shardwright.compare(hostile(0), hostile(1), labels=HOSTILE[:2])
    for page, scripts in ((shardwright.report(hostile()), 2), (shardwright.report(comparison), 0)):
        parsed = Parsed(page)
        assert [tag for tag, _ in parsed.tags].count("script") == scripts
        assert HOSTILE[0] in parsed.text
        assert not re.search("[\x1b\r\u202e]", page)
        attributes = [pair for _, attrs in parsed.tags for pair in attrs.items()]
        assert [value for key, value in attributes if key in ("src", "href", "style") or key.startswith("on")] == [
            "data:,"
        ]


@pytest.mark.parametrize("plan", [data_parallel, pipelined])
def test_the_memory_chart_reaches_the_plans_peak(plan):
    chart = Schedule(plan()).memory()
    highest = min(float(point.split(",")[1]) for point in chart.areas["transient_bytes"].split())
    top_bytes = 1.08 * plan().estimate.peak_memory_bytes
    assert (1 - highest / MEMORY_HEIGHT) * top_bytes == pytest.approx(plan().estimate.peak_memory_bytes, rel=1e-3)


def test_the_timeline_shows_each_ranks_micro_batches_and_its_bubble():
    schedule = Schedule(pipelined())
    first, second = schedule.ranks().rows
    assert [mark.label for mark in first.numbers] == list("01021323")
    starts = [float(re.match(r"M([\d.]+)", row.paths["forward"])[1]) for row in (first, second)]
    assert starts[0] == schedule.time.start < starts[1] - 10


def test_a_tile_names_the_devices_that_hold_it():
    pin = "{devices=[1,2,2]<=[2,2]T(1,0) last_tile_dim_replicate}"
    plan = shardwright.plan(graph=mlp(inner=33), cluster="cpu:4", strategies={"w1": pin})
    (w1,) = (each for each in held_tensors(plan) if each.name == "w1")
    assert [tile.title for tile in w1.tiles()] == ["[0:16, 0:17] on 0,2", "[0:16, 17:33] on 1,3"]


@pytest.mark.parametrize(
    "graph",
    [
        graph_of({"x": []}, {}, [("y", "identity", ["x"])]),
        graph_of({"x": [4], "unused": [2]}, {"w": [4]}, [], ["x", "w"]),
        graph_of({"x": [0, 4]}, {"w": [4, 4]}, [("y", "matmul", ["x", "w"])]),
    ],
    ids=["scalar", "no ops", "empty"],
)
@pytest.mark.parametrize("devices", [1, 2])
def test_degenerate_plans_have_every_report(graph, devices):
    plan = shardwright.plan(graph=graph, cluster=f"cpu:{devices}", mode="infer")
    assert plan.id in shardwright.report(plan)
    assert "inference" in str(shardwright.explain(plan))
    assert "2 plans compared" in shardwright.report(shardwright.compare(plan, plan, cluster="h200"))
    assert "x" in shardwright.export(plan, "hlo").strategies


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_shows_any_devices_slices_without_a_console_message(tmp_path):
    plan = random_plan(mlp(batch=7, width=10, names=HOSTILE), (2, 3), 1)
    (tmp_path / "report.html").write_text(shardwright.report(plan).replace('value="0"', 'value="5"'), encoding="utf-8")
    dom, messages = open_in_chromium(tmp_path / "report.html")
    assert messages == []
    expected = [slice_text(each.layout.box(each.shape, 5)) for each in held_tensors(plan)]
    assert re.findall(r'slice">([^<]*)<', dom) == expected
