"""The order in which a pipeline rank runs its stages' micro-batches: 1F1B, interleaved where it has several stages."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.program import Program, When


class Action(NamedTuple):
    stage: int
    micro_batch: int
    backward: bool


class PassKind(NamedTuple):
    """Actions of one kind run the same steps."""

    stage: int
    backward: bool
    first: bool
    last: bool

    @property
    def moments(self) -> frozenset[When]:
        """A step runs if its `when` is among these."""
        runs: dict[When, bool] = {"every": True, "first": self.first, "last": self.last}
        return frozenset(when for when in runs if runs[when])


def warm_up(rank: int, ranks: int, stages_per_rank: int, micro_batches: int) -> int:
    """How many forwards a rank runs before it alternates. One more than this are in flight at its peak."""
    ahead = ranks - rank - 1
    if stages_per_rank > 1:
        ahead = 2 * ahead + (stages_per_rank - 1) * ranks
    return min(ahead, micro_batches * stages_per_rank)


class Schedule:
    """Free of deadlock if sends do not block. Interleaving needs `micro_batches` to be a multiple of `ranks`.

    Its arrays have a row for each rank, with that rank's actions in order.
    """

    def __init__(self, ranks: int, stages_per_rank: int, micro_batches: int, training: bool) -> None:
        total = micro_batches * stages_per_rank
        rank, turn = np.ogrid[:ranks, : 2 * total if training else total]
        ahead = np.array(
            [[warm_up(each, ranks, stages_per_rank, micro_batches) if training else total] for each in range(ranks)]
        )
        # Forwards alone, then forwards and backwards in turn, then backwards alone.
        is_early, is_late = turn < ahead, turn >= 2 * total - ahead
        self._backward = is_late | (~is_early & ((turn - ahead) % 2 == 1))
        alternating = (turn - ahead) // 2 + ahead * ~self._backward
        round_, within = np.divmod(
            np.select([is_early, is_late], [turn, turn - total], alternating), ranks * stages_per_rank
        )
        chunk, member = np.divmod(within, ranks)
        self._stage = np.where(self._backward, stages_per_rank - 1 - chunk, chunk) * ranks + rank
        self._micro_batch = round_ * ranks + member
        self._sizes = (ranks * stages_per_rank, micro_batches)
        is_first, is_last = self._micro_batch == 0, self._micro_batch == micro_batches - 1
        codes = 8 * self._stage + 4 * self._backward + 2 * is_first + is_last
        is_used = np.bincount(codes.ravel()) > 0
        self.kinds = [
            PassKind(code // 8, bool(code & 4), bool(code & 2), bool(code & 1))
            for code in np.flatnonzero(is_used).tolist()
        ]
        self.kind_of: NDArray[np.int64] = (np.cumsum(is_used) - 1)[codes]

    @classmethod
    def of(cls, program: Program) -> "Schedule":
        ranks, training = program.pipeline_ranks, any(stage.backward for stage in program.stages)
        return cls(ranks, len(program.stages) // ranks, program.micro_batches, training)

    def actions(self, rank: int) -> list[Action]:
        return list(map(Action, *(rows[rank].tolist() for rows in (self._stage, self._micro_batch, self._backward))))

    def play(self, timing: Callable[[PassKind], tuple[float, float, float]]) -> tuple[NDArray[np.float64], ...]:
        """When each action starts, and when it stops.

        `timing` gives an action's duration, when its message reaches the next stage, and how much of the action can run
        before its own message has come.
        """
        ranks, turns = self.kind_of.shape
        rank, turn = np.ogrid[:ranks, :turns]
        # A message comes from an earlier turn, or in the same turn from the rank before it in its direction.
        places = 2 * ranks * turn + np.where(self._backward, 2 * ranks - 1 - rank, rank)
        order = np.argsort(places, axis=None)
        # Arrivals are numbered as they are played, after one at time zero for the ends of the pipeline.
        numbers = np.empty((ranks, turns), np.int64)
        numbers.ravel()[order] = np.arange(1, len(order) + 1)
        senders = self._of_senders(numbers).ravel()[order]
        timings = [timing(kind) for kind in self.kinds]
        arrivals, free_s, played = [0.0], [0.0] * ranks, []
        for own, sender, kind in zip(
            (order // turns).tolist(), senders.tolist(), self.kind_of.ravel()[order].tolist(), strict=True
        ):
            seconds, sent_s, lead_s = timings[kind]
            if (start := arrivals[sender] - lead_s) < free_s[own]:
                start = free_s[own]
            free_s[own] = start + seconds
            arrivals.append(start + sent_s)
            played.append(start)
        starts = np.empty((ranks, turns))
        starts.ravel()[order] = played
        return starts, starts + np.array(timings)[self.kind_of, 0]

    def _of_senders(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each action, the value of the one whose message it needs, or zero."""
        table, backward = np.zeros((self._sizes[0] + 1, self._sizes[1], 2), np.int64), self._backward.astype(np.int64)
        table[self._stage, self._micro_batch, backward] = values
        return np.asarray(table[self._stage + 2 * backward - 1, self._micro_batch, backward])

    @cached_property
    def _turns(self) -> NDArray[np.int64]:
        return self.play(lambda _: (1, 1, 0))[0].astype(np.int64)

    @cached_property
    def _sent_turns(self) -> NDArray[np.int64]:
        return self._of_senders(self._turns)

    def waiting(self, rank: int, message_bytes: Sequence[int]) -> NDArray[np.object_]:
        """During each action, the bytes for later ones that a rank holds if it receives in the turn of the sending.

        `message_bytes` has what each kind of pass receives.
        """
        sizes, sent = np.array(message_bytes, object)[self.kind_of[rank]], self._sent_turns[rank]
        order = np.argsort(sent)
        come = np.array([0, *sizes[order].cumsum()], object)[np.searchsorted(sent[order], self._turns[rank], "right")]
        return np.asarray(come - sizes.cumsum())

    def turns(self) -> dict[Action, int]:
        """When each action runs if all take equally long."""
        starts = self._turns.tolist()
        return {
            action: turn
            for rank, row in enumerate(starts)
            for action, turn in zip(self.actions(rank), row, strict=True)
        }
