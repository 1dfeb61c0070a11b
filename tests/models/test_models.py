"""Real architectures give eager PyTorch's loss, gradients and buffer updates under any plan.

Each case is planned for 4 or for 6 devices. Set ALL_MODEL_PLANS=1 for both.
"""

import os
from functools import cache

import pytest

import shardwright
from planner.graph.typed import infer_types
from spmd_runtime.reference import evaluate
from tests.models.eager import assert_matches, captured, run_eagerly, tensors_of
from tests.models.zoo import DECODER, ENCODER, MODELS
from tests.support import random_plan

# Arithmetic is dear and links are cheap, so that even these small models are worth sharding.
DEVICE = {
    "base": "h100-sxm",
    "float32_tflops": 1e-5,
    "memory_gb_per_s": 0.01,
    "collective_latency_us": 1,
    "intra_node_gb_per_s": 0.1,
}
WITH_BATCH_STATISTICS = ("resnet", "unet", "mixtral-padded")
EVERYTHING = bool(os.environ.get("ALL_MODEL_PLANS"))
PAIRS = [
    (name, count)
    for name in MODELS
    for count in (4, 6)
    if EVERYTHING or (count == 6) == (name.endswith("padded") or name == "unet")
]


@cache
def prepared(name):
    case = MODELS[name]()
    return captured(case), tensors_of(case), run_eagerly(case)


def check(name, plan):
    _, tensors, expected = prepared(name)
    assert_matches(shardwright.simulate(plan, tensors), expected)


@pytest.mark.parametrize("name", MODELS)
def test_the_graph_matches_eager_without_the_fallback(name):
    graph, tensors, expected = prepared(name)
    assert_matches(evaluate(graph, tensors), expected)
    whole = [node.name for node in infer_types(graph).nodes.values() if node.rule.family == "opaque"]
    # Only the load-balancing loss counts its experts with an op of PyTorch's.
    assert len(whole) == (2 if name == "mixtral-padded" else 0)


@pytest.mark.parametrize(("name", "devices"), PAIRS)
def test_the_best_plan_and_one_under_tight_memory(name, devices):
    request = {"graph": prepared(name)[0], "cluster": {"device": DEVICE, "nodes": 1, "devices_per_node": devices}}
    best = shardwright.plan(request)
    assert best.collectives
    check(name, best)
    limit_bytes = 0.85 * best.estimate.peak_memory_bytes
    tight = shardwright.plan(request | {"cluster": request["cluster"] | {"memory_gib": limit_bytes / 2**30}})
    assert tight.estimate.peak_memory_bytes <= limit_bytes
    check(name, tight)


@pytest.mark.parametrize(("name", "devices"), PAIRS)
def test_a_random_plan(name, devices):
    # The other device count, so that every case meets both.
    mesh = (2, 3) if devices == 4 else (2, 2)
    micro_batches = 1 if name in WITH_BATCH_STATISTICS or devices == 4 else 2
    check(name, random_plan(prepared(name)[0], mesh, list(MODELS).index(name), micro_batches=micro_batches))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "dtype": "bfloat16", **DECODER},
        {"model_type": "bert", **ENCODER},
        {"model_type": "resnet", "embedding_size": 6, "hidden_sizes": [12], "depths": [1]},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_plan_from_a_config_verifies_on_generated_tensors(config):
    model = {"hf_config": config, "batch": 4, "seq": 6, "image_size": 16, "padded": True}
    plan = shardwright.plan({"model": model, "cluster": {"device": DEVICE, "nodes": 1, "devices_per_node": 2}})
    assert shardwright.verify(plan).ok
