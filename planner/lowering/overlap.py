"""Places the communication of weights: small tensors share buckets, gathers start early, and reductions end late."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from planner.layouts.layout import Layout
from planner.layouts.links import Links
from planner.program import Move, SendRecv, Step

MAX_BUCKET_BYTES = 32 << 20
MAX_BUCKET_MEMORY_SHARE = 0.002
LATENCIES_PER_BUCKET = 8
_BUCKETED = ("all_reduce", "all_gather", "reduce_scatter")


def bucket_bytes(latency_s: float, per_byte_s: float, links: Links) -> float:
    """Beyond this size a collective's latency no longer matters."""
    limit = min(MAX_BUCKET_BYTES, MAX_BUCKET_MEMORY_SHARE * links.cluster.memory_bytes)
    return min(limit, LATENCIES_PER_BUCKET * latency_s / per_byte_s) if per_byte_s else limit


@dataclass(eq=False)
class Errand:
    """The steps that fetch one weight, or that reduce its gradient. They depend on no other step in between."""

    steps: list[Step]
    size_bytes: int
    dtypes: tuple[str, ...]
    is_fetch: bool


def place_errands(
    items: Sequence[Step | Errand], layouts: Sequence[Layout], links: Links, segments: int, overlap: bool
) -> tuple[Step, ...]:
    """With overlap, about one segment's weights are under way at a time."""
    steps: list[Step] = []
    errands: list[tuple[int, Errand]] = []
    for item in items:
        if isinstance(item, Errand):
            errands.append((len(steps), item))
        else:
            steps.append(item)
    is_pipelined = any(isinstance(step, SendRecv) for step in steps)
    inserted: list[list[Step]] = [[] for _ in range(len(steps) + 1)]
    for is_fetch, schedule in ((False, _finish_late), (True, _start_early)):
        chosen = _bucketed([(at, errand) for at, errand in errands if errand.is_fetch == is_fetch], layouts, links)
        if overlap:
            # In a pipeline, what happens once a step is kept off the path from stage to stage altogether.
            is_free = is_pipelined and all(errand.steps[0].when != "every" for _, errand in chosen)
            schedule(chosen, sum(errand.size_bytes for _, errand in chosen) / (1 if is_free else segments), inserted)
            continue
        for at, errand in chosen:
            # Stages would otherwise gather or reduce one after another, each while the next waits for its message.
            if is_pipelined and errand.steps[0].when != "every":
                at = 0 if is_fetch else -1
            inserted[at] += errand.steps
    for before, step in zip(inserted, steps, strict=False):
        before.append(step)
    return tuple(step for part in inserted for step in part)


def _bucketed(errands: list[tuple[int, Errand]], layouts: Sequence[Layout], links: Links) -> list[tuple[int, Errand]]:
    buckets: list[list[tuple[int, Errand]]] = []
    filling: dict[object, tuple[list[tuple[int, Errand]], int]] = {}
    for at, errand in errands:
        moves = [
            (step.kind, layouts[step.parts[0].source].mesh, step.axes)
            for step in errand.steps
            if isinstance(step, Move)
        ]
        limit = bucket_bytes(*links.terms(*moves[0]), links) if all(kind in _BUCKETED for kind, _, _ in moves) else 0
        if errand.size_bytes >= limit:
            buckets.append([(at, errand)])
            continue
        key = (errand.dtypes, *moves, *((step.step, step.when) for step in errand.steps))
        members, size = filling.get(key, ([], 0))
        if not members or size >= limit:
            members, size = [], 0
            buckets.append(members)
        members.append((at, errand))
        filling[key] = (members, size + errand.size_bytes)
    return sorted(map(_merged, buckets), key=lambda placed: placed[0])


def _merged(members: list[tuple[int, Errand]]) -> tuple[int, Errand]:
    first = members[0][1]
    steps: list[Step] = []
    for alike in zip(*(errand.steps for _, errand in members), strict=True):
        moves = [step for step in alike if isinstance(step, Move)]
        steps += [replace(moves[0], parts=tuple(step.parts[0] for step in moves))] if len(moves) > 1 else alike
    at = members[0 if first.is_fetch else -1][0]
    return at, Errand(steps, sum(errand.size_bytes for _, errand in members), first.dtypes, first.is_fetch)


def _start_early(errands: list[tuple[int, Errand]], window_bytes: float, inserted: list[list[Step]]) -> None:
    """Each fetch starts when an earlier weight is first used: at least the one before it."""
    ahead: deque[tuple[int, int]] = deque()
    start = ahead_bytes = 0
    for at, errand in errands:
        while ahead and ahead_bytes + errand.size_bytes > window_bytes:
            start, size = ahead.popleft()
            ahead_bytes -= size
        inserted[start] += errand.steps
        ahead.append((at, errand.size_bytes))
        ahead_bytes += errand.size_bytes


def _finish_late(errands: list[tuple[int, Errand]], window_bytes: float, inserted: list[list[Step]]) -> None:
    """Each reduction starts at once, and what follows it waits until later ones have started."""
    under_way: deque[tuple[deque[Step], int]] = deque()

    def advance(rest: deque[Step], size: int, steps: list[Step]) -> None:
        while rest:
            steps.append(step := rest.popleft())
            if isinstance(step, Move) and step.overlap and rest:
                under_way.append((rest, size))
                return

    for at, errand in errands:
        while under_way and errand.size_bytes + sum(size for _, size in under_way) > window_bytes:
            advance(*under_way.popleft(), inserted[at])
        advance(deque(errand.steps), errand.size_bytes, inserted[at])
    while under_way:
        advance(*under_way.popleft(), inserted[-1])
