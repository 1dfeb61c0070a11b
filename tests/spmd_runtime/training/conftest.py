import pytest
import torch

from spmd_runtime.training.group import joined
from tests.spmd_runtime.training.pool import close_pools


@pytest.fixture(scope="session", autouse=True)
def pools():
    yield
    close_pools()


@pytest.fixture(autouse=True)
def without_gpus(monkeypatch):
    """tests/gpu has the tests for them."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def one_rank():
    """A group that ends with the test. One that `parallelize` makes lasts for the process."""
    with joined():
        yield
