"""Greedy changes that make an answer fit and then spend the memory that is left."""

import numpy as np

from planner.solver.arrays import Ints, first_minima
from planner.solver.model import Model
from planner.solver.problem import Floats

ROUNDS = 12


def blend(model: Model, fitting: Ints, other: Ints) -> Ints:
    """Takes from `other` those connected groups of differences that save most for their memory and still fit."""
    differs = fitting != other
    label = np.arange(len(fitting))
    joined = differs[model.first] & differs[model.second]
    first, second = model.first[joined], model.second[joined]
    while (label[first] != label[second]).any():
        np.minimum.at(label, np.maximum(label[first], label[second]), np.minimum(label[first], label[second]))
        label = label[label]
    saving = np.zeros(len(fitting))
    np.add.at(saving, label, model.costs[model.offsets[:-1] + fitting] - model.costs[model.offsets[:-1] + other])
    edge_label = label[np.where(differs[model.first], model.first, model.second)]
    np.add.at(saving, edge_label, model.edge_costs(fitting) - model.edge_costs(other))
    memory = model.memory
    sign = model.chosen(other).astype(np.float64) - model.chosen(fitting)
    entries = np.flatnonzero(sign[memory.option])
    change = memory.usage[entries] * sign[memory.option[entries]]
    group = label[model.owner[memory.option[entries]]]
    weight = np.bincount(group, change, len(fitting))
    groups = np.flatnonzero(saving > 0)
    slack = model.slack(fitting)
    taken = np.zeros(len(fitting), np.bool_)
    members: dict[int, list[tuple[int, int, float]]] = {}
    for key, *item in zip(group.tolist(), memory.first[entries], memory.stop[entries], change, strict=True):
        members.setdefault(key, []).append(tuple(item))
    for key in groups[np.argsort(weight[groups] / saving[groups], kind="stable")].tolist():
        trial = slack.copy()
        for start, stop, amount in members.get(key, ()):
            trial[start:stop] -= amount
        if trial.min(initial=0) >= 0:
            slack, taken[key] = trial, True
    return np.where(taken[label], other, fitting)


def settle(model: Model, choices: Ints) -> Ints:
    """Changes single nodes: first those that free the fullest row most cheaply, then those that save most."""
    for _ in range(ROUNDS):
        slack = model.slack(choices)
        current = (model.offsets[:-1] + choices)[model.owner]
        local = model.local_costs(choices)
        extra = local - local[current]
        row = int(slack.argmin())
        usage = model.memory.row(row, len(local))
        growth = usage - usage[current]
        with np.errstate(divide="ignore", invalid="ignore"):
            if slack[row] < 0:
                score = np.where(growth < 0, extra / np.minimum(-growth, -slack[row]), np.inf)
            else:
                score = np.where((extra < 0) & (growth <= slack[row]), growth / -extra, np.inf)
        changed = _take(model, choices, score, growth, slack[row])
        if changed is None or (slack[row] >= 0 and model.slack(changed).min() < 0):
            break
        choices = changed
    return choices


def _take(model: Model, choices: Ints, score: Floats, growth: Floats, slack: float) -> Ints | None:
    best = first_minima(score, model.offsets)
    flat = model.offsets[:-1] + best
    rank = np.argsort(np.argsort(score[flat], kind="stable"))
    movable = score[flat] < np.inf
    movable[np.where(rank[model.first] > rank[model.second], model.first, model.second)] = False
    nodes = np.flatnonzero(movable)
    if not len(nodes):
        return None
    nodes = nodes[np.argsort(rank[nodes])]
    left = slack - np.cumsum(growth[flat[nodes]])
    nodes = nodes[left >= 0] if slack >= 0 else nodes[: 1 + int((left < 0).sum()) // 2]
    changed = choices.copy()
    changed[nodes] = best[nodes]
    return changed
