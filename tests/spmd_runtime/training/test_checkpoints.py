import os
import pickle
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import MultiStepLR

import shardwright
from planner.errors import InvalidInputError, RunError
from spmd_runtime.training.local_ranks import run_on_local_ranks
from tests.spmd_runtime.training.models import ADAMW, OneDevice, assert_close, batches, decoder, plan_for, train
from tests.spmd_runtime.training.pool import on_ranks
from tests.support import random_plan

DATA = batches(8)
SAVED = Path(__file__).with_name("saved")


def set_up(trainer):
    optimizer = trainer.optimizer(AdamW, **ADAMW)
    return trainer, optimizer, MultiStepLR(optimizer, [2, 5], 0.5)


def start(seed=0, plan=None, **request):
    model = decoder(seed)
    return set_up(shardwright.parallelize(model, plan or plan_for(model, **request)))


def reference_curve():
    reference, optimizer, scheduler = set_up(OneDevice(decoder()))
    return train(reference, optimizer, DATA, scheduler)


def resume(folder, **request):
    trainer, optimizer, scheduler = start(seed=5, **request)
    assert trainer.load(folder, optimizer, scheduler) == {"epoch": 1}
    return train(trainer, optimizer, DATA[trainer.steps :], scheduler)


def die_in_the_second_save(folder, plan, progress):
    trainer, optimizer, scheduler = start(plan=plan)
    train(trainer, optimizer, DATA[:3], scheduler)
    trainer.save(folder, optimizer, scheduler, extra={"epoch": 1})
    train(trainer, optimizer, DATA[3:5], scheduler)
    if dist.get_rank() == 1:
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    trainer.save(folder, optimizer, scheduler, extra={"epoch": 2})


@on_ranks(2)
def resume_on_two(folder, recipe):
    return resume(folder, recipe=recipe)


def test_a_run_killed_while_saving_resumes_on_other_device_counts(tmp_path, one_rank):
    plan = plan_for(decoder(), ranks=3, recipe={"fsdp": 3})
    with pytest.raises(RunError, match="Rank 1 was ended by SIGKILL"):
        run_on_local_ranks(3, partial(die_in_the_second_save, tmp_path, plan))
    assert list(tmp_path.glob(".unfinished*/*.distcp"))
    assert_close(resume(tmp_path), reference_curve()[3:])
    for recipe in ({"tp": 2}, {"pp": 2, "micro_batch": 1}):
        assert_close(resume_on_two(tmp_path, recipe), reference_curve()[3:])
    assert start()[0].save(tmp_path).name == "checkpoint-000002"
    assert not list(tmp_path.glob(".*"))


@on_ranks(2)
def save_on_two(folder, recipe):
    trainer, optimizer, scheduler = start(recipe=recipe)
    train(trainer, optimizer, DATA[:3], scheduler)
    trainer.save(folder, optimizer, scheduler, extra={"epoch": 1})
    return trainer.state_dict()


@pytest.mark.parametrize("recipe", [{"tp": 2}, {"pp": 2, "micro_batch": 1}], ids=str)
def test_a_checkpoint_resumes_under_another_plan_and_exports(tmp_path, recipe):
    weights = save_on_two(tmp_path, recipe)
    assert_close(resume_on_two(tmp_path, {"fsdp": 2}), reference_curve()[3:])
    shardwright.export_weights(tmp_path, tmp_path / "whole.safetensors")
    (model := decoder(seed=9)).load_state_dict(load_file(tmp_path / "whole.safetensors"))
    assert_close(model.state_dict(), weights, 0)


def test_a_checkpoint_of_format_1_resumes(one_rank):
    """`save_on_two(SAVED, {"tp": 2})` wrote it. It must not be written again: users have such files."""
    assert_close(resume(SAVED), reference_curve()[3:])


def test_dropout_and_the_random_generator_go_on_as_they_would_have(one_rank, tmp_path):
    model = decoder(dropout=0.5)
    first, second = (shardwright.parallelize(model, plan_for(model), seed=seed) for seed in (1, 2))
    first.step(*DATA[0])
    first.save(tmp_path)
    expected = first.step(*DATA[0]), torch.rand(3)
    second.load(tmp_path)
    assert_close((second.step(*DATA[0]), torch.rand(3)), expected, 0)


def test_old_checkpoints_go_only_when_asked(one_rank, tmp_path):
    trainer = start()[0]
    assert trainer.load(tmp_path, missing_ok=True) is None
    with pytest.raises(InvalidInputError, match="holds no checkpoint"):
        trainer.load(tmp_path)
    paths = [trainer.save(tmp_path, extra=number) for number in np.arange(3)]
    assert (trainer.load(tmp_path), trainer.load(paths[0])) == (2, 0)
    with pytest.raises(InvalidInputError, match=r"holds only tensors.*Path"):
        trainer.save(tmp_path, extra=tmp_path, keep=1)
    assert sorted(tmp_path.iterdir()) == paths
    newest = trainer.save(tmp_path, keep=2)
    assert sorted(tmp_path.iterdir()) == [paths[-1], newest]
    with pytest.raises(RunError, match="Cannot write a checkpoint"):
        trainer.save(newest / "manifest.pt")


class Gains(nn.Module):
    def __init__(self):
        super().__init__()
        self.single, self.scalar = nn.Parameter(torch.ones(1)), nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return (x * self.single * self.scalar).square().mean()


@on_ranks(2)
def test_empty_tiles_and_scalars_are_trained_saved_and_resumed(tmp_path):
    data, pins = [(torch.arange(4.0),)] * 2, {"single": {"mesh": [2], "placements": ["Shard(0)"]}}
    plans = [plan_for(Gains(), data[0], strategies=strategies) for strategies in (pins, {}, pins)]
    reference, optimizer, _ = set_up(OneDevice(Gains()))
    expected, found = train(reference, optimizer, data * 3), []
    for plan in plans:
        trainer, optimizer, _ = set_up(shardwright.parallelize(Gains(), plan))
        trainer.load(tmp_path, optimizer, missing_ok=True)
        found += train(trainer, optimizer, data)
        trainer.save(tmp_path, optimizer)
    assert_close(found, expected)
    assert trainer.tiles["single"].numel() == 1 - trainer.rank


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", [".metadata", "manifest.pt", "__1_0.distcp"])
def test_a_damaged_checkpoint_runs_no_code_and_changes_nothing(one_rank, tmp_path, name):
    copy = shutil.copytree(SAVED / "checkpoint-000001", tmp_path / "copy")
    (copy / name).write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran"), protocol=2))
    trainer = start(seed=5)[0]
    with pytest.raises(InvalidInputError, match=r"damaged|more than plain data"):
        trainer.load(copy)
    assert not (tmp_path / "ran").exists()
    assert_close(trainer.state_dict(), decoder(5).state_dict(), 0)


def test_a_checkpoint_of_something_else_is_refused(one_rank):
    wide = decoder(width=16)
    with pytest.raises(InvalidInputError, match=r"embedding.weight is \[23, 8\] there and \[23, 16\] here"):
        shardwright.parallelize(wide, plan_for(wide)).load(SAVED)
    trainer = start()[0]
    with pytest.raises(InvalidInputError, match=r"saved with \['AdamW', 'MultiStepLR'\]"):
        trainer.load(SAVED, trainer.optimizer(SGD))


@on_ranks(2)
def train_under_each(folder, plans):
    curve = []
    for plan, batch in zip(plans, DATA, strict=False):
        trainer, optimizer, scheduler = start(plan=plan)
        trainer.load(folder, optimizer, scheduler, missing_ok=True)
        curve += train(trainer, optimizer, [batch], scheduler)
        trainer.save(folder, optimizer, scheduler, keep=1)
    return curve


def test_every_step_under_another_random_plan_continues_the_curve(tmp_path):
    graph = shardwright.capture(decoder(), DATA[0])
    plans = [random_plan(graph, (2,), seed, micro_batches=1 + seed % 2) for seed in range(5)]
    assert_close(train_under_each(tmp_path, plans), reference_curve()[:5])
