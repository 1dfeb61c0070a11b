"""Greedy changes that make an answer fit, and then spend the memory that is left."""

import numpy as np

from planner.solver.arrays import Ints, Mask, first_minima, sums
from planner.solver.memory import range_minima
from planner.solver.model import Model
from planner.solver.problem import Floats

ROUNDS = 8


def fuse(model: Model, choices: Ints, proposal: Ints, prices: Floats) -> Ints:
    """Takes some connected groups of differences from `proposal`. Groups share no edge, so their costs add up.

    An answer that overflows takes those that free memory most cheaply, until it fits. An answer that fits takes
    those that save most for their memory, while it fits.
    """
    memory, count = model.memory, len(choices)
    group = _groups(model, choices != proposal)
    edge_group = group[np.where((choices != proposal)[model.first], model.first, model.second)]
    extra = sums(group, model.costs[model.offsets[:-1] + proposal] - model.costs[model.offsets[:-1] + choices], count)
    extra += sums(edge_group, model.edge_costs(proposal) - model.edge_costs(choices), count)
    growth = memory.taken(proposal) - memory.taken(choices)
    slack = memory.slack(choices)
    is_repair = slack.min(initial=0) < 0
    weight = sums(group[memory.node], growth * memory.rates(_weights(slack, prices)), count)
    groups = np.flatnonzero((weight < 0) & (extra < np.inf) if is_repair else extra < 0)
    score = extra[groups] / -weight[groups] if is_repair else weight[groups] / -extra[groups]

    changes: dict[int, list[tuple[int, int, float]]] = {}
    loads = np.flatnonzero(growth)
    spans = zip(memory.first[loads].tolist(), memory.stop[loads].tolist(), growth[loads].tolist(), strict=True)
    for key, span in zip(group[memory.node[loads]].tolist(), spans, strict=True):
        changes.setdefault(key, []).append(span)
    taken = np.zeros(count, np.bool_)
    overflow = -np.minimum(slack, 0).sum()
    for key in groups[np.argsort(score, kind="stable")].tolist():
        if key in changes:
            trial = slack.copy()
            for first, stop, amount in changes[key]:
                trial[first:stop] -= amount
            left = -np.minimum(trial, 0).sum()
            if left > 0 and left >= overflow:
                continue
            slack, overflow = trial, left
        taken[key] = True
        if is_repair and not overflow:
            break
    return np.where(taken[group], proposal, choices)


def _weights(slack: Floats, prices: Floats) -> Floats:
    """How much each row matters: by its overflow if any overflows, or else by its price."""
    return np.maximum(-slack, 0) if slack.min(initial=0) < 0 else prices + (1e-6 * prices.max(initial=0) or 1.0)


def _groups(model: Model, members: Mask) -> Ints:
    """Labels each member with the lowest node that it is connected to through members."""
    label = np.arange(len(members))
    joined = members[model.first] & members[model.second]
    first, second = model.first[joined], model.second[joined]
    while (label[first] != label[second]).any():
        np.minimum.at(label, np.maximum(label[first], label[second]), np.minimum(label[first], label[second]))
        while (label != label[label]).any():
            label = label[label]
    return label


def settle(model: Model, choices: Ints, prices: Floats) -> Ints:
    """Changes single nodes of an allowed answer, by the rules of `fuse`."""
    memory = model.memory
    for _ in range(ROUNDS):
        slack = memory.slack(choices)
        current = (model.offsets[:-1] + choices)[model.owner]
        local = model.local_costs(choices)
        extra = local - local[current]
        weights = _weights(slack, prices)
        charges = memory.charges(weights)
        growth = charges - charges[current]
        room = memory.taken(choices) + np.maximum(range_minima(slack, memory.first, memory.stop), 0)
        extra[memory.option[memory.usage > np.repeat(room, memory.sizes)]] = np.inf
        with np.errstate(divide="ignore", invalid="ignore"):
            if slack.min(initial=0) < 0:
                score = np.where(growth < 0, extra / np.minimum(-growth, weights @ weights), np.inf)
            else:
                score = np.where(extra < 0, extra / np.maximum(growth, 1e-100), np.inf)
        best = first_minima(score, model.offsets)
        score = score[model.offsets[:-1] + best]
        is_moved = score < np.inf
        is_moved[np.where(score[model.first] > score[model.second], model.first, model.second)] = False
        if not is_moved.any():
            break
        before, choices = choices, fuse(model, choices, np.where(is_moved, best, choices), prices)
        if (before == choices).all():
            break
    return choices
