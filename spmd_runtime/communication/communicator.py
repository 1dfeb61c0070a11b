"""What the executor needs of a transport. A process holds one rank of a real run, or all ranks of a simulation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spmd_runtime.messages import Message, Result, Talk

Group = tuple[int, ...]
"""Ranks in rising order."""
Wait = Callable[[], list[Tensor]]
Collective = Callable[[Sequence[Message], bool], Wait]
"""Starts one message for each of some local ranks. If the flag is set, computation goes on beside it."""


class Channel(NamedTuple):
    """Carries tensors one way, in order."""

    sender: int
    receiver: int
    backward: bool


class Communicator(ABC):
    world_size: int
    ranks: Sequence[int]
    """Those in this process."""
    receives_early = False
    """Whether a send occupies the device until it is received, so that a pipeline must `expect` its messages."""

    @abstractmethod
    def connect(self, groups: Iterable[Group], channels: Iterable[Channel], device: torch.device) -> None:
        """Announces what any rank will use. Every process gives the same, in the same order."""

    @abstractmethod
    def collective(self, ranks: Sequence[int], groups: Sequence[Group]) -> Collective:
        """For local ranks, each in its group. No result shares memory with another."""

    @abstractmethod
    def send(self, channel: Channel, tensor: Tensor) -> None:
        """Does not wait for the receiver."""

    @abstractmethod
    def expect(self, channel: Channel, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        """Starts to receive the channel's next message, which a later `receive` gives."""

    @abstractmethod
    def receive(self, channel: Channel, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor: ...

    @abstractmethod
    def finish(self) -> None:
        """Waits for this process's sends."""


def converse(collective: Collective, talks: Sequence[Talk[Result]], wait: Wait | None = None) -> list[Result]:
    """Runs the local ranks' generators in lock-step, from their start or from a collective that is under way."""
    while True:
        messages, results = [], []
        for talk, reply in zip(talks, wait() if wait else [None] * len(talks), strict=True):
            try:
                messages.append(next(talk) if reply is None else talk.send(reply))
            except StopIteration as finished:
                results.append(finished.value)
        if results:
            return results
        wait = collective(messages, False)
