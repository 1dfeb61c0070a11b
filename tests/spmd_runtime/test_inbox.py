"""Pipelines go on even if a rank waits for all of its sends and receives whenever it computes, as a GPU may."""

from collections import Counter
from itertools import accumulate
from types import SimpleNamespace

import pytest

from planner.program import SendRecv, Stage
from planner.schedule import Schedule
from spmd_runtime.execution.inbox import Inbox


def message(boundary, backward, role):
    return SendRecv(f"{boundary} {backward}", "backward" if backward else "forward", role, 0, 0, ())


def events(rank, ranks, chunks, micro_batches, training, early):
    """A rank's posts as (message, role), with None wherever it waits for the device."""
    count, found = ranks * chunks, []
    stages = [
        Stage(
            (message(stage - 1, False, "recv"),) if stage else (),
            (message(stage, True, "recv"),) if training and stage < count - 1 else (),
        )
        for stage in range(count)
    ]
    program = SimpleNamespace(stages=stages, pipeline_ranks=ranks, micro_batches=micro_batches)
    resolver = SimpleNamespace(program=program, expect=lambda step: early and found.append((step.message, "recv")))
    inbox = Inbox(resolver, rank)
    inbox.begin()
    for action in Schedule(ranks, chunks, micro_batches, training).actions(rank):
        inbox.before(action)
        if not early:
            steps = stages[action.stage].backward if action.backward else stages[action.stage].forward
            found += [(step.message, "recv") for step in steps]
        found.append(None)
        if 0 <= (boundary := action.stage - action.backward) < count - 1:
            found.append((message(boundary, action.backward, "send").message, "send"))
            resolver.after_send()
            found += [None] * early
    return found


def finishes(ranks, *settings, early):
    queues = [events(rank, ranks, *settings, early)[::-1] for rank in range(ranks)]
    posted = [Counter() for _ in queues]

    def is_matched(own):
        everyones = sum(posted, Counter())
        return all(everyones[name, "recv" if role == "send" else "send"] >= own[name, role] for name, role in own)

    while ready := [rank for rank, queue in enumerate(queues) if queue and (queue[-1] or is_matched(posted[rank]))]:
        for rank in ready:
            posted[rank].update(filter(None, [queues[rank].pop()]))
    return not any(queues) and all(map(is_matched, posted))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("chunks", [1, 2, 3])
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_no_schedule_deadlocks(ranks, chunks, training):
    for micro_batches in (ranks, 3 * ranks) if chunks > 1 else (1, 2, 7):
        assert finishes(ranks, chunks, micro_batches, training, early=True)


def test_receiving_only_when_needed_would_deadlock_an_interleaved_schedule():
    assert finishes(2, 1, 4, True, early=False)
    assert not finishes(2, 2, 4, True, early=False)


@pytest.mark.parametrize(("ranks", "chunks", "micro_batches", "most"), [(2, 1, 8, 1), (2, 4, 8, 3), (8, 4, 32, 4)])
def test_the_estimate_counts_the_messages_that_are_received_early(ranks, chunks, micro_batches, most):
    schedule, last = Schedule(ranks, chunks, micro_batches, True), ranks * chunks - 1
    sizes = [int(kind.stage != (last if kind.backward else 0)) for kind in schedule.kinds]
    estimates = [schedule.waiting(rank, sizes).tolist() for rank in range(ranks)]
    assert max(map(max, estimates)) == most
    for rank, estimate in enumerate(estimates):
        posted = events(rank, ranks, chunks, micro_batches, True, early=True)
        received = list(accumulate(bool(event) and event[1] == "recv" for event in posted))
        held_while_computing = iter(count for count, event in zip(received, posted, strict=True) if event is None)
        used = 0
        for action, kind, estimated in zip(schedule.actions(rank), schedule.kind_of[rank], estimate, strict=True):
            used, held = used + sizes[kind], next(held_while_computing)
            if 0 <= action.stage - action.backward < last:
                assert next(held_while_computing) - used == estimated
            assert held - used <= estimated
