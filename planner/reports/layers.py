"""Charges a plan's time and memory to its ops, and folds ops that repeat."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from planner.plan import Collective, Plan, TensorPlan
from planner.pricing.kernels import OPTIMIZER_STATES
from planner.program import Compute
from planner.reports.figures import bytes_text, seconds_text
from planner.reports.names import folded, grouped
from planner.reports.reading import Reading
from planner.reports.splits import Kind, Split, splits_text
from planner.schedule import warm_up
from planner.tensors import ITEM_BYTES

COST_COLUMNS = (">compute", ">comm.", ">overlapped", ">memory")


@dataclass(slots=True)
class Charge:
    """Per training step, on the average device: a pipeline's ranks each run only some of the ops."""

    compute_s: float = 0.0
    communication_s: float = 0.0
    overlapped_s: float = 0.0
    state_bytes: float = 0.0
    saved_bytes: float = 0.0
    weights: list[str] = field(default_factory=list)
    collectives: dict[str, None] = field(default_factory=dict)


@dataclass(frozen=True)
class Layer:
    """Ops that do the same job with the same strategy. Times and bytes are their sums, on the average device."""

    name: str
    first: str
    copies: int
    op: str
    splits: tuple[Split, ...]
    weights: str
    """How its weights are held."""
    output: str
    recomputed: int
    compute_s: float
    communication_s: float
    """What computation waits for, of its results, its weights and their gradients."""
    overlapped_s: float
    """Communication that runs beside computation, which may hide it."""
    state_bytes: int
    """Weights, gradients and optimizer state."""
    saved_bytes: int
    """Kept for the backward pass, by all micro-batches in flight."""
    collectives: tuple[str, ...]

    @property
    def recomputed_text(self) -> str:
        return (
            ""
            if not self.recomputed
            else "all"
            if self.recomputed == self.copies
            else f"{self.recomputed} of {self.copies}"
        )

    @property
    def busy_s(self) -> float:
        return self.compute_s + self.communication_s

    @property
    def kind(self) -> Kind:
        """What sets it apart: nearly every op also splits the batch."""
        return next((split.kind for split in reversed(self.splits) if split.kind != "data"), "data")

    @property
    def remarks(self) -> str:
        recomputed = f"{self.recomputed_text} recomputed" if self.recomputed else ""
        return ", ".join(filter(None, [self.weights, recomputed, *self.collectives]))

    @property
    def costs(self) -> list[str]:
        """Under `COST_COLUMNS`."""
        times = (self.compute_s, self.communication_s, self.overlapped_s)
        return [*map(seconds_text, times), bytes_text(self.state_bytes + self.saved_bytes)]

    @property
    def strategy(self) -> str:
        return ", ".join(filter(None, [splits_text(self.splits), self.remarks]))


@dataclass(frozen=True)
class Traffic:
    """Collectives of one kind and purpose, per training step on the average device."""

    kind: str
    of: str
    group_size: int
    overlapped: bool
    runs: float
    received_bytes: float
    time_s: float


class Ledger:
    def __init__(self, reading: Reading) -> None:
        self.reading, self.plan = reading, reading.plan
        self.charges = {name: Charge() for name in reading.graph.nodes if reading.owner[name] == name}
        self._share = 1 / reading.program.pipeline_ranks
        self._tile_elements = cache(lambda layout, shape: reading.program.layouts[layout].largest_elements(shape))
        for name, op in self.plan.ops.items():
            self._charge(name).compute_s += op.time_s * self._share
        self._charge_weights()
        self._charge_collectives()
        for tensor, size in self._saved():
            self._charge(tensor).saved_bytes += size * self._share

    def key(self, name: str) -> Hashable:
        """Equal for ops that fold into one layer."""
        reading, charge = self.reading, self.charges.get(name)
        return reading.family(name), reading.forward[name].kernel, self._weights_text(charge.weights) if charge else ""

    def groups(self) -> list[list[str]]:
        return grouped(self.charges, self.key)

    def layers(self) -> list[Layer]:
        return [self.layer(names) for names in self.groups()]

    def layer(self, names: Sequence[str]) -> Layer:
        charges, op = [self.charges[name] for name in names], self.plan.ops[names[0]]
        return Layer(
            name=folded(names),
            first=names[0],
            copies=len(names),
            op=op.op,
            splits=self.reading.splits(names[0]),
            weights=self._weights_text(charges[0].weights),
            output=op.output.text,
            recomputed=sum(self.plan.ops[name].recomputed for name in names),
            compute_s=sum(charge.compute_s for charge in charges),
            communication_s=sum(charge.communication_s for charge in charges),
            overlapped_s=sum(charge.overlapped_s for charge in charges),
            state_bytes=round(sum(charge.state_bytes for charge in charges)),
            saved_bytes=round(sum(charge.saved_bytes for charge in charges)),
            collectives=tuple({kind: None for charge in charges for kind in charge.collectives}),
        )

    def _charge(self, tensor: str) -> Charge:
        """What no op reads, such as an input that is only handed on, is charged to none."""
        owner = self.reading.owner
        name = owner.get(tensor) or owner.get(tensor.removeprefix("grad.")) or owner.get(tensor.removesuffix(".tape"))
        return self.charges[name] if name else Charge()

    def _bytes(self, number: int) -> int:
        value = self.plan.program.values[number]
        return int(self._tile_elements(value.layout, value.shape)) * ITEM_BYTES[value.dtype]

    def _weights_text(self, names: Sequence[str]) -> str:
        held = (self.plan.tensors[name] for name in names)
        return ", ".join(dict.fromkeys(f"ZeRO-{each.zero} over {each.zero_degree}" for each in held if each.zero))

    def _charge_weights(self) -> None:
        program = self.plan.program
        for port in (*program.parameters, *program.buffers):
            copies = 1 if port.gradient is None else 2 + OPTIMIZER_STATES[self.plan.training.optimizer]
            ranks = len({stage % program.pipeline_ranks for stage in port.stages})
            charge = self._charge(port.name)
            charge.state_bytes += self._bytes(port.value) * copies * ranks * self._share
            charge.weights.append(port.name)

    def _charge_collectives(self) -> None:
        sizes = {name: tensor.bytes or 1 for name, tensor in self.reading.graph.types.items()}
        for each in self.plan.collectives:
            # A bucket's time is shared out by size.
            weights = [sizes.get(name.removeprefix("grad."), 1) for name in each.tensors]
            per_byte_s = each.time_s * each.runs * self._share / (sum(weights) or 1)
            is_of_activations = each.phase == "forward" and not self.reading.is_weight(each.tensor)
            for name, weight in zip(each.tensors, weights, strict=True):
                charge = self._charge(name)
                if _is_overlapped(each):
                    charge.overlapped_s += per_byte_s * weight
                else:
                    charge.communication_s += per_byte_s * weight
                if is_of_activations and each.kind != "send_recv":
                    charge.collectives[f"{each.kind.replace('_', '-')} over {each.group_size}"] = None

    def _saved(self) -> Iterator[tuple[str, float]]:
        program, nodes = self.plan.program, self.reading.graph.nodes
        ranks, count = program.pipeline_ranks, program.micro_batches
        virtual = len(program.stages) // ranks
        for number, stage in enumerate(program.stages):
            in_flight = min(warm_up(number % ranks, ranks, virtual, count) + 1, count * virtual) / virtual
            storage: dict[int, int] = {}
            copies: dict[int, float] = {}
            for step in stage.forward:
                is_view = isinstance(step, Compute) and nodes[step.op].rule.is_view
                for value in step.writes:
                    storage[value] = storage.get(step.reads[0], -1) if is_view else value
                    copies[value] = in_flight if step.when == "every" else 1
            for value in sorted({storage.get(value, -1) for step in stage.backward for value in step.reads} - {-1}):
                yield program.values[value].tensor, self._bytes(value) * copies[value]


def traffic_of(plan: Plan) -> list[Traffic]:
    """The costliest first."""
    runs, received, seconds = (Counter[tuple[str, str, int, bool]]() for _ in range(3))
    for each in plan.collectives:
        key = (each.kind, _purpose(each, plan.tensors), each.group_size, _is_overlapped(each))
        runs[key] += each.runs
        received[key] += each.runs * each.max_recv_bytes
        seconds[key] += each.runs * each.time_s  # type: ignore[assignment]
    ranks = plan.program.pipeline_ranks
    return [
        Traffic(*key, runs[key] / ranks, received[key] / ranks, time_s / ranks) for key, time_s in seconds.most_common()
    ]


def _is_overlapped(collective: Collective) -> bool:
    """A stage goes on with its next pass while its message travels."""
    return collective.overlapped or collective.kind == "send_recv"


def _purpose(collective: Collective, tensors: Mapping[str, TensorPlan]) -> str:
    def is_weight(name: str) -> bool:
        return name in tensors and tensors[name].kind != "input"

    if is_weight(collective.tensor):
        return "weights"
    return "gradients" if is_weight(collective.tensor.removeprefix("grad.")) else "activations"
