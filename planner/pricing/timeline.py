"""The time of a training step: overlapped communication runs on a second stream, and stages wait for each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cost_models import stream_s
from planner.plan import TimeBreakdown
from planner.pricing.kernels import optimizer_bytes_moved
from planner.pricing.steps import StepCost, StepPrices, Transfer
from planner.program import Compute, Move, Port, SendRecv, Step, reads, writes
from planner.schedule import Action, Span, actions, play


class Pass(NamedTuple):
    """One stage's forward or backward on one micro-batch."""

    seconds: float
    compute_s: float
    recompute_s: float
    repeated_s: float
    transfers_s: float
    arrival_s: float
    """When its message reaches the next stage, from the start of the pass."""
    lead_s: float
    """What it spends on the gathers that it starts before its own message has come."""


class Tick(NamedTuple):
    """When a step ran, from the start of its pass."""

    step: Step
    start_s: float
    computed_s: float
    stop_s: float
    link_free_s: float
    """When the overlapped moves so far are done."""


@dataclass(frozen=True)
class Timeline:
    spans: Sequence[Sequence[Span]]
    """For each pipeline rank."""
    step_time_s: float
    breakdown: TimeBreakdown
    repeated_s: float
    hidden_s: float


def runs_in(step: Step, first: bool, last: bool) -> bool:
    return step.when == "every" or (first if step.when == "first" else last)


def _time_pass(
    steps: Sequence[Step],
    costs: Sequence[StepCost],
    backward: bool,
    first: bool,
    last: bool,
    prices: StepPrices,
    ticks: list[Tick] | None = None,
) -> Pass:
    contention = prices.device.overlap_cost if prices.training.overlap else 1.0
    clock = link_free = compute = recompute = repeated = transfers = arrival = 0.0
    lead = 0.0
    host_s, issued = prices.training.stack.host_us * 1e-6, 0.0
    ready: dict[int, float] = {}
    early: set[int] = set()
    for step, cost in zip(steps, costs, strict=True):
        if not runs_in(step, first, last):
            continue
        for value in reads(step) if ready else ():
            waited = max(ready.pop(value, 0.0) - clock, 0.0)
            clock, lead = clock + waited, lead + waited * (value in early)
        if isinstance(step, SendRecv) and step.role == "recv":
            lead, early = clock, set(ready)
        if host_s and (cost.compute_s or cost.transfers):
            issued += host_s
            clock = max(clock, issued)
        start = clock
        clock += cost.compute_s
        repeated += cost.repeated_s
        if backward and isinstance(step, Compute):
            recompute += cost.compute_s
        else:
            compute += cost.compute_s
        for transfer in cost.transfers:
            transfers += transfer.seconds
            if isinstance(step, SendRecv):
                arrival = clock + transfer.seconds
                clock += contention * transfer.seconds
            elif isinstance(step, Move) and step.overlap:
                link_free = max(clock, link_free) + transfer.seconds
                ready.update(dict.fromkeys(writes(step), link_free))
                clock += contention * transfer.seconds
            else:
                clock += prices.exposed_share(step) * transfer.seconds
        if ticks is not None:
            ticks.append(Tick(step, start, start + cost.compute_s, clock, link_free))
    return Pass(max(clock, link_free), compute, recompute, repeated, transfers, arrival, lead)


def pass_ticks(prices: StepPrices, stage: int, backward: bool, first: bool, last: bool) -> list[Tick]:
    """One for each step that runs in a pass."""
    ticks: list[Tick] = []
    steps = prices.program.stages[stage].backward if backward else prices.program.stages[stage].forward
    _time_pass(steps, prices.stages[stage][backward], backward, first, last, prices, ticks)
    return ticks


def tie_transfer(port: Port, prices: StepPrices) -> Transfer | None:
    """The all-reduce of a gradient among the pipeline ranks that share a weight."""
    program = prices.program
    size = len({stage % program.pipeline_ranks for stage in port.stages})
    if size < 2 or port.gradient is None:
        return None
    latency_s, per_byte_s = prices.links.between_stages(program.devices)
    received = 2 * (size - 1) * prices.value_bytes[port.gradient] / size
    return Transfer("all_reduce", size, received, 2 * latency_s + received * per_byte_s)


def timeline(prices: StepPrices) -> Timeline:
    program = prices.program
    ranks, count, stages = program.pipeline_ranks, program.micro_batches, program.stages
    passes: dict[tuple[int, bool, bool, bool], Pass] = {}

    def pass_of(action: Action) -> Pass:
        key = (action.stage, action.backward, action.micro_batch == 0, action.micro_batch == count - 1)
        if key not in passes:
            steps = stages[action.stage].backward if action.backward else stages[action.stage].forward
            passes[key] = _time_pass(steps, prices.stages[action.stage][action.backward], *key[1:], prices)
        return passes[key]

    training = any(stage.backward for stage in stages)
    orders = [actions(rank, ranks, len(stages) // ranks, count, training) for rank in range(ranks)]

    def timing(action: Action) -> tuple[float, float, float]:
        timed = pass_of(action)
        return timed.seconds, timed.arrival_s, timed.lead_s

    spans = play(orders, len(stages), timing)
    ends = [_update_s(rank, prices) for rank in range(ranks)]
    step_time_s = max(done[-1].stop_s + sum(end) for done, end in zip(spans, ends, strict=True))
    totals = [Pass(*map(sum, zip(*map(pass_of, order), strict=True))) for order in orders]
    busiest, (ties_s, optimizer_s) = max(zip(totals, ends, strict=True))
    exposed_s = max(busiest.seconds - busiest.compute_s - busiest.recompute_s, 0.0)
    breakdown = TimeBreakdown(
        compute_s=busiest.compute_s,
        recompute_s=busiest.recompute_s,
        communication_s=exposed_s + ties_s,
        pipeline_bubble_s=max(step_time_s - busiest.seconds - ties_s - optimizer_s, 0.0) if ranks > 1 else 0.0,
        optimizer_s=optimizer_s,
    )
    return Timeline(spans, step_time_s, breakdown, busiest.repeated_s, max(busiest.transfers_s - exposed_s, 0.0))


def _update_s(rank: int, prices: StepPrices) -> tuple[float, float]:
    """Summing tied gradients, and the optimizer."""
    ranks = prices.program.pipeline_ranks
    trained = [port for port in prices.program.parameters if port.gradient is not None]
    ports = [port for port in trained if any(stage % ranks == rank for stage in port.stages)]
    ties_s = sum(transfer.seconds for port in ports if (transfer := tie_transfer(port, prices)))
    moved = optimizer_bytes_moved(sum(prices.value_bytes[port.value] for port in ports), prices.training)
    return ties_s, stream_s(prices.device, moved) if ports else 0.0
