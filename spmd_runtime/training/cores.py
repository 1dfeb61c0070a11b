"""Gives each CPU rank cores of its own, which makes gloo's collectives fast and their times repeatable."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def own_cores(local_rank: int, local_ranks: int) -> Iterator[None]:
    """Enter before creating the process group: threads keep the settings that they were started under.

    Gloo's socket thread spins on a lock that the calling thread holds. When all cores are busy, Linux wakes it in that
    thread's place, and the collective stalls for a time slice of about 3 ms, thirty times its usual length. Under the
    batch policy a waking thread does not preempt, and on separate cores no rank waits behind another's compute.
    """
    with ExitStack() as restore:
        if sys.platform == "linux":
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
            cores = sorted(os.sched_getaffinity(0))
            if 1 < local_ranks <= len(cores):
                count = len(cores) // local_ranks
                os.sched_setaffinity(0, cores[local_rank * count : (local_rank + 1) * count])
                restore.callback(os.sched_setaffinity, 0, cores)
        yield
