"""Ranks that stay up between tests, since each takes seconds to start."""

import functools
import importlib
import itertools
import os
import pickle
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist

from spmd_runtime.training.local_ranks import run_on_local_ranks

TIMEOUT_S = 240
pools = {}


def on_ranks(count):
    """Calling the function runs it on that many ranks, and gives rank 0's result."""

    def decorate(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            if count not in pools or pools[count].running.done():
                pools[count] = Pool(count)
            return pools[count].call((function.__module__, function.__name__, args, kwargs))

        return call

    return decorate


def close_pools():
    while pools:
        pools.popitem()[1].close()


class Pool:
    def __init__(self, count):
        self.folder, self.jobs, self.closed = tempfile.TemporaryDirectory(), itertools.count(), False
        work = functools.partial(serve, Path(self.folder.name))
        self.running = ThreadPoolExecutor(1).submit(run_on_local_ranks, count, work, should_stop=lambda: self.closed)

    def call(self, job):
        path, deadline = Path(self.folder.name, str(next(self.jobs))), time.monotonic() + TIMEOUT_S
        publish(path, job)
        while not path.with_suffix(".result").exists():
            self.closed |= time.monotonic() > deadline
            if self.running.done():
                self.running.result()
            time.sleep(0.01)
        return pickle.loads(path.with_suffix(".result").read_bytes())

    def close(self):
        self.closed = True
        self.running.exception()
        self.folder.cleanup()


def publish(path, value):
    path.with_suffix(".partial").write_bytes(pickle.dumps(value))
    os.replace(path.with_suffix(".partial"), path)


def serve(folder, progress):
    for number in itertools.count():
        while not (path := folder / str(number)).exists():
            time.sleep(0.03)
        module, name, args, kwargs = pickle.loads(path.read_bytes())
        result = getattr(importlib.import_module(module), name).__wrapped__(*args, **kwargs)
        dist.barrier()
        if dist.get_rank() == 0:
            publish(path.with_suffix(".result"), result)
