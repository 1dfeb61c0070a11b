"""The runtime makes every tensor on the device that it was given, which a run on the CPU alone cannot show."""

import pytest
import torch

from spmd_runtime.communication.in_process import InProcess
from tests.spmd_runtime.checks import check_moves, check_plan
from tests.spmd_runtime.models import plans_on_four_ranks
from tests.spmd_runtime.op_cases import CASES
from tests.spmd_runtime.other_device import other_device
from tests.spmd_runtime.strategies import check_every_strategy


@pytest.fixture
def device():
    with other_device() as found:
        yield found


def test_the_other_device_refuses_host_tensors(device):
    with pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device=device) + torch.ones(2)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_kernels(case, device):
    check_every_strategy(case, (3,), "float32", device, 1e-4)


def test_moves(device):
    assert len(check_moves(InProcess(4), device, 60)) > 4


def test_plans(device):
    for plan in plans_on_four_ranks([0]):
        check_plan(InProcess(4), device, plan)
