"""The order in which a pipeline rank runs its stages' micro-batches: 1F1B, interleaved where it has several stages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Action(NamedTuple):
    stage: int
    micro_batch: int
    backward: bool


def warm_up(rank: int, ranks: int, stages_per_rank: int, micro_batches: int) -> int:
    """How many forwards a rank runs before it alternates. One more than this are in flight at its peak."""
    ahead = ranks - rank - 1
    if stages_per_rank > 1:
        ahead = 2 * ahead + (stages_per_rank - 1) * ranks
    return min(ahead, micro_batches * stages_per_rank)


def actions(rank: int, ranks: int, stages_per_rank: int, micro_batches: int, training: bool) -> list[Action]:
    """Free of deadlock if sends do not block. Interleaving needs `micro_batches` to be a multiple of `ranks`."""

    def nth(count: int, backward: bool) -> Action:
        round_, within = divmod(count, ranks * stages_per_rank)
        chunk, member = divmod(within, ranks)
        chunk = stages_per_rank - 1 - chunk if backward else chunk
        return Action(chunk * ranks + rank, round_ * ranks + member, backward)

    total = micro_batches * stages_per_rank
    ahead = warm_up(rank, ranks, stages_per_rank, micro_batches) if training else total
    order = [nth(count, False) for count in range(ahead)]
    for count in range(total if training else 0):
        if ahead + count < total:
            order.append(nth(ahead + count, False))
        order.append(nth(count, True))
    return order


class Span(NamedTuple):
    action: Action
    start_s: float
    stop_s: float


def play(
    orders: Sequence[Sequence[Action]], stages: int, timing: Callable[[Action], tuple[float, float, float]]
) -> list[list[Span]]:
    """When each rank runs each of its actions.

    `timing` gives an action's duration, when its message reaches the next stage, and how much of the action can run
    before its own message has come.
    """
    spans: list[list[Span]] = [[] for _ in orders]
    arrivals: dict[tuple[int, int, bool], float] = {}
    while any(len(done) < len(order) for done, order in zip(spans, orders, strict=True)):
        for done, order in zip(spans, orders, strict=True):
            while len(done) < len(order):
                stage, micro_batch, backward = action = order[len(done)]
                sender = stage + 1 if backward else stage - 1
                arrival = arrivals.get((sender, micro_batch, backward)) if 0 <= sender < stages else 0.0
                if arrival is None:
                    break
                seconds, sent_s, lead_s = timing(action)
                start = max(arrival - lead_s, done[-1].stop_s if done else 0.0)
                done.append(Span(action, start, start + seconds))
                arrivals[action] = start + sent_s
    return spans
