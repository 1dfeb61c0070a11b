import csv
import io

import pytest

import shardwright
from planner.loading import plan_from_dict
from planner.plan import Measurement
from tests.planner.reports.plans import data_parallel, hostile, large_mlp, mlp, pipelined
from tests.support import random_plan

RUN = Measurement(device="H100", backend="nccl", steps=3, step_time_s=0.5, peak_memory_bytes=2**30)


def test_it_names_the_layers_and_the_parts_behind_the_difference():
    comparison = shardwright.compare(data_parallel(), pipelined())
    assert comparison.warnings == []
    difference = next(each for each in comparison.differences if each.name == "layers.{0-5}.o")
    assert [str(layer.splits[0]) for layer in difference.layers] == ["batch 4", "row-parallel 2"]
    assert "pipeline bubble +" in comparison.causes[0]


def test_a_plan_does_not_differ_from_itself():
    comparison = shardwright.compare(pipelined(), pipelined())
    assert (comparison.differences, comparison.causes, comparison.warnings) == ([], [], [])


@pytest.mark.parametrize(
    ("graph", "fields", "words"),
    [
        (mlp(inner=64), {}, "different models"),
        (mlp(batch=16), {}, "different batches"),
        (mlp(), {"mode": "infer"}, "different modes"),
        (mlp(), {"training": {"optimizer": "sgd"}}, "training.optimizer (A: adamw; B: sgd)"),
    ],
)
def test_it_says_when_plans_are_not_comparable(graph, fields, words):
    (warning,) = shardwright.compare(random_plan(mlp(), (2,), 0), random_plan(graph, (2,), 0, **fields)).warnings
    assert words in warning


def test_another_cost_model_is_named_and_repricing_mends_it():
    old = pipelined().model_copy(update={"cost_model_version": "0"})
    assert "cost-model versions" in shardwright.compare(pipelined(), old).warnings[0]
    assert shardwright.compare(pipelined(), old, cluster="h100-sxm").warnings == []
    assert shardwright.reprice(old).id == pipelined().id


def test_repricing_gives_what_planning_the_same_program_there_gives():
    pins = {"up": [[1, 1], [1, 4]], "hidden": [[1, 4]], "down": [[1, 4], [4, 1]], "loss": [[4, 1], [4, 1]]}
    here, there = (
        shardwright.plan(
            graph=large_mlp(), cluster=f"{device}:1x4", strategies=pins, mode="infer", recipe={"micro_batch": 4096}
        )
        for device in ("h100-sxm", "a100-80gb")
    )
    repriced = shardwright.reprice(here, "a100-80gb")
    assert repriced.estimate == there.estimate
    assert repriced.collectives == there.collectives
    assert (repriced.baselines, repriced.search.status) == ((), "feasible")
    assert plan_from_dict(repriced.to_dict()).id == there.id != here.id


def test_repricing_finds_that_a_plan_no_longer_fits_and_refuses_another_size():
    small = shardwright.reprice(pipelined(), {"device": "h200", "memory_gib": 0.1})
    assert "does not fit" in str(shardwright.explain(small))
    with pytest.raises(shardwright.InvalidInputError, match="is for 4 devices, but h200:1x8 has 8"):
        shardwright.reprice(pipelined(), "h200:1x8")


def test_measured_runs_are_shown_only_on_their_own_cluster():
    measured = pipelined().model_copy(update={"measurements": (RUN,)})
    assert "H100, nccl" in str(shardwright.compare(data_parallel(), measured))
    moved = shardwright.compare(data_parallel(), measured, cluster="h200")
    assert moved.plans[1].measured_step_time_s is None
    assert "Measured runs are left out" in moved.warnings[0]


def test_csv_has_a_row_for_each_plan_and_no_formula():
    comparison = shardwright.compare(hostile(0), hostile(1), labels=["=1+1", "b,\n"])
    first, second = csv.DictReader(io.StringIO(comparison.to_csv()))
    assert (first["label"], second["label"]) == ("'=1+1", "b,\\n")
    assert first["model"].startswith("'=1+1<script>")
    assert float(second["step_time_s"]) == hostile(1).estimate.step_time_s


def test_one_plan_is_refused():
    with pytest.raises(shardwright.InvalidInputError, match="2 to 26 plans"):
        shardwright.compare(pipelined())
