"""Each training setting changes the program, or only its price, in the way that its description says."""

from collections import Counter
from functools import cache

import pytest

import shardwright
from planner.frontends.pytorch.huggingface import capture_spec
from planner.planning import price_recipe
from planner.program import Compute, Move, SendRecv
from planner.request import ModelSpec, request_from

LAYERS, BATCH = 4, 8
FULL = {"dp": 1, "recompute": "full"}
PIPELINE = {"dp": 2, "tp": 2, "pp": 2, "zero": 1, "micro_batch": 1, "sequence_parallel": False}


@cache
def llama(hidden=1024, seq=2048, vocabulary=32768, dtype="bfloat16"):
    config = {"model_type": "llama", "num_hidden_layers": LAYERS, "num_attention_heads": 4, "dtype": dtype}
    config |= {"hidden_size": hidden, "intermediate_size": 4 * hidden, "vocab_size": vocabulary}
    return capture_spec(ModelSpec(hf_config=config, batch=BATCH, seq=seq))


def fields(recipe, graph=None, **training):
    devices = recipe.get("dp", 1) * recipe.get("tp", 1) * recipe.get("pp", 1)
    recipe = {"micro_batch": BATCH // recipe.get("dp", 1), "recompute": "none", "virtual_stages": 1} | recipe
    return {"graph": graph or llama(), "cluster": f"h100-sxm:{devices}", "recipe": recipe, "training": training}


def priced(recipe, **training):
    return price_recipe(request_from(fields(recipe, **training), {}))


def recomputed(program, op):
    steps = (step for stage in program.stages for step in stage.backward if isinstance(step, Compute))
    return Counter(step.op.split(".")[-1] for step in steps if program.kernels[step.kernel].op == op)


def test_pricing_a_recipe_gives_the_plans_estimate():
    assert priced(PIPELINE).estimate == shardwright.plan(fields(PIPELINE)).estimate


def test_a_recipe_that_does_not_fit_is_still_priced():
    cluster = {"device": "h100-sxm", "memory_gib": 1}
    estimate = price_recipe(request_from(fields({"dp": 1}), {"cluster": cluster})).estimate
    assert not estimate.fits
    assert estimate.peak_memory_bytes == pytest.approx(priced({"dp": 1}).estimate.peak_memory_bytes, rel=0.01)


def test_only_whole_blocks_repeat_their_last_matmul():
    assert recomputed(priced(FULL).program, "matmul")["down_proj"] == 0
    assert recomputed(priced(FULL, recompute_whole_blocks=True).program, "matmul")["down_proj"] == LAYERS


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("scope", "matmuls", "has_norms"),
    [("cheap", set(), True), ("attention", set(), False), ("alternate_matmuls", {"k_proj", "o_proj", "up_proj"}, True)],
)
def test_what_selective_recomputes(scope, matmuls, has_norms, whole):
    settings = {"attention": "unfused", "selective": scope, "recompute_whole_blocks": whole}
    program = priced({"dp": 1, "recompute": "selective"}, **settings).program
    assert set(recomputed(program, "matmul")) == matmuls
    assert bool(recomputed(program, "rms_norm")) == has_norms
    assert recomputed(program, "attention").total() == LAYERS


@pytest.mark.parametrize(("split", "layers"), [("equal", [2, 2]), ("balanced", [3, 1])])
def test_stages_have_equal_blocks_or_equal_times(split, layers):
    program = priced(PIPELINE, stage_split=split).program
    forward = ([step.op for step in stage.forward if isinstance(step, Compute)] for stage in program.stages)
    assert [sum(op.endswith("q_proj") for op in ops) for ops in forward] == layers


def test_without_overlap_a_stage_sends_its_gradient_before_it_reduces_its_weights():
    steps = priced(PIPELINE, overlap=False).program.stages[1].backward
    send = max(place for place, step in enumerate(steps) if isinstance(step, SendRecv))
    reductions = [place for place, step in enumerate(steps) if isinstance(step, Move) and step.when == "last"]
    assert min(place for place in reductions if steps[place].kind != "local") > send


def test_zero_1_holds_one_16_bit_copy_of_the_weights_and_a_share_of_the_masters():
    weights = sum(parameter.type.bytes for parameter in llama().parameters) / 2
    memory = priced({"dp": 2, "zero": 1, "micro_batch": 1}).estimate.memory
    assert memory.parameters_bytes == pytest.approx((2 + 4 / 2) * weights, rel=0.001)


@pytest.mark.parametrize(
    ("stack", "is_slower"),
    [
        ({"fusion": "none"}, True),
        ({"fusion": "full"}, False),
        ({"loss": "float32"}, True),
        ({"loss": "fused"}, False),
        ({"attention_speed": 0.5}, True),
        ({"fused_optimizer": False}, True),
        ({"fused_accumulation": True}, False),
        ({"activation_overlap": 0.5}, False),
        ({"host_us": 200}, True),
    ],
)
def test_a_stack_is_faster_or_slower(stack, is_slower):
    ratio = priced(PIPELINE, stack=stack).estimate.step_time_s / priced(PIPELINE).estimate.step_time_s
    assert ratio > 1.001 if is_slower else ratio < 0.999


def test_scattered_messages_send_a_share_of_each_copy():
    def sent(**stack):
        collectives = priced(PIPELINE, stack=stack).collectives()
        return max(each.max_recv_bytes for each in collectives if each.kind == "send_recv")

    assert sent() == 2 * sent(scattered_messages=True)


def test_the_memory_that_a_stack_adds_or_saves():
    def extra_bytes(**stack):
        return priced({"dp": 1}, stack=stack).peak.total_bytes - priced({"dp": 1}).peak.total_bytes

    logits, weights = BATCH * 2048 * 32768, sum(parameter.type.bytes for parameter in llama().parameters) / 2
    assert extra_bytes(loss="float32") == pytest.approx(3 * 4 * logits, rel=0.001)
    assert -2 * logits <= extra_bytes(loss="fused") < -logits
    assert extra_bytes(fusion="full") == -LAYERS * BATCH * 2048 * 4096 * 2
    assert extra_bytes(resident_gradients=True, gradient_copies=1) == pytest.approx(6 * weights, rel=0.001)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_other_stacks_programs_compute_the_same_and_carry_a_warning(recompute):
    settings = {"selective": "alternate_matmuls", "recompute_whole_blocks": True, "stage_split": "equal"}
    recipe = PIPELINE | {"sequence_parallel": True, "micro_batch": 2, "recompute": recompute}
    graph = llama(16, 8, 32, "float32")
    plan = shardwright.plan(fields(recipe, graph, overlap=False, stack={"fusion": "full"}, **settings))
    assert shardwright.verify(plan).ok
    assert any("training.stack" in warning for warning in plan.warnings)


def test_on_a_host_every_call_adds_to_the_work():
    def step_time_s(is_host):
        cluster = {"device": {"base": "cpu", "is_host": is_host}}
        request = request_from(fields({"dp": 1}, llama(16, 8, 32, "float32")), {"cluster": cluster})
        return price_recipe(request).estimate.step_time_s

    assert step_time_s(True) > 2 * step_time_s(False)


def test_a_bucket_under_way_holds_a_copy_of_its_inputs():
    found = priced({"dp": 2, "zero": 3}, graph=llama(16, 8, 32, "float32"))
    steps = zip(found.program.stages[0].backward, found.prices.stages[0][1], strict=True)
    bucket, cost = next((step, cost) for step, cost in steps if getattr(step, "kind", "") == "reduce_scatter")
    assert len(bucket.parts) > 1
    assert cost.scratch_bytes == sum(found.prices.value_bytes[part.input] for part in bucket.parts)
