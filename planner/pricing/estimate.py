"""A program's estimate on a cluster, and the list of its collectives."""

import math
from collections import Counter
from functools import cached_property

from cost_models import Cluster
from planner.plan import Collective, Estimate, Phase
from planner.pricing.kernels import model_flops
from planner.pricing.memory import Peak, peak_memory
from planner.pricing.steps import StepPrices, Transfer
from planner.pricing.timeline import Timeline, tie_transfer, timeline
from planner.program import Compute, Gradient, Move, Program, Step
from planner.request import Training


class PricedProgram:
    def __init__(self, program: Program, cluster: Cluster, training: Training) -> None:
        self.program, self.cluster = program, cluster
        self.prices = StepPrices(program, cluster, training)

    @cached_property
    def peak(self) -> Peak:
        return peak_memory(self.prices)

    @cached_property
    def timeline(self) -> Timeline:
        return timeline(self.prices)

    @property
    def fits(self) -> bool:
        return self.peak.total_bytes <= self.cluster.usable_bytes

    @cached_property
    def estimate(self) -> Estimate:
        flops = self._flops_by_dtype()
        at_peak_s = sum(count / self.cluster.spec.peak_flops(dtype) for dtype, count in flops.items())
        return Estimate(
            step_time_s=self.timeline.step_time_s,
            peak_memory_bytes=self.peak.total_bytes,
            time=self.timeline.breakdown,
            memory=self.peak.breakdown,
            reserve_bytes=self.cluster.reserve_bytes,
            fits=self.fits,
            repeated_compute_s=self.timeline.repeated_s,
            hidden_communication_s=self.timeline.hidden_s,
            model_flops=sum(flops.values()),
            mfu=at_peak_s / (self.timeline.step_time_s * self.program.world_size or 1),
        )

    def _flops_by_dtype(self) -> dict[str, float]:
        program = self.program
        forward = {step.op: step for stage in program.stages for step in stage.forward if isinstance(step, Compute)}
        backward = (step for stage in program.stages for step in stage.backward if isinstance(step, Gradient))
        wanted = {step.op: tuple(value is not None for value in step.gradients) for step in backward}
        runs: Counter[tuple[int, tuple[bool, ...]]] = Counter()
        for op, step in forward.items():
            runs[step.kernel, wanted.get(op, (False,) * len(step.inputs))] += self._runs(step)
        flops: dict[str, float] = {}
        for (kernel, gradients), count in runs.items():
            rule = self.prices.rules[kernel]
            flops[rule.result.dtype] = flops.get(rule.result.dtype, 0.0) + count * model_flops(rule, gradients)
        return flops

    def _runs(self, step: Step) -> int:
        return self.program.micro_batches if step.when == "every" else 1

    def op_seconds(self) -> dict[str, float]:
        """Each op's kernels on one device in one training step."""
        seconds: dict[str, float] = {}
        for stage, (forward, backward) in zip(self.program.stages, self.prices.stages, strict=True):
            for step, cost in zip((*stage.forward, *stage.backward), (*forward, *backward), strict=True):
                if isinstance(step, Compute | Gradient):
                    seconds[step.op] = seconds.get(step.op, 0.0) + cost.compute_s * self._runs(step)
        return seconds

    def collectives(self) -> tuple[Collective, ...]:
        program, found = self.program, []
        weights = {port.name for port in program.parameters}
        for number, (stage, costs) in enumerate(zip(program.stages, self.prices.stages, strict=True)):
            phases: list[Phase] = ["forward", "backward"]
            for phase, steps, priced in zip(phases, (stage.forward, stage.backward), costs, strict=True):
                for step, cost in zip(steps, priced, strict=True):
                    for transfer in cost.transfers:
                        is_inner = isinstance(step, Compute | Gradient)
                        names = (step.op,) if is_inner else tuple(program.values[value].tensor for value in step.reads)  # type: ignore[union-attr]
                        # Gathering updated weights once a step finishes the optimizer's work.
                        is_update = step.when == "first" and names[0] in weights
                        overlapped = isinstance(step, Move) and step.overlap
                        found.append(
                            _listed(
                                transfer, "update" if is_update else phase, names, number, self._runs(step), overlapped
                            )
                        )
        for port in program.parameters:
            if tied := tie_transfer(port, self.prices):
                found.append(_listed(tied, "update", (f"grad.{port.name}",), port.stages[0], 1, False))
        return tuple(found)


def _listed(
    transfer: Transfer, phase: Phase, names: tuple[str, ...], stage: int, runs: int, overlapped: bool
) -> Collective:
    received = math.ceil(transfer.recv_bytes - 1e-6)
    return Collective(
        transfer.kind, phase, names[0], names, transfer.group_size, received, stage, runs, transfer.seconds, overlapped
    )
