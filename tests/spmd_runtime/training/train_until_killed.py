"""A training script for torchrun, whose last rank is killed after three steps."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import shardwright
from tests.spmd_runtime.training.models import ADAMW, batches, decoder, train

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    trainer = shardwright.parallelize(decoder(), folder / "plan.json")
    optimizer = trainer.optimizer(torch.optim.AdamW, **ADAMW)
    curve = train(trainer, optimizer, batches(3))
    if trainer.rank == trainer.world_size - 1:
        (folder / "curve.json").write_text(json.dumps(curve))
        os.kill(os.getpid(), signal.SIGKILL)
    train(trainer, optimizer, batches(3))
