"""Long polling. One query serves all who wait, whichever replica finishes their jobs."""

import asyncio
import logging
import threading
from collections import defaultdict
from contextlib import suppress

from fastapi.concurrency import run_in_threadpool

from api.store.jobs import JobStore

_POLL_S = 0.2

logger = logging.getLogger(__name__)


class JobWatcher:
    def __init__(self, job_store: JobStore, stopping: threading.Event) -> None:
        self._jobs = job_store
        self._stopping = stopping
        self._waiters: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._look = threading.Event()

    def look_now(self) -> None:
        """Says, from any thread, that a job may have finished."""
        self._look.set()

    async def wait(self, job_id: str, timeout_s: float) -> None:
        """Returns when the job has finished, the time is up or the service is stopping."""
        if self._stopping.is_set():
            return
        woken = asyncio.Event()
        self._waiters[job_id].add(woken)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), timeout_s)
        finally:
            self._waiters[job_id].discard(woken)
            if not self._waiters[job_id]:
                del self._waiters[job_id]

    async def run(self) -> None:
        while not self._stopping.is_set():
            await asyncio.to_thread(self._look.wait, _POLL_S)
            self._look.clear()
            if awaited := set(self._waiters):
                try:
                    self._wake(awaited - await run_in_threadpool(self._jobs.unfinished_among, awaited))
                except Exception:
                    logger.exception("Cannot look up the jobs that callers wait for")
        self._wake(set(self._waiters))

    def _wake(self, job_ids: set[str]) -> None:
        for job_id in job_ids:
            for woken in self._waiters.get(job_id, ()):
                woken.set()
