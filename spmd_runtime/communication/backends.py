"""Starts one collective on a process group. Every tensor here is contiguous, and where the backend can read it."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spmd_runtime.messages import AllGather, AllReduce, AllToAll, Message, ReduceScatter

Started = tuple[list[Any], Callable[[], Tensor]]
"""The backend's works to wait for, and what gives the result after them."""

MAX_SWAPPED_BYTES = 1 << 20
"""Up to this size, two ranks all-reduce faster by swapping whole tensors than in the several rounds of gloo's ring."""
_TAG = 0x5357
"""Keeps our messages apart from any that the user's script sends in the same group."""
_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


def as_bytes(tensor: Tensor) -> Tensor:
    """Not every backend knows every dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def start_on_nccl(group: Any, message: Message, overlap: bool) -> Started:
    # The public functions for flat gathers and scatters have other names in each supported version of PyTorch.
    tensor, dtype = message.tensor, message.tensor.dtype
    match message:
        case AllReduce():
            return _all_reduce(group, message, overlap)
        case AllGather():
            joined = tensor.new_empty(group.size() * len(tensor))
            return [group._allgather_base(as_bytes(joined), as_bytes(tensor))] if len(tensor) else [], lambda: joined
        case ReduceScatter():
            tensor = _summable(tensor)
            share = tensor.new_empty(len(tensor) // group.size())
            return [group._reduce_scatter_base(share, tensor)] if len(tensor) else [], lambda: share.to(dtype)
        case AllToAll():
            arrived = tensor.new_empty((sum(message.received), *tensor.shape[1:]))
            row_bytes = tensor.shape[1:].numel() * dtype.itemsize
            received, sent = ([count * row_bytes for count in rows] for rows in (message.received, message.sent))
            work = dist.all_to_all_single(as_bytes(arrived), as_bytes(tensor), received, sent, group, overlap)
            return [work] if work else [], lambda: arrived


def start_on_gloo(group: Any, message: Message, overlap: bool) -> Started:
    """Sends each part straight to its place. Gloo's own gather copies twice, and its reduce-scatter all-reduces."""
    tensor, size, me = message.tensor, group.size(), group.rank()
    match message:
        case AllReduce() if size == 2 and message.op == "sum" and tensor.nbytes <= MAX_SWAPPED_BYTES:
            other = torch.empty_like(tensor)
            return _swap(group, [tensor] * 2, [other] * 2), lambda: tensor.add_(other)
        case AllReduce():
            return _all_reduce(group, message, overlap)
        case ReduceScatter():
            leaving = tensor.tensor_split(size)
            terms = [part if peer == me else torch.empty_like(part) for peer, part in enumerate(leaving)]
            return _swap(group, leaving, terms), lambda: _sum(terms if me else [terms[1], terms[0], *terms[2:]])
        case AllGather():
            arrived = tensor.new_empty(size * len(tensor))
            leaving, arriving = (tensor,) * size, arrived.tensor_split(size)
        case AllToAll():
            arrived = tensor.new_empty((sum(message.received), *tensor.shape[1:]))
            leaving, arriving = tensor.split_with_sizes(message.sent), arrived.split_with_sizes(message.received)
    works = _swap(group, leaving, arriving)
    arriving[me].copy_(leaving[me])
    return works, lambda: arrived


def _swap(group: Any, leaving: Sequence[Tensor], arriving: Sequence[Tensor]) -> list[Any]:
    """With every other member. Each starts at its next neighbour, so that they do not all send to one at once."""
    peers = [(group.rank() + step) % group.size() for step in range(1, group.size())]
    works = [group.recv([as_bytes(arriving[peer])], peer, _TAG) for peer in peers if arriving[peer].numel()]
    return works + [group.send([as_bytes(leaving[peer])], peer, _TAG) for peer in peers if leaving[peer].numel()]


def _sum(terms: Sequence[Tensor]) -> Tensor:
    """In order, so that copies round alike. It may overwrite the first. Many 16-bit terms add up in float32."""
    dtype = terms[0].dtype
    widens = len(terms) > 2 and dtype.is_floating_point and dtype.itemsize == 2
    return reduce(Tensor.add_, terms[1:], terms[0].float() if widens else terms[0]).to(dtype)


def _all_reduce(group: Any, message: AllReduce, overlap: bool) -> Started:
    tensor = _summable(message.tensor)
    work = dist.all_reduce(tensor, _OPS[message.op], group, overlap) if tensor.numel() else None
    return [work] if work else [], lambda: tensor.to(message.tensor.dtype)


def _summable(tensor: Tensor) -> Tensor:
    return tensor.int() if tensor.dtype in (torch.bool, torch.int16) else tensor
