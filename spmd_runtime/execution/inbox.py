"""Posts a pipeline rank's receives before the actions that need them.

An NCCL send is a kernel that runs until the peer receives. Loading a kernel, compiling, creating a communicator and
freeing cached memory may each wait for all kernels on the device. Two ranks that do so, each before receiving what the
other has sent, wait for ever. So the schedule is played in turns of one action, and a message is sent and received in
the same turn. What a rank then waits for never depends on its own later work.
"""

from collections import deque

from planner.program import Program, SendRecv
from planner.schedule import Action, Schedule
from spmd_runtime.execution.steps import Resolver


def _incoming(program: Program, pipeline_rank: int, turns: dict[Action, int]) -> list[tuple[int, SendRecv]]:
    """The rank's receiving steps, each with the turn in which its message is sent, in that order."""
    receives = {
        (number, step.direction == "backward"): step
        for number, stage in enumerate(program.stages)
        if number % program.pipeline_ranks == pipeline_rank
        for step in (*stage.forward, *stage.backward)
        if isinstance(step, SendRecv) and step.role == "recv"
    }
    found = []
    for sender, turn in turns.items():
        if step := receives.get((sender.stage + (-1 if sender.backward else 1), sender.backward)):
            found.append((turn, step))
    return sorted(found, key=lambda message: message[0])


class Inbox:
    def __init__(self, resolver: Resolver, pipeline_rank: int) -> None:
        program, self._resolver = resolver.program, resolver
        self._turns = Schedule.of(program).turns()
        self._incoming = _incoming(program, pipeline_rank, self._turns)
        self._unposted: deque[tuple[int, SendRecv]] = deque()
        self._turn = 0
        resolver.after_send = lambda: self._post_through(self._turn)

    def begin(self) -> None:
        self._unposted = deque(self._incoming)

    def before(self, action: Action) -> None:
        self._turn = self._turns[action]
        self._post_through(self._turn - 1)

    def _post_through(self, turn: int) -> None:
        while self._unposted and self._unposted[0][0] <= turn:
            self._resolver.expect(self._unposted.popleft()[1])
