"""Times work that every rank does at once, as in a training step."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

Work = Callable[[], object]

_MAX_REPEATS = 2000


@dataclass(frozen=True)
class Stopwatch:
    """Every rank gets the slowest rank's time, so all of them take the same decisions about what to time next."""

    device: torch.device
    batch_s: float
    batches: int

    def time_s(self, work: Work) -> float:
        """Seconds per call: the median of several batches, after a warm-up."""
        work()
        once_s = self.slowest(self.batch_time_s(work, 1))
        repeats = max(1, min(_MAX_REPEATS, round(self.batch_s / once_s)))
        return self.slowest(statistics.median(self.batch_time_s(work, repeats) for _ in range(self.batches)))

    def batch_time_s(self, work: Work, repeats: int) -> float:
        """This rank's seconds per call. Calls are issued back to back, so launches hide where they would in a step."""
        self._synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self._synchronize()
        return (time.perf_counter() - start) / repeats

    def stolen_share(self) -> float:
        """The share of a short busy wait for which other work had this rank's core."""
        start, start_cpu = time.perf_counter(), time.thread_time()
        while (elapsed_s := time.perf_counter() - start) < 2 * self.batch_s:
            pass
        return self.slowest(1 - (time.thread_time() - start_cpu) / elapsed_s)

    def slowest(self, seconds: float) -> float:
        value = torch.tensor(seconds, dtype=torch.float64, device=self.device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return value.item()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
