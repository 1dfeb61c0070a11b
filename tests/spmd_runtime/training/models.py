"""Small models, and plain PyTorch training to compare with."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright
from spmd_runtime.training.group import from_first

VOCABULARY, BATCH, SEQUENCE = 23, 4, 8
MAX_NORM = 0.5
ADAMW = {"lr": 1e-2, "eps": 1e-4}
"""A large eps keeps rounding from deciding the sign of an update where the true gradient is zero."""


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(dropout), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        query, key, value = (
            part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1)
        )
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    """It has a fused projection, a tied head, an odd vocabulary, an unused parameter and a buffer that is not saved."""

    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        self.embedding, self.unused = nn.Embedding(VOCABULARY, width), nn.Linear(2, 2)
        self.blocks = nn.Sequential(Block(width, dropout), Block(width, dropout))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("scale", torch.empty(width), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.scale.copy_(torch.linspace(0.2, 0.4, len(self.scale)))

    def forward(self, tokens, labels):
        logits = self.head(self.blocks(self.embedding(tokens) * self.scale))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def decoder(seed=0, **options):
    torch.manual_seed(seed)
    return Decoder(**options)


def batches(count, batch=BATCH, sequence=SEQUENCE):
    tokens = torch.randint(VOCABULARY, (count, batch, sequence), generator=torch.Generator().manual_seed(1))
    return [(each, each.masked_fill(each == 0, -100)) for each in tokens]


def plan_for(model, batch=None, ranks=None, **request):
    """Inside a group it is for all its ranks, and rank 0 makes it."""
    plan = None
    if ranks or dist.get_rank() == 0:
        cluster = {"device": "cpu", "nodes": 1, "devices_per_node": ranks or dist.get_world_size()}
        plan = shardwright.plan(graph=shardwright.capture(model, batch or batches(1)[0]), cluster=cluster, **request)
    return plan if ranks else from_first(plan)


def train(trainer, optimizer, data, scheduler=None):
    """Gives each step's loss and gradient norm."""
    curve = []
    for batch in data:
        curve.append((trainer.step(*batch).item(), trainer.clip_grad_norm_(MAX_NORM).item()))
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return curve


class OneDevice:
    """A copy of a model behind a trainer's calls."""

    def __init__(self, model, call=lambda model, *batch: model(*batch)):
        self.model, self.call = copy.deepcopy(model), call
        self.state_dict = self.model.state_dict

    def optimizer(self, factory, **options):
        return factory(self.model.parameters(), **options)

    def step(self, *batch):
        (loss := self.call(self.model, *batch)).backward()
        return loss

    def clip_grad_norm_(self, *args):
        return nn.utils.clip_grad_norm_(self.model.parameters(), *args)


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_copies_agree(trainer):
    for name, placement in trainer.placed.items():
        whole = trainer.whole(name).view(placement.view_shape)
        if name in trainer.tiles:
            box = tuple(slice(*span) for span in placement.box(trainer.rank))
            assert torch.equal(trainer.tiles[name].cpu(), whole[box]), name
