import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import shardwright
from spmd_runtime.training import watch
from spmd_runtime.training.watch import Departure, LostRankError, Watch
from tests.spmd_runtime.training.models import ADAMW, OneDevice, assert_close, batches, decoder, plan_for, train
from tests.spmd_runtime.training.pool import on_ranks

IN_NEW_NAMESPACE = ["unshare", "--map-root-user", "--net"]


def can_make_nodes():
    cable = ["ip", "link", "add", "type", "veth"]
    tools = shutil.which("unshare") and shutil.which("ip")
    return tools and subprocess.run([*IN_NEW_NAMESPACE, *cable], capture_output=True).returncode == 0


def test_two_nodes_train_one_plan_and_a_killed_rank_is_named_on_the_other(tmp_path):
    if not can_make_nodes():
        pytest.skip("This machine does not allow network namespaces.")
    graph = plan_for(decoder(), ranks=1).graph
    shardwright.plan(graph=graph, cluster="cpu:2x2", recipe={"fsdp": 2, "tp": 2}).save(tmp_path / "plan.json")
    script = ["--nproc-per-node", "2", "-m", "tests.spmd_runtime.training.train_until_killed", tmp_path]
    command = ["sh", Path(__file__).with_name("two_nodes.sh"), tmp_path, sys.executable, *script]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(["timeout", "240", *IN_NEW_NAMESPACE, *command], env=environment, capture_output=True)
    first_node = (tmp_path / "node-0.log").read_text()
    assert ended.stdout.split() == [b"1", b"1"], first_node
    reference = OneDevice(decoder())
    expected = train(reference, reference.optimizer(torch.optim.AdamW, **ADAMW), batches(3))
    assert_close(json.loads((tmp_path / "curve.json").read_text()), expected)
    for rank in (0, 1):
        assert re.search(f"Rank 3 on .* was killed, crashed or became unreachable, so rank {rank} stops", first_node)


@on_ranks(2)
def test_a_rank_that_has_left_matters_only_when_it_is_needed_again():
    own = Watch(torch.device("cpu"))
    if dist.get_rank() == 0:
        with own.guard():
            own._tell(Departure(0, calls=1))
        return
    with own.guard():
        assert own._noticed.wait(60)
    with pytest.raises(LostRankError, match=r"Rank 0 on .* exited while the others went on"), own.guard():
        pass


@on_ranks(2)
def test_a_rank_that_is_stuck_waiting_for_a_dead_one_is_ended():
    """As under NCCL, where a collective does not notice."""
    ended = threading.Event()

    def instead_of_exit(status):
        ended.set()
        threading.Event().wait()

    with patch.object(watch, "_STUCK_S", 0.01), patch.object(os, "_exit", instead_of_exit):
        own = Watch(torch.device("cpu"))
        if dist.get_rank() == 0:
            dist.barrier()
            next(iter(own._peers)).shutdown(socket.SHUT_WR)
            return
        with own.guard():
            dist.barrier()
            assert ended.wait(60)
