"""What-if sweeps: one request planned for several device counts, device types, batches and memory sizes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product
from typing import Annotated, Any

from pydantic import Field

from cost_models import MAX_DEVICES, Cluster
from planner.errors import InvalidInputError
from planner.plan import Plan
from planner.reports.figures import Figures, figures_of
from planner.reports.names import grouped
from planner.reports.tables import Block, Printable, Table, amount, bar, to_csv
from planner.request import Request, request_from
from planner.schema import Schema, validate
from planner.units import format_bytes, format_seconds

MAX_POINTS = 256


class Variations(Schema):
    """Every combination is planned. What is not varied stays as in the request."""

    devices: tuple[Annotated[int, Field(ge=1, le=MAX_DEVICES)], ...] = Field((), max_length=MAX_POINTS)
    device_types: tuple[str, ...] = Field((), max_length=MAX_POINTS)
    batches: tuple[Annotated[int, Field(ge=1)], ...] = Field((), max_length=MAX_POINTS)
    memory_gib: tuple[Annotated[float, Field(gt=0)], ...] = Field((), max_length=MAX_POINTS)


@dataclass(frozen=True)
class Point:
    device: str
    devices: int
    cluster: str
    memory_gib: float
    batch: int | None
    fits: bool | None
    """None if there is no plan for another reason, such as a pin that these devices cannot honour."""
    figures: Figures | None
    reason: str | None
    """Why there is no plan."""


@dataclass(frozen=True)
class Sweep(Printable):
    points: Sequence[Point]
    smallest: Sequence[Point]
    """For each device type, memory size and batch, the fewest of the swept devices that fit."""

    def to_csv(self) -> str:
        records = []
        for point in self.points:
            record = asdict(point)
            figures, reason = record.pop("figures") or {}, record.pop("reason")
            records.append({**record, "smallest": point in self.smallest, "reason": reason, **figures})
        return to_csv(records)

    def blocks(self) -> list[Block]:
        return [self.table(with_bars=True), self.refusals(), self.verdicts()]

    def table(self, with_bars: bool = False) -> Table:
        planned = [point.figures for point in self.points if point.figures]
        unit, fastest = (
            (planned[0].throughput[1], max(each.throughput[0] for each in planned)) if planned else ("steps", 0)
        )
        rows = []
        for point in self.points:
            setting = [point.cluster, f"{point.memory_gib:.4g} GiB", amount(point.batch)]
            if (figures := point.figures) is None:
                rows.append([*setting, "no" if point.fits is False else "refused", *[""] * (6 + with_bars)])
                continue
            rate = [amount(figures.throughput[0]), *[bar(figures.throughput[0], fastest)] * with_bars]
            hours = amount(gpu_hours(figures)[0])
            costs = [format_seconds(figures.step_time_s), *rate, f"{figures.mfu:.1%}", hours]
            rows.append([*setting, "yes", *costs, format_bytes(figures.peak_memory_bytes), figures.strategy])
        columns = [
            "Cluster",
            ">memory",
            ">batch",
            "fits",
            ">step",
            f">{unit}/s",
            *[""] * with_bars,
            ">MFU",
            ">GPU-hours",
        ]
        return Table(
            [*columns, ">peak", "plan"], rows, f"GPU-hours are per {gpu_hours(planned[0])[1]}." if planned else ""
        )

    def refusals(self) -> list[str]:
        reasons = ((point, point.reason.splitlines()[0]) for point in self.points if point.reason)
        return [f"{point.devices} x {series_of(point)}: {reason}" for point, reason in reasons]

    def verdicts(self) -> list[str]:
        lines = [f"Smallest swept cluster that fits, for {series_of(each)}: {each.cluster}" for each in self.smallest]
        return lines or ["None of the swept clusters has a plan."]


def gpu_hours(figures: Figures) -> tuple[float, str]:
    """For an amount of work that does not depend on the batch."""
    rate, unit = figures.throughput
    count, words = {"tokens": (1e9, "billion"), "samples": (1e6, "million"), "steps": (1e3, "thousand")}[unit]
    return (count / rate * figures.devices / 3600 if rate else 0.0), f"{words} {unit}"


def series_of(point: Point) -> str:
    return f"{point.device} with {point.memory_gib:.4g} GiB" + (f", batch {point.batch:,}" if point.batch else "")


def requests_of(request: Request, variations: Variations) -> list[Request]:
    """All are checked before any is planned."""
    if variations.batches and request.model is None:
        raise InvalidInputError(
            "A graph's shapes are fixed, so its batch cannot be swept. Give a Hugging Face `model` instead."
        )
    axes: list[Sequence[Any]] = [
        list(dict.fromkeys(values)) or [None]
        for values in (variations.batches, variations.device_types, variations.memory_gib, sorted(variations.devices))
    ]
    if (count := len(axes[0]) * len(axes[1]) * len(axes[2]) * len(axes[3])) > MAX_POINTS:
        raise InvalidInputError(f"The sweep has {count:,} points, and the limit is {MAX_POINTS}. Vary less.")
    found = []
    for batch, device, memory_gib, devices in product(*axes):
        changes: dict[str, Any] = {"cluster": _cluster(request.cluster, device, memory_gib, devices)}
        if batch and request.model:
            changes["model"] = {**dict(request.model), "batch": batch}
        try:
            found.append(request_from(request, changes))
        except InvalidInputError as error:
            raise InvalidInputError(f"On {changes['cluster'].name}: {error}") from None
    return found


def _cluster(base: Cluster, device: str | None, memory_gib: float | None, devices: int | None) -> Cluster:
    # Another type of device has its own memory and its own links inside a node, but keeps the network.
    fields = dict(base) | ({"device": device, "memory_gib": None, "intra_node_gb_per_s": None} if device else {})
    if memory_gib:
        fields["memory_gib"] = memory_gib
    if devices:
        if devices > 1 and base.device_count == 1:
            raise InvalidInputError(
                f"To sweep device counts, say how many devices a node has, as in the cluster {base.spec.name}:1x8."
            )
        per_node = min(devices, base.devices_per_node)
        if devices % per_node:
            raise InvalidInputError(
                f"{devices} devices do not fill nodes of {per_node}. Sweep multiples of {per_node}."
            )
        fields |= {"nodes": devices // per_node, "devices_per_node": per_node}
    return validate(Cluster, fields)


def planned_point(request: Request, plan: Plan) -> Point:
    return Point(*_setting(request), True, figures_of(plan), None)


def refused_point(request: Request, reason: str, is_too_large: bool) -> Point:
    return Point(*_setting(request), False if is_too_large else None, None, reason)


def _setting(request: Request) -> tuple[str, int, str, float, int | None]:
    cluster, batch = request.cluster, request.model.batch if request.model else None
    return cluster.spec.name, cluster.device_count, cluster.name, cluster.spec.memory_gib, batch


def sweep_of(points: Sequence[Point]) -> Sweep:
    fitting = grouped((point for point in points if point.fits), series_of)
    return Sweep(points, [min(series, key=lambda point: point.devices) for series in fitting])
