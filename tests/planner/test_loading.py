"""Stored plans open whole, and damaged ones get only clear refusals."""

import copy
import json
import random

import pytest

import shardwright
from planner.loading import plan_from_dict
from tests.random_graphs import language_model
from tests.support import random_plan


@pytest.fixture(scope="module")
def document():
    return random_plan(language_model(layers=1).graph, (2,), 0, pipeline_ranks=2, micro_batches=2).to_dict()


def test_a_plan_survives_a_tool_that_sorts_its_keys(document):
    assert plan_from_dict(json.loads(json.dumps(document, sort_keys=True))).to_dict() == document


def test_a_newer_format_asks_for_an_upgrade(document):
    with pytest.raises(shardwright.InvalidInputError, match="Upgrade"):
        plan_from_dict(document | {"format_version": 99})


def damaged(document, seed):
    draw, document = random.Random(seed), copy.deepcopy(document)
    parent, key = document, draw.choice([*document, "ops", "ops", "tensors", "program"])
    while isinstance(child := parent[key], dict | list) and child and draw.random() < 0.9:
        parent, key = child, draw.choice(list(child) if isinstance(child, dict) else range(len(child)))
    if draw.random() < 0.2:
        del parent[key]
    else:
        parent[key] = draw.choice([None, -1, 0, 7, 10**6, 0.5, "", "x", [], {}, [0], True])
    return document


def test_damage_is_refused_or_harmless(document):
    refused = 0
    for seed in range(120):
        try:
            plan = plan_from_dict(damaged(document, seed))
            (
                shardwright.explain(plan),
                shardwright.export(plan, "hlo"),
                shardwright.compare([plan, plan]),
                shardwright.report(plan),
            )
        except shardwright.ShardwrightError:
            refused += 1
    assert refused > 80


@pytest.mark.parametrize("name", ["explain", "report", "reprice", "verify"])
def test_a_path_in_place_of_a_plan_says_how_to_load_it(name):
    with pytest.raises(shardwright.InvalidInputError, match="load_plan"):
        getattr(shardwright, name)("plan.json")
