"""Plans fit, and refusals give the real reason."""

import re

import pytest

import shardwright
from tests.planner.search.test_optimality import mlp
from tests.support import cluster_of, graph_of

GIB = 2**30


def decoder(layers, batch, seq, width, vocabulary, dtype="bfloat16"):
    def weight(name, *shape):
        parameters[name] = {"shape": shape, "dtype": dtype}
        return name

    parameters, heads = {}, [batch, seq, width // 64, 64]
    ops = [(x := "embed", "embedding", [weight("table", vocabulary, width), "tokens"])]
    for n in range(layers):
        ops.append((f"{n}.norm", "rms_norm", [x, weight(f"{n}.scale", width)]))
        for part in "qkv":
            ops.append((f"{n}.{part}", "matmul", [f"{n}.norm", weight(f"{n}.w{part}", width, width)]))
            ops.append((f"{n}.{part}.heads", "reshape", [f"{n}.{part}"], {"shape": heads}))
            ops.append((f"{n}.{part}.t", "transpose", [f"{n}.{part}.heads"], {"perm": [0, 2, 1, 3]}))
        ops += [
            (f"{n}.attention", "attention", [f"{n}.{part}.t" for part in "qkv"], {"causal": True}),
            (f"{n}.back", "transpose", [f"{n}.attention"], {"perm": [0, 2, 1, 3]}),
            (f"{n}.merged", "reshape", [f"{n}.back"], {"shape": [batch, seq, width]}),
            (f"{n}.o", "matmul", [f"{n}.merged", weight(f"{n}.wo", width, width)]),
            (f"{n}.add", "add", [x, f"{n}.o"]),
        ]
        x = f"{n}.add"
    ops += [
        ("logits", "matmul", [x, weight("head", width, vocabulary)]),
        ("loss", "cross_entropy", ["logits", "labels"]),
    ]
    return graph_of(dict.fromkeys(["tokens", "labels"], {"shape": [batch, seq], "dtype": "int64"}), parameters, ops)  # noqa: RUF024


def test_lower_limits_give_plans_that_fit_and_are_no_faster_and_then_a_refusal():
    graph, plans, memory_gib = decoder(8, 8, 2048, 1024, 8192), [], 4.0
    with pytest.raises(shardwright.DoesNotFitError) as refusal:
        while True:
            plans.append(plan := shardwright.plan(graph=graph, cluster=cluster_of(4, memory_gib=memory_gib)))
            assert plan.estimate.peak_memory_bytes + plan.estimate.reserve_bytes <= memory_gib * GIB
            memory_gib = 0.85 * plan.estimate.peak_memory_bytes / GIB
    times = [plan.estimate.step_time_s * (1 + plan.search.gap + 0.01) for plan in plans]
    assert len(plans) >= 4
    assert all(later >= earlier.estimate.step_time_s for earlier, later in zip(plans, times[1:], strict=False))
    assert "optimizer" in str(refusal.value) and "It would fit on 2 nodes" in str(refusal.value)
    needed_gib = float(re.search(r"memory_gib ([\d.]+\d)", str(refusal.value))[1])
    assert shardwright.plan(graph=graph, cluster=cluster_of(4, memory_gib=needed_gib)).estimate.fits


def test_only_as_many_blocks_are_recomputed_as_memory_needs():
    request = {"graph": decoder(8, 1, 8192, 1024, 512), "recipe": {"dp": 1}}
    roomy = shardwright.plan(request, cluster=cluster_of(1))
    memory_gib = (roomy.estimate.peak_memory_bytes - 40e6) / GIB / 0.92
    tight = shardwright.plan(request, cluster=cluster_of(1, memory_gib=memory_gib))
    assert roomy.parallelism.recomputed_blocks == 0 < tight.parallelism.recomputed_blocks < 8


def test_a_pin_that_cannot_fit_is_named_with_the_limit_and_the_shortfall():
    graph = graph_of({"x": [8, 16384]}, {"w": [16384, 16384]}, [("y", "matmul", ["x", "w"])])
    with pytest.raises(
        shardwright.DoesNotFitError,
        match=r"(?s)0\.54\d+ GiB too much: the limit is 0\.5 GiB.*pins are the cause.* w \(1 GiB",
    ):
        shardwright.plan(
            graph=graph, cluster=cluster_of(8, memory_gib=0.5), mode="infer", strategies={"w": "{replicated}"}
        )


def test_a_pin_is_not_blamed_when_nothing_would_fit_without_it():
    with pytest.raises(shardwright.DoesNotFitError) as refusal:
        shardwright.plan(
            graph=mlp(8, 8192, 8192), cluster=cluster_of(2, memory_gib=0.5), strategies={"x": "{replicated}"}
        )
    assert "pins are the cause" not in str(refusal.value)


def test_a_recipe_that_cannot_fit_is_blamed():
    with pytest.raises(shardwright.DoesNotFitError, match="The recipe is the cause"):
        shardwright.plan(graph=mlp(8, 8192, 8192), cluster=cluster_of(8, memory_gib=1), recipe={"dp": 8, "zero": 0})


def test_each_copy_of_the_logits_counts():
    graph = decoder(1, 4, 8192, 64, 131072, "float32")
    plan = shardwright.plan(graph=graph, cluster=cluster_of(1), recipe={"dp": 1, "micro_batch": 4})
    assert 32 * GIB < plan.estimate.peak_memory_bytes < 34 * GIB, "the logits and their gradient"


def test_unfused_attention_scores_count():
    request = {"graph": decoder(1, 1, 8192, 1024, 64), "cluster": cluster_of(1), "recipe": {"recompute": "none"}}
    fused, unfused = (shardwright.plan(request, training={"attention": kind}) for kind in ("fused", "unfused"))
    assert unfused.estimate.peak_memory_bytes - fused.estimate.peak_memory_bytes >= 16 * 8192 * 8192 * 2


def test_a_pipelines_peak_does_not_grow_with_the_micro_batches():
    recipe = {"pp": 2, "micro_batch": 1, "virtual_stages": 1, "recompute": "none"}
    few, many = (
        shardwright.plan(graph=decoder(4, batch, 1024, 512, 512), cluster=cluster_of(2), recipe=recipe)
        for batch in (4, 32)
    )
    assert (few.parallelism.micro_batches, many.parallelism.micro_batches) == (4, 32)
    assert many.estimate.peak_memory_bytes == pytest.approx(few.estimate.peak_memory_bytes, rel=0.005)
    assert (
        0
        < many.estimate.time.pipeline_bubble_s / many.estimate.step_time_s
        < few.estimate.time.pipeline_bubble_s / few.estimate.step_time_s
    )


def test_each_zero_level_saves_memory():
    graph = decoder(8, 16, 64, 1024, 512)
    recipes = ({"dp": 8, "zero": zero, "micro_batch": 1, "recompute": "none"} for zero in range(4))
    plans = [shardwright.plan(graph=graph, cluster=cluster_of(8), recipe=recipe) for recipe in recipes]
    peaks = [plan.estimate.peak_memory_bytes for plan in plans]
    assert peaks == sorted(set(peaks), reverse=True)
    assert [plan.tensors["3.wq"].zero for plan in plans] == [0, 1, 2, 3]
    elements = sum(parameter.type.bytes // 2 for parameter in plans[0].graph.parameters)
    assert plans[0].estimate.memory.optimizer_bytes == 8 * elements == 8 * plans[1].estimate.memory.optimizer_bytes


def test_batch_norm_rules_out_micro_batches():
    ops = [("h", "matmul", ["x", "w"]), ("norm", "batch_norm", ["h"]), ("loss", "mse_loss", ["norm", "x"])]
    request = {
        "graph": graph_of({"x": [65536, 256]}, {"w": [256, 256]}, ops),
        "cluster": cluster_of(2, memory_gib=0.05),
    }
    with pytest.raises(shardwright.DoesNotFitError, match="Micro-batches are ruled out, as norm mixes the samples"):
        shardwright.plan(request)
    with pytest.raises(shardwright.StrategyError, match="micro_batch 8 is not possible, as norm mixes"):
        shardwright.plan(request, recipe={"dp": 2, "micro_batch": 8})


@pytest.mark.parametrize(
    ("device", "dropout", "head_dim", "bytes_per_score"),
    [("cpu", 0.1, 16, 17), ("h100", 0, 12, 12), ("h100", 0.1, 16, 0)],
)
def test_scores_count_where_pytorch_has_no_fused_kernel(device, dropout, head_dim, bytes_per_score):
    ops = [("y", "attention", ["q", "k", "v"], {"causal": True, "dropout": dropout}), ("loss", "sum", ["y"])]
    plan = shardwright.plan(
        graph=graph_of({}, {name: [1, 4, 1024, head_dim] for name in "qkv"}, ops), cluster=f"{device}:1"
    )
    assert plan.estimate.peak_memory_bytes // (4 * 1024 * 1024) == bytes_per_score
