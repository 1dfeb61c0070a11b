"""All ranks in one process."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from spmd_runtime.communication.communicator import Channel, Collective, Communicator, Group, Wait
from spmd_runtime.messages import AllGather, AllReduce, AllToAll, Message

_COMBINE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class InProcess(Communicator):
    def __init__(self, world_size: int) -> None:
        self.world_size, self.ranks = world_size, range(world_size)
        self._queues: defaultdict[Channel, deque[Tensor]] = defaultdict(deque)

    def connect(self, groups: Iterable[Group], channels: Iterable[Channel], device: torch.device) -> None:
        pass

    def collective(self, ranks: Sequence[int], groups: Sequence[Group]) -> Collective:
        place = {rank: number for number, rank in enumerate(ranks)}
        members = [[place[rank] for rank in group] for group in dict.fromkeys(groups)]

        def start(messages: Sequence[Message], overlap: bool) -> Wait:
            replies: dict[int, Tensor] = {}
            for group in members:
                replies.update(zip(group, _replies([messages[member] for member in group]), strict=True))
            return lambda: [replies[member] for member in range(len(ranks))]

        return start

    def send(self, channel: Channel, tensor: Tensor) -> None:
        self._queues[channel].append(tensor)

    def expect(self, channel: Channel, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        """A message is here as soon as it is sent."""

    def receive(self, channel: Channel, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._queues[channel].popleft()

    def finish(self) -> None:
        self._queues.clear()


def _replies(messages: Sequence[Message]) -> list[Tensor]:
    first, tensors = messages[0], [message.tensor for message in messages]
    if isinstance(first, AllToAll):
        parts = [message.tensor.split_with_sizes(message.sent) for message in messages if isinstance(message, AllToAll)]
        return [torch.cat(arriving) for arriving in zip(*parts, strict=True)]
    if isinstance(first, AllGather):
        joined = torch.cat(tensors)
        return [joined, *(joined.clone() for _ in tensors[1:])]
    dtype = first.tensor.dtype
    total = first.tensor.to(torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype, copy=True)
    for tensor in tensors[1:]:
        _COMBINE[first.op if isinstance(first, AllReduce) else "sum"](total, tensor, out=total)
    shares = [total] * len(tensors) if isinstance(first, AllReduce) else total.tensor_split(len(tensors))
    return [share.to(dtype, copy=True) for share in shares]
