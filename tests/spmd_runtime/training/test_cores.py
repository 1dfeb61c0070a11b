import os
import sys

import pytest

from spmd_runtime.training.cores import own_cores


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has these settings.")
def test_ranks_get_separate_cores_and_give_them_back():
    cores, policy = os.sched_getaffinity(0), os.sched_getscheduler(0)
    taken = []
    for rank in range(len(cores)):
        with own_cores(rank, len(cores)):
            taken += os.sched_getaffinity(0)
    assert taken == sorted(cores)
    assert (os.sched_getaffinity(0), os.sched_getscheduler(0)) == (cores, policy)
