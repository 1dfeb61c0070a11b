import json
import subprocess
import sys
from dataclasses import replace

import pytest

import shardwright
from planner.plan import Measurement
from tests.planner.reports.plans import data_parallel, large_mlp, mlp, pipelined, transformer
from tests.support import graph_of, random_plan


def test_repeated_layers_fold_under_the_models_names_with_the_fields_words():
    layers = {layer.name: layer for layer in shardwright.explain(pipelined()).layers}
    assert layers["layers.{0-5}.q"].strategy == "column-parallel 2"
    assert layers["layers.{0-5}.attention"].strategy == "heads 2"
    assert layers["layers.{0-5}.o"].strategy == "row-parallel 2, reduce-scatter over 2"
    assert layers["layers.{0-5}.norm"].strategy == "sequence 2, all-gather over 2"
    assert not any("q_heads" in name for name in layers)


def test_the_text_is_one_screen_with_the_decision_and_the_baselines():
    plan = data_parallel()
    text = str(shardwright.explain(plan))
    assert len(text.splitlines()) <= 50
    for words in (plan.parallelism.summary, "tokens/s", "MFU", "Repeated calculation", "ZeRO-3 over 4", "DDP"):
        assert words in text


@pytest.mark.parametrize("plan", [data_parallel, pipelined])
def test_layers_add_up_to_the_plan(plan):
    plan = plan()
    explanation, ranks = shardwright.explain(plan), plan.program.pipeline_ranks
    moved_s = sum(each.time_s * each.runs for each in plan.collectives) / ranks
    compute_s = sum(op.time_s for op in plan.ops.values()) / ranks
    assert sum(layer.compute_s for layer in explanation.layers) == pytest.approx(compute_s)
    assert sum(layer.communication_s + layer.overlapped_s for layer in explanation.layers) == pytest.approx(moved_s)
    assert sum(each.time_s for each in explanation.traffic) == pytest.approx(moved_s)
    assert explanation.figures.tokens_per_s == pytest.approx(8 * 1024 / plan.estimate.step_time_s)


def test_a_layers_memory_is_its_state_and_what_the_backward_keeps():
    recipe = {"dp": 2, "zero": 0, "recompute": "none", "micro_batch": 4}
    plan = shardwright.plan(graph=mlp(), cluster="cpu:2", recipe=recipe, strategies={"hidden": [[2, 1]]})
    layers = {layer.name: layer for layer in shardwright.explain(plan).layers}
    assert layers["up"].state_bytes == 4 * 16 * 32 * 4
    assert layers["hidden"].saved_bytes == 4 * 32 * 4


def test_repeated_calculation_and_a_run_are_shown():
    plan = shardwright.plan(graph=large_mlp(), cluster="h100-sxm:1x4", strategies={"up": [[2, 1], [1, 1]]})
    run = Measurement(
        device="H100", backend="nccl", steps=3, step_time_s=2 * plan.estimate.step_time_s, peak_memory_bytes=None
    )
    text = str(shardwright.explain(plan.model_copy(update={"measurements": (run,)})))
    assert "batch 2 x repeated 2" in text
    assert "costs nothing" not in text
    assert "(+100.0%), measured on H100, nccl" in text


def test_an_alternative_costs_what_pinning_it_would():
    """The middle one of three ops changes, with its neighbours pinned, and the whole plan is priced anew."""
    ops = [("a", "tanh", ["x"]), ("b", "matmul", ["a", "y"]), ("c", "tanh", ["b"]), ("loss", "mse_loss", ["c", "t"])]
    inputs = {"x": {"shape": [4096, 2048], "requires_grad": True}, "y": [2048, 4096], "t": [4096, 4096]}
    request = {"graph": graph_of(inputs, {}, ops), "cluster": "h100-sxm:1x4", "mesh": [4]}

    def pinned(cuts):
        pins = {"a": [[4, 1]], "b": [list(each) for each in cuts], "c": [[4, 1]], "loss": [[4, 1], [4, 1]]}
        return shardwright.plan(request, strategies=pins, recipe={"recompute": "none", "micro_batch": 1024})

    plan = pinned([[4, 1], [1, 1]])
    found = {each.splits: each for each in shardwright.alternatives(plan, "b").alternatives}
    assert found["batch 4"].is_planned
    for splits in ("column-parallel 4", "row-parallel 4", "repeated 4"):
        extra_s = pinned(found[splits].cuts).estimate.step_time_s - plan.estimate.step_time_s
        assert found[splits].total_s - found["batch 4"].total_s == pytest.approx(extra_s, rel=0.03)


def test_an_op_is_found_by_its_folded_name_and_a_typo_gets_a_suggestion():
    found = shardwright.alternatives(pipelined(), "layers.{0-5}.o")
    assert (found.name, found.copies) == ("layers.0.o", 6)
    assert "* row-parallel 2" in str(found)
    with pytest.raises(shardwright.InvalidInputError, match=r"Did you mean 'layers\.0\.attention'"):
        shardwright.alternatives(pipelined(), "layers.0.atention")


@pytest.mark.parametrize("seed", range(3))
def test_every_op_of_any_plan_has_its_planned_row(seed):
    plan = random_plan(transformer(layers=1, batch=6, seq=6), (2, 3), seed)
    for name, op in plan.ops.items():
        (planned,) = (each for each in shardwright.alternatives(plan, name).alternatives if each.is_planned)
        assert planned.cuts == op.strategy
    assert json.loads(shardwright.explain(plan).to_json())["figures"]["plan_id"] == plan.id


def test_a_plan_whose_description_was_edited_is_refused():
    plan = data_parallel()
    head = replace(plan.ops["head"], output=replace(plan.ops["head"].output, layout=10**6))
    for ops in ({}, {**plan.ops, "head": head}):
        with pytest.raises(shardwright.InvalidInputError, match="edited or damaged"):
            shardwright.explain(plan.model_copy(update={"ops": ops}))


def test_reports_load_neither_the_search_nor_torch():
    code = (
        "import sys, shardwright.cli, shardwright as s;"
        "s.explain, s.alternatives, s.compare, s.export, s.report, s.sweep;"
        "print([name for name in ('ortools', 'torch', 'fastapi', 'planner.search') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
