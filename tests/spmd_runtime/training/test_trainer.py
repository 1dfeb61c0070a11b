from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, AdamW

import shardwright
from planner.errors import InvalidInputError
from spmd_runtime.training.group import from_first
from tests.spmd_runtime.training.models import (
    ADAMW,
    OneDevice,
    assert_close,
    assert_copies_agree,
    batches,
    decoder,
    plan_for,
    train,
)
from tests.spmd_runtime.training.pool import on_ranks

TP, FSDP, PIPELINE = {"tp": 2}, {"fsdp": 2}, {"pp": 2, "micro_batch": 1}


def both(model, **request):
    return shardwright.parallelize(model, plan_for(model, **request)), OneDevice(model)


def assert_same_gradients(trainer, reference, tolerance=1e-4):
    for name, parameter in reference.model.named_parameters():
        if parameter.grad is not None:
            assert_close(trainer.whole(name, gradient=True), parameter.grad, tolerance)


@pytest.mark.parametrize(
    ("recipe", "steps"),
    [(TP | {"sequence_parallel": True}, 50), (FSDP, 3), ({"dp": 2, "zero": 1}, 3), (PIPELINE, 3), ({"cp": 2}, 3)],
    ids=str,
)
@on_ranks(2)
def test_adamw_with_clipping_and_a_schedule_follows_one_device(recipe, steps):
    curves = []
    for each in (pair := both(decoder(), recipe=recipe)):
        optimizer = each.optimizer(AdamW, **ADAMW)
        curves.append(train(each, optimizer, batches(steps), torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)))
    assert_close(*curves)
    assert_close(pair[0].state_dict(), pair[1].state_dict())
    assert_copies_agree(pair[0])


class TwoScalars(nn.Module):
    def __init__(self):
        super().__init__()
        self.cut, self.copied = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (self.cut * x).sum() + (4 * self.copied).sum()


@on_ranks(2)
def test_the_norm_counts_a_replicated_gradient_once():
    x = torch.tensor([3.0, 0.0])
    pins = {"cut": {"mesh": [2], "placements": ["Shard(0)"]}, "copied": {"mesh": [2], "placements": ["Replicate()"]}}
    trainer, _ = both(TwoScalars(), batch=(x,), strategies=pins)
    trainer.step(x)
    assert [trainer.clip_grad_norm_(100, order).item() for order in (1, 2, "inf")] == [7, 5, 4]
    trainer.clip_grad_norm_(1)
    assert_close(trainer.whole("cut", gradient=True), torch.tensor([0.6, 0.0]))


@on_ranks(2)
def test_gradients_add_up_across_steps():
    trainer, reference = both(decoder(), recipe=FSDP)
    for batch in batches(2):
        trainer.step(*batch)
        (reference.model(*batch) / 2).backward()
    trainer.scale_gradients(1 / 2)
    assert_same_gradients(trainer, reference)


@on_ranks(2)
def test_parameter_groups_and_frozen_parameters():
    model = decoder()
    model.blocks[0].out.requires_grad_(False)
    plan = plan_for(model, recipe=PIPELINE)
    model.blocks[1].norm.requires_grad_(False)
    trainer, reference = shardwright.parallelize(model, plan), OneDevice(model)
    vectors = [each for each in model.parameters() if each.ndim == 1]
    ours = trainer.optimizer(SGD, [{"params": vectors, "lr": 0.5}, {"params": "*"}], lr=0.1, momentum=0.9)
    groups = [[each for each in reference.model.parameters() if each.ndim == ndim] for ndim in (1, 2)]
    theirs = SGD([{"params": groups[0], "lr": 0.5}, {"params": groups[1]}], lr=0.1, momentum=0.9)
    assert_close(train(trainer, ours, batches(3)), train(reference, theirs, batches(3)))
    assert_close(trainer.state_dict(), reference.state_dict())
    with pytest.raises(InvalidInputError, match="matches no parameter"):
        trainer.optimizer(SGD, ["decoder.*"])
    model.blocks[0].out.requires_grad_(True)
    with pytest.raises(InvalidInputError, match=r"blocks\.0\.out\.weight is frozen in the plan"):
        shardwright.parallelize(model, plan)


class Lars(SGD):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each -= group["lr"] * each.grad * each.norm() / each.grad.norm()


@on_ranks(2)
def test_optimizers_that_sharding_would_change_are_refused():
    trainer, reference = both(decoder(), recipe=TP)
    for factory in (torch.optim.Adafactor, torch.optim.Muon, torch.optim.LBFGS, Lars, partial(Lars, lr=0)):
        with pytest.raises(InvalidInputError, match="does not update each element on its own"):
            trainer.optimizer(factory)
    for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"):
        trainer.optimizer(getattr(torch.optim, name))
    curves = [train(each, each.optimizer(torch.optim.RMSprop, **ADAMW), batches(2)) for each in (trainer, reference)]
    assert_close(*curves)
    replicated = both(decoder(), recipe={"dp": 2, "zero": 0})
    matrices = [f"blocks.{block}.mlp.0.weight" for block in (0, 1)]
    ours = replicated[0].optimizer(torch.optim.Adafactor, matrices)
    theirs = torch.optim.Adafactor(map(replicated[1].model.get_parameter, matrices))
    for each, optimizer in zip(replicated, (ours, theirs), strict=True):
        each.step(*batches(1)[0])
        optimizer.step()
    assert_close(*(each.state_dict() for each in replicated))


@on_ranks(2)
def test_a_bfloat16_model_keeps_updates_that_it_could_not_hold():
    model = decoder().bfloat16()
    trainer, reference = shardwright.parallelize(model, plan_for(model, recipe=FSDP)), OneDevice(decoder())
    curves = [train(each, each.optimizer(SGD, lr=1e-4), batches(2)) for each in (trainer, reference)]
    assert_close(*curves, tolerance=3e-2)
    master, exported = trainer.whole("blocks.0.norm.weight"), trainer.state_dict()["blocks.0.norm.weight"]
    assert (master != 1).all() and (exported == 1).all() and exported.dtype == torch.bfloat16


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.layers, self.factor = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), factor

    def forward(self, x):
        return self.layers(x).sum() * self.factor


@pytest.mark.parametrize("factor", [1e-8, 100.0], ids=["would vanish", "overflows at first"])
@on_ranks(2)
def test_float16_gradients_are_scaled(factor):
    torch.manual_seed(0)
    x = torch.randn(4, 8)
    trainer, reference = both(Scaled(factor), batch=(x,), recipe=TP, training={"precision": "float16"})
    trainer.step(x), reference.step(x)
    found = trainer.whole("layers.0.weight", gradient=True)
    assert_close(found / factor, reference.model.layers[0].weight.grad / factor, 1e-2)


@on_ranks(2)
def test_evaluation_turns_dropout_off_and_training_draws_anew():
    trainer, reference = both(decoder(dropout=0.5), recipe=PIPELINE)
    (batch,) = batches(1)
    assert_close(trainer.evaluate(*batch), reference.model.eval()(*batch))
    assert all(each.grad is None for each in trainer.parameters())
    assert trainer.step(*batch) != trainer.step(*batch)


@on_ranks(2)
def test_batch_norm_trains_on_the_global_batch_and_is_evaluated_by_a_second_plan():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    x, y = torch.randn(6, 3), torch.randn(6, 2)
    graph = shardwright.capture(model, (x, y), loss=F.mse_loss)
    trainer = shardwright.parallelize(model, shardwright.plan(graph=graph, cluster="cpu:1x2", recipe={"dp": 2}))
    reference = OneDevice(model, lambda model, x, y: F.mse_loss(model(x), y))
    assert_close(*(train(each, each.optimizer(SGD, lr=0.1), [(x, y)] * 2) for each in (trainer, reference)))
    assert_close(trainer.state_dict(), reference.state_dict())
    with pytest.raises(InvalidInputError, match=r"Capture `model\.eval\(\)`"):
        trainer.evaluate(x, y)
    with pytest.raises(InvalidInputError, match="would mix the filler"):
        trainer.pad(x[:5], y[:5])
    frozen = shardwright.parallelize(model, plan_for(model.eval(), (x,), mode="infer"), weights=trainer)
    assert_close(frozen.infer(x), {"output": reference.model.eval()(x)})
    assert_close(frozen.infer(frozen.pad(x[:1]))["output"][:1], reference.model(x[:1]))
    with pytest.raises(InvalidInputError, match="needs a training plan"):
        frozen.step(x)


@pytest.mark.parametrize("shape", [(1, 8), (4, 5), (3, 2)], ids=str)
@on_ranks(2)
def test_a_short_batch_is_refused_or_padded_exactly(shape):
    trainer, reference = both(decoder(), recipe={"dp": 2, "micro_batch": 1})
    (short,) = batches(1, *shape)
    with pytest.raises(InvalidInputError, match=r"tokens has the shape .* plan is for \[4, 8\].*trainer\.pad"):
        trainer.step(*short)
    assert_close(trainer.step(trainer.pad(*short)), reference.step(*short))
    assert_same_gradients(trainer, reference)


@pytest.mark.parametrize(("recipe", "shares"), [({"dp": 2, "micro_batch": 1}, 2), (FSDP, 2), (TP, 1)], ids=str)
@on_ranks(2)
def test_each_rank_passes_only_its_share(recipe, shares):
    trainer, reference = both(decoder(), recipe=recipe)
    (batch,) = batches(1)
    assert (trainer.data_ranks, trainer.data_rank) == (shares, trainer.rank % shares)
    assert_close(trainer.step_share(*(each[trainer.samples] for each in batch)), reference.step(*batch))
    assert_same_gradients(trainer, reference)


@on_ranks(2)
def test_ranks_must_agree_on_the_plan_and_the_batch():
    model, rank = decoder(seed=dist.get_rank()), dist.get_rank()
    plans = [plan_for(model, recipe=recipe) for recipe in (TP, FSDP)]
    with pytest.raises(InvalidInputError, match=f"Rank 1 holds the plan {plans[1].id}"):
        shardwright.parallelize(model, plans[rank])
    trainer = shardwright.parallelize(model, plans[0])
    assert_close(trainer.state_dict(), from_first(model.state_dict()), 0)
    assert_copies_agree(trainer)
    with pytest.raises(InvalidInputError, match="Ranks 0 and 1 were given different values of tokens"):
        trainer.step(*batches(2)[rank])


def test_a_stale_plan_is_refused_naming_the_mismatch(one_rank):
    model, (tokens, labels) = decoder(), batches(1)[0]
    plan, untied, longer = plan_for(model), decoder(), decoder()
    untied.head.weight = nn.Parameter(untied.head.weight.clone())
    longer.extra = nn.Linear(1, 1)
    for other, message in (
        (decoder(width=16), r"embedding.weight is float32\[23, 16\] in the model, but float32\[23, 8\]"),
        (decoder().bfloat16(), "is bfloat16"),
        (untied, "tied in the plan, but not in the model"),
        (longer, "this one has extra.weight"),
        (nn.Linear(1, 1), "it has embedding.weight"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            shardwright.parallelize(other, plan)
    with pytest.raises(InvalidInputError, match="torchrun --nproc-per-node 2"):
        shardwright.parallelize(model, plan_for(model, ranks=2))
    trainer = shardwright.parallelize(model, plan)
    assert trainer.step(labels=labels, tokens=tokens) == trainer.step({"tokens": tokens, "labels": labels})
    assert trainer.step(tokens.numpy(), labels=labels.int()) == trainer.step((tokens, labels))
    for args, kwargs, message in (
        ((tokens,), {}, "labels is missing"),
        ((tokens, labels, labels), {}, "Too many"),
        ((tokens, labels), {"mask": tokens}, "no input 'mask'"),
        ((tokens, labels), {"use_cache": True}, "fixed at capture"),
        ((tokens.float(), labels), {}, "tokens is float32"),
        ((tokens + 100, labels), {}, "must be from 0 to 22"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            trainer.step(*args, **kwargs)
