"""The search for large or wide models, in rounds that each take longer: relax, decode, repair, improve."""

import itertools
from dataclasses import replace

import numpy as np

from planner.solver.annealing import Annealer
from planner.solver.arrays import Ints, first_minima
from planner.solver.elimination import Elimination
from planner.solver.moves import settle
from planner.solver.narrowing import narrow
from planner.solver.neighbourhoods import Neighbourhoods
from planner.solver.progress import Progress
from planner.solver.reductions import possible

TEMPERATURES = (0.3, 0.1, 0.033, 0.011, 0.004, 0.0013)
"""As shares of the mean cost of a node or edge."""
FIRST_SWEEPS = 12
MOST_DOUBLINGS = 4
ROUNDS_PER_EFFORT = 3
ROUNDS_WITHOUT_ANSWER = 3
REGION_SIZES = (20, 50, 120, 300)
WORTHWHILE_SHARE_OF_GAP = 0.02
CROSSING_RATIO = 1.5
"""An earlier answer that costs this many times the best has little to give."""
MOST_NODES_TO_CLOSE = 1500


def improve(progress: Progress, effort: float) -> None:
    """For a model from `reduce`. The random numbers are seeded, so only the clock can change the outcome."""
    model = progress.model
    is_small = len(model.sizes) <= MOST_NODES_TO_CLOSE
    random = np.random.default_rng(0)
    # The leanest options make a poor answer, but there is then one to give if the search is stopped early.
    charges = model.memory.charges(np.ones(len(model.memory.room)))
    progress.offer(first_minima(np.where(model.excess(charges) > 0, np.inf, model.costs), model.offsets))
    annealer = Annealer(model, np.zeros(len(model.memory.room)), progress.clock)
    progress.raise_bound(annealer.bound())
    room = np.maximum(model.memory.room, 1e-9 * model.memory.usage.max(initial=0))
    annealer.prices = 0.3 * _scale(progress) / (room * len(room))
    for number in itertools.count():
        if number > max(effort * ROUNDS_PER_EFFORT, ROUNDS_WITHOUT_ANSWER if progress.choices is None else 0):
            return
        length = 2 ** min(number, MOST_DOUBLINGS)
        if number < MOST_DOUBLINGS or not is_small or progress.choices is None:
            temperature = _cool(progress, annealer, TEMPERATURES[: 3 + number], FIRST_SWEEPS * length)
            if progress.is_done:
                return
            decoded = _decode(annealer, temperature)
        neighbourhoods = Neighbourhoods(progress, annealer.prices, annealer.regrets, random)
        _round_off(neighbourhoods, decoded)
        if effort > 0 and progress.choices is not None:
            _search_regions(neighbourhoods, length)
            for _ in range(length // 4 if is_small else 0):
                _start_afresh(neighbourhoods, decoded)
        if is_small and not progress.is_done and number > 0:
            _close(progress, annealer, work=0.1 * 2 ** min(number, 10))
        if progress.is_done:
            return


def _scale(progress: Progress) -> float:
    """The size of a good answer's cost, as far as it is known."""
    return abs(progress.bound) or 1e-9 * progress.model.ceiling


def _cool(progress: Progress, annealer: Annealer, shares: tuple[float, ...], sweeps: int) -> float:
    """Raises the bound, and returns the last temperature."""
    for share in shares:
        # Prices move quickly only while it is hot, so cooling waits while the bound is still climbing.
        for _ in range(8):
            scale = _scale(progress)
            temperature = share * scale / (len(progress.model.sizes) + len(progress.model.first))
            annealer.run(temperature, sweeps)
            progress.raise_bound(annealer.bound(), annealer.prices)
            if progress.is_done:
                return temperature
            if _scale(progress) < 1.005 * scale:
                break
    return temperature


def _close(progress: Progress, annealer: Annealer, work: float) -> None:
    """Narrows the whole model down. The shifts make its bounds tight even where it is too wide to eliminate."""
    with progress.within(
        annealer.shifted(np.ones(len(progress.model.costs), np.bool_)), progress.gap, is_exact=True
    ) as whole:
        if progress.choices is not None:
            whole.offer(progress.choices)
        narrow(whole, annealer.prices, (10_000, 100_000), steps=3, branches=0, work=work)


def _decode(annealer: Annealer, temperature: float) -> Ints:
    """The answer that elimination finds among the likely options."""
    model = annealer.model
    likely = (model.excess(annealer.shares) < 8 * temperature) & model.best_options(annealer.shares, 12)
    alive = possible(model, likely)
    mapping = annealer.shifted(likely if alive is None else alive)
    plan = Elimination(mapping.model, 5000, annealer.clock)
    return mapping.lift(plan.run(mapping.model.priced(annealer.prices)[0]).choices())


def _round_off(neighbourhoods: Neighbourhoods, choices: Ints) -> None:
    """Turns a decoded answer into one that fits, and crosses both with the best answer so far."""
    progress, model = neighbourhoods.progress, neighbourhoods.progress.model
    earlier = progress.choices
    if model.cost(choices) < np.inf:
        progress.offer(settle(model, choices, neighbourhoods.prices))
    for attempt in range(8):
        if progress.is_done or (attempt >= 2 and model.cost(choices) < np.inf):
            break
        choices = neighbourhoods.descend(choices)
        progress.offer(choices)
    if progress.is_done or model.cost(choices) == np.inf:
        return
    fitting = neighbourhoods.repair(choices)
    progress.offer(fitting)
    if not progress.is_done:
        fitting = neighbourhoods.fill(fitting)
        progress.offer(fitting)
    if earlier is not None and model.cost(earlier) < CROSSING_RATIO * progress.cost and not progress.is_done:
        neighbourhoods.search(model.chosen(earlier) | model.chosen(fitting) | model.chosen(choices), work=0.3)


def _start_afresh(neighbourhoods: Neighbourhoods, decoded: Ints) -> None:
    """Where a few large options decide what fits, answers at other prices improve towards other combinations."""
    progress, random = neighbourhoods.progress, neighbourhoods.random
    if progress.is_done:
        return
    fresh = Progress(progress.model, progress.clock, progress.gap, bound=progress.bound)
    prices = neighbourhoods.prices * np.exp(random.normal() + random.normal(size=len(neighbourhoods.prices)) / 2)
    _round_off(replace(neighbourhoods, progress=fresh, prices=prices), decoded)
    if fresh.choices is not None:
        _search_regions(replace(neighbourhoods, progress=fresh), length=4)
        neighbourhoods.search(progress.model.chosen(fresh.choices), work=0.3)
        progress.offer(fresh.choices)


def _search_regions(neighbourhoods: Neighbourhoods, length: int) -> None:
    progress = neighbourhoods.progress
    nodes = len(progress.model.sizes)
    for size in REGION_SIZES:
        if size > 30 * length or size > 2 * nodes:
            break
        # A batch is repeated while it pays: that is cheaper than another round.
        before = np.inf
        while before - progress.cost > WORTHWHILE_SHARE_OF_GAP * (progress.cost - progress.bound):
            before = progress.cost
            for _ in range(length * (1 + min(nodes, 8000) // (4 * size))):
                if progress.is_done:
                    return
                neighbourhoods.search(neighbourhoods.region(size), work=0.1)
    if not progress.is_done and progress.choices is not None:
        progress.offer(neighbourhoods.fill(progress.choices))
