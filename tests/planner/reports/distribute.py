"""Applies exported placements with DTensor on four gloo ranks. Each rank prints how many gave the expected slice."""

import json
import math
import os
import sys
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

RANKS = 4


@cache
def mesh_of(shape, process_ids):
    return DeviceMesh("cpu", torch.tensor(process_ids).reshape(shape))


def check(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    right = 0
    for case in json.loads((folder / "cases.json").read_text()):
        mesh = mesh_of(tuple(case["mesh"]), tuple(case.get("process_ids", range(RANKS))))
        placements = [Replicate() if text == "Replicate()" else Shard(int(text[6:-1])) for text in case["placements"]]
        whole = torch.arange(math.prod(case["shape"]), dtype=torch.int32).reshape(case["shape"])
        expected = whole[tuple(slice(*span) for span in case["boxes"][rank])]
        right += torch.equal(distribute_tensor(whole, mesh, placements).to_local(), expected)
    dist.barrier()
    dist.destroy_process_group()
    os.write(1, f"{right}\n".encode())


if __name__ == "__main__":
    torch.multiprocessing.start_processes(check, (Path(sys.argv[1]),), RANKS, start_method="fork")
