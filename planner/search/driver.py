"""Best-first search over configurations.

Each waits in a queue under a lower bound on its step time. Taking one from the front tightens its bound, by ever more
work: perfect scaling with the pipeline's bubble; one micro-batch's ops and reshards; the whole problem; and last the
lowered program's real memory. The search ends when the best checked plan is within the gap of every bound left.
"""

import heapq
import math
from dataclasses import dataclass, field
from enum import IntEnum

from planner.graph.folding import SMALL_GRAPH_OPS
from planner.pricing.kernels import OPTIMIZER_STATES, master_dtype
from planner.progress import Progress, no_progress
from planner.search.attempt import Attempt, Effort, Outcome
from planner.search.context import Context
from planner.search.problem import Formulation
from planner.search.space import Axes, Configuration, Space
from planner.solver import Budget, Solution
from planner.tensors import ITEM_BYTES

GAP = 0.008
"""Under the 1% that a plan calls optimal, with room for rounding."""
MAX_WORK = 200_000
WORK_PER_OP = 45
SECOND_LOOK = 0.06
"""The share of the work that runners-up get, if that is enough to lower two of them."""
MAX_CHECKS = 8
TRUSTED_MISS = 0.03
TRUSTED_WAITING = 0.15
MAX_DOUBT = 0.2
DOUBT_OF_WAITING = 0.6
"""The solver's model is rough about overlap and bubbles: by up to this share of the time that they leave idle."""
MAX_LAST_TRIES = 4


class _Next(IntEnum):
    CHECK = 0
    SOLVE_CLOSELY = 1
    SOLVE = 2
    BOUND_FAMILY = 3
    PLAY = 4
    RELAX = 5


@dataclass(order=True)
class _Entry:
    key: float
    next: _Next
    order: int
    attempt: Attempt = field(compare=False)
    bound: float = field(compare=False)
    solution: Solution | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Result:
    best: Outcome | None
    objective_s: float
    """The least among the plans that fit, of which `best` has the best estimate."""
    lower_bound_s: float


class Driver:
    def __init__(
        self,
        context: Context,
        space: Space,
        effort: Effort,
        progress: Progress = no_progress,
        gap: float = GAP,
        share: float = 1.0,
    ) -> None:
        self.context, self.space, self.effort, self.progress = context, space, effort, progress
        self.gap = gap if len(context.analysis.graph.nodes) > SMALL_GRAPH_OPS else 1e-9
        self.limit = float(context.links.cluster.usable_bytes)
        self.max_work = effort.work + int(share * (MAX_WORK + WORK_PER_OP * len(context.analysis.copies)))
        self.start, self.doubt = effort.work, 0.0
        self._second_work = int(SECOND_LOOK * (self.max_work - self.start))
        self.best: Outcome | None = None
        self._estimates: dict[float, float] = {}
        """The objective and the step time of each checked plan that fits."""
        self._corrections: dict[object, float] = {}
        """Their ratio, for each kind of configuration that was checked."""
        self.checked: list[float] = []
        """The lower bounds of the configurations that were checked."""
        self.queue: list[_Entry] = []
        self._configurations = set(space.configurations)
        self._families: dict[Configuration, tuple[float, float]] = {}
        self._unchecked: dict[int, float] = {}
        self._relaxed: dict[tuple[object, ...], float] = {}
        self._unlimited: dict[Axes, tuple[int, float]] = {}
        """For a mesh without a pipeline, a number of micro-batches and its time without a memory limit."""

    def run(self) -> Result:
        if least_state_bytes(self.context) > self.limit:
            return Result(None, math.inf, math.inf)
        for order, configuration in enumerate(self.space.configurations):
            attempt = Attempt(self.context, configuration, self.space.recipe, self.effort, self.gap / 2)
            # Equal bounds must stay equal after rounding, so that the order of the space decides among them.
            bound = float(f"{self._ideal_s(configuration) * self._least_weight(configuration):.9e}")
            self.queue.append(_Entry(bound, _Next.RELAX, order, attempt, bound))
        heapq.heapify(self.queue)
        if not self._explore():
            self.effort.interrupted |= self.effort.is_late
            self._settle()
        elif (doubt := self._roughness()) and self._second_work >= 2 * len(self.context.analysis.graph.nodes):
            # The runners-up may turn out faster once they are lowered.
            self.doubt = min(doubt, MAX_DOUBT)
            self.max_work = min(self.max_work, self.effort.work + self._second_work)
            self.effort.interrupted |= not self._explore() and self.effort.is_late
        bound = min([*self.checked, *(entry.bound for entry in self.queue)], default=math.inf)
        return Result(self.best, min(self._estimates, default=math.inf), bound)

    def _roughness(self) -> float:
        """By what share the solver's cost may misjudge a rival of the best plan, if that is too much to ignore."""
        if not (self.best and self.best.objective_s and self.best.step_time_s):
            return 0.0
        miss, time = abs(self.best.step_time_s / self.best.objective_s - 1), self.best.priced.timeline.breakdown
        waiting = (time.communication_s + time.pipeline_bubble_s) / self.best.step_time_s
        is_rough = miss > TRUSTED_MISS or waiting > TRUSTED_WAITING
        return max(miss, DOUBT_OF_WAITING * waiting) if is_rough else 0.0

    def _is_outdone(self, entry: _Entry) -> bool:
        """Whether a runner-up loses even if the model misjudges it as it did another of its kind."""
        correction = self._corrections.get(_kind_of(entry.attempt.configuration))
        return bool(self.doubt and self.best and correction and entry.bound * correction > self.best.step_time_s)

    def _explore(self) -> bool:
        """False if work or time runs out with configurations still open."""
        steps = [self._check, self._solve_closely, self._solve, self._bound_family, self._play, self._relax]
        while self.queue and self.queue[0].key < self._target():
            if self.effort.work > self.max_work or len(self._estimates) >= MAX_CHECKS or self.effort.is_late:
                return False
            entry = heapq.heappop(self.queue)
            if self._is_outdone(entry):
                self._unchecked.pop(entry.order, None)
                self.checked.append(entry.bound)
                continue
            steps[entry.next](entry)
            self.progress(self._status(), (self.effort.work - self.start) / (self.max_work - self.start))
        return True

    def _status(self) -> str:
        best = f", best {self.best.step_time_s:.4g} s a step" if self.best else ""
        return f"Searching: {self.effort.problems} problems solved{best}"

    def _settle(self) -> None:
        """Out of work or time: checks the best answer that waits, after solving a few likely ones if none does."""
        for entry in sorted(self.queue, key=lambda each: (each.next, each.key))[:MAX_LAST_TRIES]:
            if self.best or any(each.solution and each.solution.choices for each in self.queue):
                break
            entry.solution = entry.attempt.roughly(self.limit, math.inf)
        solved = [
            (each.solution.cost, each.order, each) for each in self.queue if each.solution and each.solution.choices
        ]
        for cost, _, entry in sorted(solved)[:MAX_LAST_TRIES]:
            if self.best is None or (cost < self._target() and not self.effort.is_late):
                self.queue.remove(entry)
                self._check(entry)

    def _target(self) -> float:
        """A configuration whose bound reaches this cannot gain more than the gap."""
        return min(self._estimates, default=math.inf) * (1 + self.doubt) / (1 + self.gap)

    def _cutoff(self) -> float:
        """The same, counting on the answers that wait to be checked."""
        return min([self._target(), *(key * (1 + self.doubt) for key in self._unchecked.values())])

    def _least_weight(self, configuration: Configuration) -> float:
        _, ranks, virtual, count = configuration
        return self.context.workload.partition(ranks, virtual).least_weight(virtual, count)

    def _weight(self, configuration: Configuration) -> float:
        return self.context.workload.weight(*configuration[1:])

    def _ideal_s(self, configuration: Configuration) -> float:
        """One micro-batch, perfectly split."""
        return float(self.context.workload.before_s[-1]) / (configuration.micro_batches * configuration.axes.mesh.size)

    def _play(self, entry: _Entry) -> None:
        """More stages a rank cost memory and messages, so they are worth solving only if they shrink the bubble."""
        configuration = entry.attempt.configuration
        fewer = (configuration._replace(virtual_stages=count) for count in range(1, configuration.virtual_stages))
        weight = self._weight(configuration)
        rivals = (other for other in fewer if other in self._configurations and self._least_weight(other) <= weight)
        if not any(self._weight(other) <= weight for other in rivals):
            self._requeue(entry, entry.bound * weight / self._least_weight(configuration), _Next.BOUND_FAMILY)

    def _requeue(self, entry: _Entry, bound: float, next_: _Next) -> None:
        entry.bound, entry.next = max(entry.bound, bound), next_
        entry.key = entry.solution.cost / (1 + self.gap) if entry.solution and next_ == _Next.CHECK else entry.bound
        if next_ == _Next.CHECK:
            self._unchecked[entry.order] = entry.key
        if entry.key > self._cutoff():
            entry.attempt.forget()
        if math.isfinite(entry.key):
            heapq.heappush(self.queue, entry)

    def _relax(self, entry: _Entry) -> None:
        axes, ranks, _, count = configuration = entry.attempt.configuration
        if len(self.space.configurations) == 1:
            return self._solve(entry)
        if ranks > 1:
            # Configurations differ in little but their weight if they give each replica the same micro-batch.
            inner = tuple(pair for pair in zip(axes.mesh.shape, axes.kinds, strict=True) if pair[1] != "data")
            key = (inner, axes.replicas * count)
            if key not in self._relaxed:
                problem = Formulation(
                    self.context, configuration, self.space.recipe, relaxed=True, weight=1.0
                ).problem()
                self._relaxed[key] = self.effort.solve(problem, Budget(self.gap, effort=0)).lower_bound
            return self._requeue(entry, self._relaxed[key] * self._least_weight(configuration), _Next.PLAY)
        # More micro-batches are never faster, so they pay only by saving memory.
        known = self._unlimited.get(axes)
        if known and known[0] < count and known[1] > entry.bound:
            return self._requeue(entry, known[1], _Next.RELAX)
        self._unlimited[axes] = (count, bound := entry.attempt.without_limit().lower_bound)
        return self._requeue(entry, bound, _Next.SOLVE)

    def _bound_family(self, entry: _Entry) -> None:
        """Interleaving only adds messages and memory, and hides less. So one stage a rank, priced with the bubble of
        the first interleaved configuration to get here, bounds all that differ in nothing else."""
        configuration = entry.attempt.configuration
        plain, weight = configuration._replace(virtual_stages=1), self._weight(configuration)
        if configuration == plain and plain not in self._families:
            return self._solve(entry)
        if plain not in self._families:
            attempt = Attempt(self.context, plain, self.space.recipe, self.effort, entry.attempt.gap, weight)
            self._families[plain] = (weight, attempt.roughly(self.limit, self._cutoff()).lower_bound)
        least, bound = self._families[plain]
        bound = bound + (weight - least) * entry.bound / weight if weight >= least else bound * weight / least
        return self._requeue(entry, bound, _Next.SOLVE)

    def _solve(self, entry: _Entry) -> None:
        solution = entry.solution = entry.attempt.roughly(self.limit, cutoff := self._cutoff())
        if solution.choices and solution.cost < cutoff:
            self.effort.memory_price = solution.memory_price
        is_done = (
            solution.status == "optimal" and solution.choices and not entry.attempt.model.drops_any(solution.choices)
        )
        self._requeue(entry, _bound_of(solution), _Next.CHECK if is_done else _Next.SOLVE_CLOSELY)

    def _solve_closely(self, entry: _Entry) -> None:
        cutoff = self._cutoff()
        solution = entry.attempt.closely(self.limit, entry.solution, cutoff)
        if solution.lower_bound >= cutoff:
            self._requeue(entry, _bound_of(solution), _Next.SOLVE_CLOSELY)
        elif solution.choices:
            entry.solution = solution
            self._requeue(entry, solution.lower_bound, _Next.CHECK)

    def _check(self, entry: _Entry) -> None:
        assert entry.solution is not None
        self._unchecked.pop(entry.order, None)
        kind = _kind_of(entry.attempt.configuration)
        for objective_s, step_time_s in self._estimates.items():
            if objective_s and math.isclose(entry.solution.cost, objective_s, rel_tol=1e-4):
                # The same plan, found on another mesh.
                self._corrections[kind] = step_time_s / objective_s
                return self.checked.append(entry.bound)
        outcome, bound = entry.attempt.fitted(entry.solution)
        entry.attempt.forget()
        self.checked.append(bound if outcome else math.inf)
        if outcome:
            self._estimates[outcome.objective_s] = outcome.step_time_s
            self._corrections[kind] = outcome.step_time_s / (outcome.objective_s or math.inf)
        if outcome and (self.best is None or outcome.step_time_s < self.best.step_time_s):
            self.best = outcome


def _kind_of(configuration: Configuration) -> object:
    """The solver's model misses the estimate by about as much for all configurations of one kind."""
    return configuration.axes, configuration.pipeline_ranks, configuration.virtual_stages > 1


def _bound_of(solution: Solution) -> float:
    return math.inf if solution.status == "infeasible" else solution.lower_bound


def least_state_bytes(context: Context) -> float:
    """Weights, gradients and optimizer state, spread evenly over all devices."""
    analysis, total = context.analysis, 0.0
    for name, source in analysis.graph.sources.items():
        if analysis.is_weight(name):
            trained = name in analysis.differentiated
            copies = 2 + OPTIMIZER_STATES[analysis.training.optimizer] if trained else 1
            item_bytes = ITEM_BYTES[master_dtype(source.dtype, trained, analysis.training)]
            total += copies * math.prod(source.shape) * item_bytes
    return total / context.links.cluster.device_count
