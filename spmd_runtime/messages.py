"""The collectives that kernels and moves ask for. They yield one, and are resumed with its result.

A group's members are always in the order of their ranks.
"""

from collections.abc import Generator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor


class AllReduce(NamedTuple):
    """The tensor may be overwritten."""

    tensor: Tensor
    op: Literal["sum", "max", "min"] = "sum"


class AllGather(NamedTuple):
    """Joins flat tensors of one length."""

    tensor: Tensor


class ReduceScatter(NamedTuple):
    """Sums flat tensors, and gives each member an equal part."""

    tensor: Tensor


class AllToAll(NamedTuple):
    """Cuts dim 0 into a part for each member, and joins the parts that arrive."""

    tensor: Tensor
    sent: Sequence[int]
    received: Sequence[int]


Message = AllReduce | AllGather | ReduceScatter | AllToAll
Result = TypeVar("Result")
Talk = Generator[Message, Tensor, Result]


def alone(talk: Talk[Any]) -> Any:
    """Runs in a group of one, where every collective returns what it was given."""
    try:
        message = next(talk)
        while True:
            message = talk.send(message.tensor)
    except StopIteration as finished:
        return finished.value
