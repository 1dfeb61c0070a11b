"""Plans side by side, with the differences in strategy behind their differences in time and memory."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from planner.consistency import require_plan
from planner.errors import InvalidInputError
from planner.plan import Plan
from planner.reports.figures import MEMORY_PARTS, TIME_PARTS, Figures, bytes_text, figures_of, seconds_text
from planner.reports.layers import COST_COLUMNS, Layer, Ledger
from planner.reports.names import grouped
from planner.reports.reading import Reading
from planner.reports.repricing import ClusterLike, reprice
from planner.reports.tables import Block, Printable, Table, amount, change, to_csv
from planner.units import format_bytes, format_seconds

MAX_PLANS = 26
DIFFERENCES_ON_ONE_SCREEN = 6
_NOTICEABLE = 0.002
"""Of the step time or the peak."""


@dataclass(frozen=True)
class Difference:
    """A layer that the plans treat differently."""

    name: str
    layers: Sequence[Layer]
    """One for each plan."""


@dataclass(frozen=True)
class Comparison(Printable):
    labels: Sequence[str]
    plans: Sequence[Figures]
    warnings: Sequence[str]
    """Why the figures may not be comparable."""
    causes: Sequence[str]
    """How each later plan differs from the first."""
    differences: Sequence[Difference]
    """Those that matter most first."""

    def to_csv(self) -> str:
        rows = zip(self.labels, self.plans, strict=True)
        return to_csv([{"label": label, **asdict(each), "warnings": " ".join(self.warnings)} for label, each in rows])

    def blocks(self, everything: bool = False) -> list[Block]:
        named = zip(self.labels, self.plans, strict=True)
        return [
            [f"{letter(place)}  {label}: {each.strategy}" for place, (label, each) in enumerate(named)],
            [f"Warning: {warning}" for warning in self.warnings],
            self.figures_table(),
            self.causes,
            self.differences_table(None if everything else DIFFERENCES_ON_ONE_SCREEN),
        ]

    def figures_table(self) -> Table:
        first = self.plans[0]

        def relative(text: Callable[[float], str], key: str) -> Callable[[Figures], str]:
            def cell(each: Figures) -> str:
                value, reference = getattr(each, key), getattr(first, key)
                against = f" ({change(value, reference)})" if value and reference and each is not first else ""
                return "" if value is None else text(value) + against

            return cell

        def part(text: Callable[[float], str], key: str) -> Callable[[Figures], str]:
            return lambda each: text(getattr(each, key))

        cells: dict[str, Callable[[Figures], str]] = {
            "model": lambda each: each.model,
            "cluster": lambda each: each.cluster,
            "batch": lambda each: each.batch_text,
            "step time": relative(format_seconds, "step_time_s"),
            **{f"  {name}": part(seconds_text, key) for key, name in TIME_PARTS.items()},
            "repeated calculation": part(seconds_text, "repeated_compute_s"),
            "throughput": lambda each: each.throughput_text,
            "MFU": lambda each: f"{each.mfu:.1%}",
            "GPU-hours per 1,000 steps": relative(amount, "gpu_hours_per_1000_steps"),
            "peak memory": relative(format_bytes, "peak_memory_bytes"),
            **{f"  {name}": part(bytes_text, key) for key, name in MEMORY_PARTS.items()},
            "fits": lambda each: "yes" if each.fits else "no",
            "measured step time": relative(format_seconds, "measured_step_time_s"),
            "measured peak memory": relative(format_bytes, "measured_peak_memory_bytes"),
            "measured on": lambda each: each.measured_on or "",
        }
        rows = [[name, *map(cell, self.plans)] for name, cell in cells.items()]
        columns = ["Figures", *(f">{letter(place)}" for place in range(len(self.plans)))]
        return Table(columns, [row for row in rows if set(row[1:]) - {"", "-"}])

    def differences_table(self, most: int | None) -> Table:
        rows = [
            [
                "" if place else difference.name,
                f"{letter(place)}  {layer.strategy}",
                *layer.costs,
            ]
            for difference in self.differences[:most]
            for place, layer in enumerate(difference.layers)
        ]
        rest = len(self.differences[most:]) if most else 0
        note = f"And {rest} that matter less: see --all." if rest else ""
        return Table(["Layers that differ", "strategy", *COST_COLUMNS], rows, note)


def letter(place: int) -> str:
    return chr(ord("A") + place)


def compare(*plans: Plan, labels: Sequence[str] | None = None, cluster: ClusterLike | None = None) -> Comparison:
    """Each plan against the first. With a cluster, all are re-priced on it."""
    if not 2 <= len(plans) <= MAX_PLANS:
        raise InvalidInputError(f"A comparison takes 2 to {MAX_PLANS} plans, not {len(plans)}.")
    if labels is not None and len(labels) != len(plans):
        raise InvalidInputError(f"There are {len(labels)} labels for {len(plans)} plans. Give one for each.")
    for plan in plans:
        require_plan(plan)
    names = list(labels or (plan.id for plan in plans))
    priced = plans if cluster is None else tuple(reprice(plan, cluster) for plan in plans)
    figures = [figures_of(plan) for plan in priced]
    warnings = list(_mismatches(priced, figures))
    if any(old.measurements and not new.measurements for old, new in zip(plans, priced, strict=True)):
        warnings.append("Measured runs are left out, as they were not made on the cluster priced here.")
    causes = [line for place in range(1, len(plans)) for line in _causes(figures[0], figures[place], letter(place))]
    return Comparison(names, figures, warnings, causes, _differences(priced, figures))


def _mismatches(plans: Sequence[Plan], figures: Sequence[Figures]) -> Iterator[str]:
    def each(values: Sequence[object]) -> str:
        return "; ".join(f"{letter(place)}: {value}" for place, value in enumerate(values))

    if len({_architecture(plan) for plan in plans}) > 1:
        models = [
            f"{one.model}, {one.parameters:,} parameters, {len(plan.graph.ops):,} ops"
            for plan, one in zip(plans, figures, strict=True)
        ]
        yield f"The plans are for different models ({each(models)})."
    elif (
        len({tuple(source.shape for source in plan.graph.inputs) for plan in plans}) > 1
        and len({one.batch_text for one in figures}) == 1
    ):
        shapes = [" ".join(str(list(source.shape)) for source in plan.graph.inputs[:4]) for plan in plans]
        yield f"The plans are for different input shapes ({each(shapes)})."
    traits: dict[str, list[Any]] = {
        "are for different batches, so compare throughput rather than step time": [
            one.batch_text or "none" for one in figures
        ],
        "are for different modes": [plan.mode for plan in plans],
        "were priced by different cost-model versions, which re-pricing on one cluster mends": [
            plan.cost_model_version for plan in plans
        ],
    }
    settings = [_flat(plan.training.model_dump(), "training") for plan in plans]
    traits |= {f"differ in {key}": [each[key] for each in settings] for key in settings[0]}
    for words, values in traits.items():
        if len(set(values)) > 1:
            yield f"The plans {words} ({each(values)})."
    if len({plan.cluster for plan in plans}) > len({plan.cluster.name for plan in plans}):
        specs = [plan.cluster.spec.model_dump() for plan in plans]
        keys = [key for key in specs[0] if any(spec[key] != specs[0][key] for spec in specs)]
        yield f"Clusters of one name differ in {', '.join(keys[:5])}."


def _flat(settings: Any, path: str) -> dict[str, Any]:
    if not isinstance(settings, dict):
        return {path: settings}
    return {key: leaf for name, value in settings.items() for key, leaf in _flat(value, f"{path}.{name}").items()}


def _architecture(plan: Plan) -> tuple[object, ...]:
    """What stays the same at any batch and sequence length. Capture spells views differently where a size is 1."""
    weights = tuple((each.name, each.shape, each.dtype) for each in plan.graph.parameters)
    ops = Counter(
        op.op for op in plan.graph.ops if op.op not in ("reshape", "expand", "slice", "transpose", "identity")
    )
    return weights, frozenset(ops.items())


def _causes(first: Figures, other: Figures, name: str) -> Iterator[str]:
    measures = (
        ("step_time_s", TIME_PARTS, format_seconds, "takes {} more a step", "takes {} less a step"),
        ("peak_memory_bytes", MEMORY_PARTS, format_bytes, "needs {} more memory", "needs {} less memory"),
    )
    for total, parts, text, more, less in measures:
        least = _NOTICEABLE * getattr(first, total)
        changes = {words: getattr(other, key) - getattr(first, key) for key, words in parts.items()}
        largest = sorted(changes.items(), key=lambda pair: -abs(pair[1]))
        reasons = [f"{words} {'+' * (value > 0)}{text(value)}" for words, value in largest if abs(value) > least]
        if reasons:
            gap = getattr(other, total) - getattr(first, total)
            yield f"{name} {(more if gap > 0 else less).format(text(abs(gap)))} than A: {', '.join(reasons)}."


def _differences(plans: Sequence[Plan], figures: Sequence[Figures]) -> list[Difference]:
    ledgers = [Ledger(Reading(plan)) for plan in plans]
    shared = (
        name
        for name in ledgers[0].charges
        if all(name in ledger.charges and ledger.plan.ops[name].op == plans[0].ops[name].op for ledger in ledgers)
    )
    found = []
    for names in grouped(shared, lambda name: tuple(ledger.key(name) for ledger in ledgers)):
        layers = [ledger.layer(names) for ledger in ledgers]
        if len({layer.strategy for layer in layers}) > 1:
            found.append(Difference(layers[0].name, layers))

    def weight(difference: Difference) -> float:
        times = [layer.busy_s for layer in difference.layers]
        sizes = [layer.state_bytes + layer.saved_bytes for layer in difference.layers]
        time = (max(times) - min(times)) / (figures[0].step_time_s or 1)
        return time + (max(sizes) - min(sizes)) / (figures[0].peak_memory_bytes or 1)

    return sorted(found, key=weight, reverse=True)
