from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from planner.errors import InvalidInputError
from spmd_runtime.communication.distributed import Distributed
from spmd_runtime.training.group import joined, local_device

CPU = torch.device("cpu")


@pytest.fixture
def patient_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(hours=3))
    yield
    dist.destroy_process_group()


def test_new_groups_wait_as_long_as_the_default_one(patient_group):
    communicator = Distributed()
    communicator.world_size = 4
    with patch.object(dist, "new_group") as new_group:
        communicator.connect([(0, 1)], [], CPU)
    new_group.assert_called_once_with([0, 1], timedelta(hours=3))


def test_a_group_without_gloo_is_refused_for_the_cpu(patient_group):
    only_nccl = patch.object(dist, "get_backend_config", return_value="cuda:nccl")
    with only_nccl, pytest.raises(InvalidInputError, match="cpu:gloo,cuda:nccl"), joined(device=CPU):
        pass


@pytest.mark.parametrize(("current", "expected"), [(5, 5), (0, 1)])
def test_a_script_that_made_the_group_keeps_the_gpu_that_it_chose(patient_group, monkeypatch, current, expected):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 8, current_device=lambda: current):
        assert local_device() == torch.device("cuda", expected)
