"""The time of a training step: overlapped communication runs on a second stream, and stages wait for each other."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cost_models import stream_s
from planner.plan import TimeBreakdown
from planner.pricing.kernels import optimizer_bytes_moved
from planner.pricing.steps import StepPrices, Transfer
from planner.program import Compute, Move, Port, SendRecv, Step
from planner.schedule import PassKind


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
    starts_s: NDArray[np.float64]
    """Of the schedule's actions."""
    stops_s: NDArray[np.float64]
    step_time_s: float
    breakdown: TimeBreakdown
    repeated_s: float
    hidden_s: float


def _time_pass(prices: StepPrices, kind: PassKind, ticks: list[Tick] | None = None) -> Pass:
    contention = prices.device.overlap_cost if prices.training.overlap else 1.0
    clock = link_free = compute = recompute = repeated = transfers = arrival = 0.0
    lead = 0.0
    host_s, issued = prices.training.stack.host_us * 1e-6, 0.0
    ready: dict[int, float] = {}
    early: set[int] = set()
    stage, backward, moments = prices.program.stages[kind.stage], kind.backward, kind.moments
    for step, cost in zip(
        stage.backward if backward else stage.forward, prices.stages[kind.stage][backward], strict=True
    ):
        if step.when not in moments:
            continue
        for value in step.reads if ready else ():
            if value in ready and (waited := ready.pop(value) - clock) > 0:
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
                ready.update(dict.fromkeys(step.writes, link_free))
                clock += contention * transfer.seconds
            else:
                clock += prices.exposed_share(step) * transfer.seconds
        if ticks is not None:
            ticks.append(Tick(step, start, start + cost.compute_s, clock, link_free))
    return Pass(max(clock, link_free), compute, recompute, repeated, transfers, arrival, lead)


def pass_ticks(prices: StepPrices, kind: PassKind) -> list[Tick]:
    """One for each step that runs in a pass."""
    ticks: list[Tick] = []
    _time_pass(prices, kind, ticks)
    return ticks


def tie_transfer(port: Port, prices: StepPrices) -> Transfer | None:
    """The all-reduce of a gradient among the pipeline ranks that share a weight."""
    program = prices.program
    size = len({stage % program.pipeline_ranks for stage in port.stages})
    if size < 2 or port.gradient is None:
        return None
    received = 2 * (size - 1) * prices.value_bytes[port.gradient] / size
    return Transfer("all_reduce", size, received, prices.links.tie_seconds(program.devices, received))


def timeline(prices: StepPrices) -> Timeline:
    ranks, schedule = prices.program.pipeline_ranks, prices.schedule
    passes = {kind: _time_pass(prices, kind) for kind in schedule.kinds}
    starts_s, stops_s = schedule.play(lambda kind: (passes[kind].seconds, passes[kind].arrival_s, passes[kind].lead_s))
    ends = [_update_s(ports, prices) for ports in prices.held]
    step_time_s = max(stop_s + sum(end) for stop_s, end in zip(stops_s[:, -1].tolist(), ends, strict=True))
    table = np.array(list(passes.values()))
    totals = [Pass(*table[kinds].sum(0).tolist()) for kinds in schedule.kind_of]
    busiest, (ties_s, optimizer_s) = max(zip(totals, ends, strict=True))
    exposed_s = max(busiest.seconds - busiest.compute_s - busiest.recompute_s, 0.0)
    breakdown = TimeBreakdown(
        compute_s=busiest.compute_s,
        recompute_s=busiest.recompute_s,
        communication_s=exposed_s + ties_s,
        pipeline_bubble_s=max(step_time_s - busiest.seconds - ties_s - optimizer_s, 0.0) if ranks > 1 else 0.0,
        optimizer_s=optimizer_s,
    )
    hidden_s = max(busiest.transfers_s - exposed_s, 0.0)
    return Timeline(starts_s, stops_s, step_time_s, breakdown, busiest.repeated_s, hidden_s)


def _update_s(held: list[Port], prices: StepPrices) -> tuple[float, float]:
    """Summing tied gradients, and the optimizer."""
    ports = [port for port in held if port.gradient is not None]
    ties_s = sum(transfer.seconds for port in ports if (transfer := tie_transfer(port, prices)))
    moved = optimizer_bytes_moved(sum(prices.value_bytes[port.value] for port in ports), prices.training)
    return ties_s, stream_s(prices.device, moved) if ports else 0.0
