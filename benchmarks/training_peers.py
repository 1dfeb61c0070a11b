"""A plain Llama, and the ways of training it on several ranks that we compare with."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

Step = Callable[[Tensor, Tensor], Tensor]
"""One optimizer step on the global batch. It gives this rank's loss, whose mean over ranks is the global one."""
LEARNING_RATE = 1e-4
_HEAD_SIZE = 64
_COLUMNS, _ROWS = ("query", "key", "value", "gate", "up"), ("out", "down")


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    feed_forward: int
    vocabulary: int
    sequence: int


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        hidden, wide = shape.hidden, shape.feed_forward
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5)
        self.query, self.key, self.value, self.out = (nn.Linear(hidden, hidden, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(hidden, wide, bias=False) for _ in range(2))
        self.down = nn.Linear(wide, hidden, bias=False)
        self.enter: Callable[[Tensor], Tensor] = _unchanged
        self.leave: Callable[[Tensor], Tensor] = _unchanged

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.enter(self.attention_norm(x))
        query, key, value = (
            project(normed).unflatten(-1, (-1, _HEAD_SIZE)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(
            _rotated(query, cos, sin), _rotated(key, cos, sin), value, is_causal=True
        )
        x = x + self.leave(self.out(mixed.transpose(1, 2).flatten(2)))
        normed = self.enter(self.mlp_norm(x))
        return x + self.leave(self.down(F.silu(self.gate(normed)) * self.up(normed)))


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.hidden)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, 1e-5)
        self.head = nn.Linear(shape.hidden, shape.vocabulary, bias=False)
        frequencies = 10_000 ** -(torch.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE)
        angles = torch.outer(torch.arange(shape.sequence), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def _unchanged(x: Tensor) -> Tensor:
    return x


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = _HEAD_SIZE // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def _stepper(model: nn.Module, splits_batch: bool) -> Step:
    """Every method gets the fused optimizer, as ours does. DTensors and plain tensors cannot share its groups."""
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [each for each in model.parameters() if type(each) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE, fused=True)

    def step(*batch: Tensor) -> Tensor:
        if splits_batch:
            batch = tuple(tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in batch)
        loss: Tensor = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def ddp(model: Llama) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(
        copy.deepcopy(model), gradient_as_bucket_view=True, broadcast_buffers=False
    )
    return _stepper(wrapped, splits_batch=True)


def fsdp2(model: Llama) -> Step:
    model, mesh = copy.deepcopy(model), init_device_mesh(model.cos.device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return _stepper(model, splits_batch=True)


def dtensor_tp(model: Llama) -> Step:
    model, mesh = copy.deepcopy(model), init_device_mesh(model.cos.device.type, (dist.get_world_size(),))
    styles = {name: ColwiseParallel() for name in _COLUMNS} | {name: RowwiseParallel() for name in _ROWS}
    for block in model.blocks:
        parallelize_module(block, mesh, styles)
    ends = {
        "embedding": ColwiseParallel(output_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    return _stepper(parallelize_module(model, mesh, ends), splits_batch=False)


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: object, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        dist.all_reduce(gradient := gradient.contiguous())
        return gradient


class _SumValues(torch.autograd.Function):
    @staticmethod
    def forward(context: object, x: Tensor) -> Tensor:
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return gradient


def plain_tp(model: Llama) -> Step:
    """Megatron's blocks on plain tensors: two all-reduces forward and two backward in each."""
    model = copy.deepcopy(model)
    for block in model.blocks:
        for dim, names in enumerate((_COLUMNS, _ROWS)):
            for layer in map(block.get_submodule, names):
                part = layer.weight.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()]
                layer.weight = nn.Parameter(part.clone(memory_format=torch.contiguous_format))
        block.enter, block.leave = _SumGradients.apply, _SumValues.apply
    return _stepper(model, splits_batch=False)


PEERS: dict[str, Callable[[Llama], Step]] = {"DDP": ddp, "FSDP2": fsdp2, "DTensor TP": dtensor_tp, "Plain TP": plain_tp}
