"""Problems in the format of Google's IOPDDL contest (github.com/google/iopddl)."""

import gzip
import json
import math
import re
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from planner.errors import DoesNotFitError, InvalidInputError, SearchError
from planner.solver.problem import Budget, Edge, Floats, Load, Problem
from planner.solver.search import solve

FORBIDDEN_COST = 10**18
LARGEST_FILE_BYTES = 4 * 2**30
LARGEST_LIMIT = 2**50
"""Sums of usages must be exact as floats."""
NUMBER_LIST_OR_STRING = re.compile(rb'\[[0-9,\s]{24,}+\]|"(?:[^"\\]|\\.)*+"')


class Answer(TypedDict):
    choices: list[int]
    cost: int
    lower_bound: int


@dataclass(frozen=True)
class Instance:
    """A problem, with its costs also as the file's integers, which floats cannot all hold."""

    problem: Problem
    node_costs: list[list[int]]
    edge_costs: list[list[int]]

    def cost(self, choices: Sequence[int]) -> int:
        total = sum(costs[choice] for costs, choice in zip(self.node_costs, choices, strict=True))
        for (first, second, table), costs in zip(self.problem.edges, self.edge_costs, strict=True):
            total += costs[choices[first] * table.shape[1] + choices[second]]
        return total


def solve_file(
    path: str | Path, time_limit_s: float, gap: float = 0.0, should_stop: Callable[[], bool] | None = None
) -> Answer:
    """Improves an answer until it is within `gap`, `should_stop` says so, or the time, reading included, is up."""
    started = time.monotonic()
    if not time_limit_s > 0:
        raise InvalidInputError(f"The time limit is {time_limit_s}. Give a positive number of seconds.")
    instance = read(path)
    # A little time is kept back for the step in progress and for adding up the cost.
    left_s = 0.98 * time_limit_s - (time.monotonic() - started)
    solution = solve(instance.problem, Budget(gap=gap, effort=np.inf, time_limit_s=left_s, should_stop=should_stop))
    if solution.status == "infeasible":
        raise DoesNotFitError(f"{path}: every choice of strategies has a forbidden cost or exceeds usage_limit.")
    if solution.choices is None:
        raise SearchError(f"{path}: the search was stopped before it found an answer that fits. Allow it more time.")
    cost = instance.cost(solution.choices)
    # Costs are whole, so the bound rounds up, after a margin for the rounding of floats.
    bound = math.ceil(max(solution.lower_bound, 0) * (1 - 1e-11))
    return {"choices": list(solution.choices), "cost": cost, "lower_bound": min(bound, cost)}


def read(path: str | Path) -> Instance:
    """Reads a `.json` or `.json.gz` file."""
    try:
        with gzip.open(path) if str(path).endswith(".gz") else open(path, "rb") as file:
            text = bytearray()
            while chunk := file.read(2**24):
                text += chunk
                if len(text) > LARGEST_FILE_BYTES:
                    raise InvalidInputError(f"{path} holds more than {LARGEST_FILE_BYTES >> 30} GiB, the most allowed.")
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInputError(f"Cannot read {path}: {error}") from error
    try:
        return _instance(_parse(text))
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not an IOPDDL problem: {error}") from error


def _parse(text: bytearray) -> Any:
    """Parses JSON, each distinct long list of numbers only once: most of a file is a few tables, repeated."""
    numbers: dict[bytes, int] = {}

    def abbreviate(match: re.Match[bytes]) -> bytes:
        found = match[0]
        return found if found.startswith(b'"') else b'{"\\u0000":%d}' % numbers.setdefault(found, len(numbers))

    short = NUMBER_LIST_OR_STRING.sub(abbreviate, text)
    try:
        lists = [json.loads(found) for found in numbers]
        return json.loads(short, object_hook=lambda item: lists[item["\0"]] if "\0" in item else item)
    except (ValueError, TypeError, IndexError):
        return json.loads(text)  # So that an error gives its place in the user's text.


def _instance(document: Any) -> Instance:
    node_costs, usages, intervals = _columns(document, "nodes", "costs", "usages", "intervals")
    pairs, edge_costs = _columns(document, "edges", "nodes", "costs")
    limit = document["problem"].get("usage_limit")
    if limit is not None and (type(limit) is not int or not 0 <= limit <= LARGEST_LIMIT):
        raise ValueError(f"usage_limit must be a whole number from 0 to {LARGEST_LIMIT}, or be left out.")
    arrays: dict[tuple[object, ...], Floats] = {}

    def array(row: Any, shape: tuple[int, ...], name: str, index: int) -> Floats:
        if (id(row), shape) not in arrays:
            _check(row, math.prod(shape), name, index)
            if (shape, *row) not in arrays:
                values = [np.inf if value >= FORBIDDEN_COST else value for value in row]
                arrays[shape, *row] = np.array(values, np.float64).reshape(shape)
            arrays[id(row), shape] = arrays[shape, *row]
        return arrays[id(row), shape]

    costs, loads, edges = [], [], []
    for node, (row, usage, interval) in enumerate(zip(node_costs, usages, intervals, strict=True)):
        if not isinstance(row, list) or not row:
            raise ValueError(f"nodes.costs[{node}] must list a cost for each strategy, and at least one.")
        _check(interval, 2, "nodes.intervals", node)
        costs.append(array(row, (len(row),), "nodes.costs", node))
        loads.append(Load(node, array(usage, (len(row),), "nodes.usages", node), *interval))
    for index, (pair, row) in enumerate(zip(pairs, edge_costs, strict=True)):
        _check(pair, 2, "edges.nodes", index)
        if max(pair) >= len(costs):
            raise ValueError(f"edges.nodes[{index}] names node {max(pair)}, but there are only {len(costs)} nodes.")
        edges.append(
            Edge(pair[0], pair[1], array(row, (len(costs[pair[0]]), len(costs[pair[1]])), "edges.costs", index))
        )
    return Instance(Problem(costs, edges, loads, np.inf if limit is None else limit), node_costs, edge_costs)


def _columns(document: Any, group: str, *names: str) -> list[list[Any]]:
    columns = []
    for name in names:
        value = document
        for key in ("problem", group, name):
            value = value.get(key) if isinstance(value, dict) else None
        if not isinstance(value, list):
            raise ValueError(f"it needs the list problem.{group}.{name}.")
        columns.append(value)
        if len(value) != len(columns[0]):
            raise ValueError(f"{group}.{name} has {len(value)} entries, but {group}.{names[0]} has {len(columns[0])}.")
    return columns


def _check(row: Any, length: int, name: str, index: int) -> None:
    if not isinstance(row, list) or len(row) != length:
        raise ValueError(f"{name}[{index}] must be a list of {length} numbers.")
    if set(map(type, row)) != {int} or min(row) < 0 or max(row) >= 2**63:
        raise ValueError(f"{name}[{index}] must hold whole numbers from 0 to 2^63 - 1.")
