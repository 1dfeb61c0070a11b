"""One rank of a torch.distributed job: NCCL between GPUs, or gloo, through host memory, for anything else."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from spmd_runtime.communication.allocator import keep_freed_memory
from spmd_runtime.communication.backends import as_bytes, start_on_gloo, start_on_nccl
from spmd_runtime.communication.communicator import Channel, Collective, Communicator, Group, Wait
from spmd_runtime.messages import Message

_process_groups: "WeakKeyDictionary[Any, dict[tuple[Group, bool | None, int], Any]]" = WeakKeyDictionary()
"""By default group, so that a second executor makes none again."""


class Distributed(Communicator):
    """Uses the default process group, which must exist."""

    def __init__(self) -> None:
        self.world_size, self.ranks = dist.get_world_size(), (dist.get_rank(),)
        self._groups = _process_groups.setdefault(dist.group.WORLD, {})
        self._nccl = False
        self._to_self: defaultdict[Channel, deque[Tensor]] = defaultdict(deque)
        self._expected: defaultdict[Channel, deque[tuple[Any, Tensor]]] = defaultdict(deque)
        self._gpu_sends: list[tuple[Any, Tensor]] = []
        self._host_sends: list[threading.Thread] = []
        self._failures: list[Exception] = []

    def connect(self, groups: Iterable[Group], channels: Iterable[Channel], device: torch.device) -> None:
        self._nccl = backend_for(device) == "nccl"
        self.receives_early |= self._nccl
        timeout = _default_timeout(device if self._nccl else torch.device("cpu"))
        if device.type == "cpu":
            keep_freed_memory()
        for group in groups:
            if 1 < len(group) < self.world_size and (group, None, 0) not in self._groups:
                self._groups[group, None, 0] = dist.new_group(list(group), timeout)
        for channel in channels:
            if channel.sender == channel.receiver or (key := _key(channel)) in self._groups:
                continue
            # NCCL ignores tags and runs a communicator's sends and receives in order. With a group for each channel,
            # a send that waits for its receiver holds up nothing else.
            self._groups[key] = dist.new_group(list(key[0]), timeout)
            # NCCL connects on first use, and blocks until the peer does too. Here all ranks do that in one order.
            if self.ranks[0] == channel.sender:
                self.send(channel, torch.zeros(1, device=device))
                self.finish()
            elif self.ranks[0] == channel.receiver:
                self.receive(channel, (1,), torch.float32, device)

    def collective(self, ranks: Sequence[int], groups: Sequence[Group]) -> Collective:
        (members,) = groups
        if len(members) == 1:
            return lambda messages, overlap: lambda: [messages[0].tensor.clone()]
        group = dist.group.WORLD if len(members) == self.world_size else self._groups[members, None, 0]
        begin = start_on_nccl if self._nccl else start_on_gloo

        def start(messages: Sequence[Message], overlap: bool) -> Wait:
            (message,), device = messages, messages[0].tensor.device
            # The closure holds the buffers until the wait, after which the current stream is behind the collective.
            held = [self._on_wire(message.tensor)]
            works, result = begin(group, message._replace(tensor=held[0]), overlap)

            def wait() -> list[Tensor]:
                while works:
                    works.pop().wait()
                held.clear()
                return [result().to(device)]

            return wait

        return start

    def _on_wire(self, tensor: Tensor) -> Tensor:
        # A backend would silently read other elements of a tensor with gaps.
        return (tensor if self._nccl else tensor.cpu()).contiguous()

    def send(self, channel: Channel, tensor: Tensor) -> None:
        if channel.sender == channel.receiver:
            self._to_self[channel].append(tensor)
        elif tensor.numel():
            data = as_bytes(self._on_wire(tensor))
            work = dist.isend(data, channel.receiver, self._groups[_key(channel)])
            if self._nccl:
                self._gpu_sends = [*(send for send in self._gpu_sends if not send[0].is_completed()), (work, data)]
            else:
                # Gloo notices that a send is done only in `wait`. Left to the end of the step, every micro-batch's
                # message would stay in memory.
                self._host_sends.append(threading.Thread(target=self._await_send, args=(work,), daemon=True))
                self._host_sends[-1].start()

    def _await_send(self, work: Any) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            self._failures.append(error)

    def expect(self, channel: Channel, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        tensor = torch.empty(shape, dtype=dtype, device=device if self._nccl else "cpu")
        work = dist.irecv(as_bytes(tensor), channel.sender, self._groups[_key(channel)]) if tensor.numel() else None
        self._expected[channel].append((work, tensor))

    def receive(self, channel: Channel, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if channel.sender == channel.receiver:
            return self._to_self[channel].popleft()
        if not self._expected[channel]:
            self.expect(channel, shape, dtype, device)
        work, tensor = self._expected[channel].popleft()
        if work is not None:
            work.wait()
        return tensor.to(device)

    def finish(self) -> None:
        while self._gpu_sends:
            self._gpu_sends.pop()[0].wait()
        while self._host_sends:
            self._host_sends.pop().join()
        if self._failures:
            raise self._failures.pop()


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" and "nccl" in dist.get_backend_config() else "gloo"


def _default_timeout(wire_device: torch.device) -> timedelta:
    """A new group does not inherit it, and would give up after ten minutes on NCCL. PyTorch has no public getter."""
    world: Any = dist.group.WORLD
    backend = world._get_backend(wire_device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the backend.
    timeout: timedelta = getattr(backend, "wrapped_pg", backend).options._timeout
    return timeout


def _key(channel: Channel) -> tuple[Group, bool, int]:
    return tuple(sorted(channel[:2])), channel.backward, channel.sender
