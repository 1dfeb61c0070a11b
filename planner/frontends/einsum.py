"""Einstein sums, as transposes and matrix products."""

import math
from collections.abc import Sequence

from planner.frontends.builder import Builder, Value


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    spare = rank - len(before) - len(after) if dots else 0
    return [*before, *(f".{count}" for count in range(spare, 0, -1)), *after]


def contracted(builder: Builder, equation: str, operands: Sequence[Value]) -> Value | None:
    """Contracts pairs from the left, and merges dims only where it must. It gives None for a diagonal."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(inputs.split(","), operands, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        return None
    if not arrow:
        output = "..." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    spare = max(sum(label.startswith(".") for label in term) for term in terms)
    wanted = _labels(output, len(output.replace("...", "")) + spare)
    x, labels = operands[0], terms[0]
    for position in range(1, len(operands)):
        needed = {*wanted, *(label for term in terms[position + 1 :] for label in term)}
        x, labels = _contract(builder, x, labels, operands[position], terms[position], needed)
    x, labels = _sum_others(builder, x, labels, set(wanted))
    return builder.transpose(x, map(labels.index, wanted))


def _sum_others(builder: Builder, x: Value, labels: list[str], kept: set[str]) -> tuple[Value, list[str]]:
    axes = [dim for dim, label in enumerate(labels) if label not in kept]
    return builder.op("sum", x, axis=axes) if axes else x, [label for label in labels if label in kept]


def _contract(
    builder: Builder, left: Value, in_left: list[str], right: Value, in_right: list[str], needed: set[str]
) -> tuple[Value, list[str]]:
    left, in_left = _sum_others(builder, left, in_left, needed | set(in_right))
    right, in_right = _sum_others(builder, right, in_right, needed | set(in_left))
    sizes: dict[str, int] = {}
    for label, size in (*zip(in_left, left.shape, strict=True), *zip(in_right, right.shape, strict=True)):
        sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    batch = [label for label in in_left if label in in_right and label in needed]
    inner = [label for label in in_left if label not in needed]
    for x, labels in ((left, in_left), (right, in_right)):
        if x.op == "embedding" and x.input.rank == 3 and inner:
            # Matrices that were picked by index stay whole, which lets a mixture of experts be recognised.
            batch += [label for label in labels[:-2] if label not in (*batch, *inner)]
    rows = [label for label in in_left if label not in (*in_right, *batch)]
    columns = [label for label in in_right if label not in (*in_left, *batch)]

    def arranged(x: Value, labels: list[str], *groups: list[str]) -> Value:
        missing = [label for label in batch if label not in labels]
        labels = missing + labels
        x = builder.expand(builder.with_rank(x, len(labels)), map(sizes.__getitem__, labels))
        x = builder.transpose(x, (labels.index(label) for group in groups for label in group))
        return builder.reshape(x, (math.prod(sizes[label] for label in group) for group in groups))

    apart = [[label] for label in batch]
    if not inner:
        left = arranged(left, in_left, *apart, *([label] for label in rows), *[[]] * len(columns))
        right = arranged(right, in_right, *apart, *[[]] * len(rows), *([label] for label in columns))
        return builder.op("mul", left, right), batch + rows + columns
    if not batch and len(columns) > 1 >= len(rows):
        return _contract(builder, right, in_right, left, in_left, needed)
    left = arranged(left, in_left, *apart, *([rows] if batch else [[label] for label in rows]), inner)
    right = arranged(right, in_right, *apart, inner, columns)
    labels = batch + rows + columns
    return builder.reshape(builder.op("matmul", left, right), map(sizes.__getitem__, labels)), labels
