"""Kills servers, solvers and workers at random moments, and checks that no job or plan is lost.

    python -m benchmarks.service_crashes [--postgres] [--kills 50]

With --postgres, two replicas share a PostgreSQL server that this script starts.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.service_processes import Command, Replica, has_ended, mlp_request, postgresql, wait_for
from planner.loading import plan_from_dict

VICTIMS = ("server", "solver", "worker")
_LEASE_S = 3


@dataclass
class Trial:
    replicas: list[Replica]
    worker: Command | None
    random: random.Random
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Every accepted job, as last seen."""
    orphans: list[psutil.Process] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def unfinished(self, kind: str | None = None) -> list[dict[str, Any]]:
        return [job for job in self.jobs.values() if not job["finished_at"] and kind in (None, job["kind"])]

    def have_finished(self, kind: str | None = None) -> bool:
        self.look(self.unfinished())
        return not self.unfinished(kind)

    def submit(self, path: str, body: object) -> None:
        response = self.random.choice(self.replicas).http.post(path, json=body)
        if response.status_code != 202:
            raise RuntimeError(f"{path} was not accepted: {response.text[:500]}")
        self.jobs[response.json()["id"]] = response.json()

    def keep_busy(self, victim: str, runnable_plan_id: str) -> None:
        self.look(self.unfinished())
        while victim != "worker" and len(self.unfinished("plan")) <= len(self.replicas):
            self.submit("/v1/plans?wait=0", mlp_request(512 + 8 * len(self.jobs), 12, "h100-sxm:2x8"))
        if self.worker and victim != "solver" and not self.unfinished("run"):
            self.submit(f"/v1/plans/{runnable_plan_id}/runs", {"steps": 2, "seed": len(self.jobs), "verify": False})

    def look(self, jobs: Sequence[dict[str, Any]]) -> None:
        for before in jobs:
            now = self.random.choice(self.replicas).http.get(f"/v1/jobs/{before['id']}").raise_for_status().json()
            if before["finished_at"] and now != before:
                self.faults.append(f"A finished job changed from {before} to {now}")
            self.jobs[now["id"]] = now

    def kill(self, victim: str, runnable_plan_id: str) -> None:
        def victim_has_work() -> bool:
            self.keep_busy(victim, runnable_plan_id)
            kind = "run" if victim == "worker" else "plan"
            return any(job["state"] == "running" for job in self.unfinished(kind))

        # Without pauses, a busy machine would finish nothing between kills, and none would hit a job's end.
        if victim != "worker" and self.random.random() < 0.5:
            wait_for(lambda: self.have_finished("plan"), 600)
        wait_for(victim_has_work, 600)
        time.sleep(self.random.uniform(0, 8 if victim == "worker" else 1))
        self.keep_busy(victim, runnable_plan_id)
        replica = self.random.choice(self.replicas)
        if victim == "solver":
            with suppress(psutil.NoSuchProcess):
                self.random.choice(wait_for(replica.children)).kill()
            return
        target = self.worker if self.worker and victim == "worker" else replica
        self.orphans += target.children()
        target.kill()
        target.start()
        wait_for(replica.is_ready)

    def check(self, runnable_plan_id: str) -> None:
        wait_for(self.have_finished, 900)
        # A late write by a holder that was given up for dead would show now.
        time.sleep(_LEASE_S / 4)
        self.look(list(self.jobs.values()))
        http = self.replicas[-1].http
        for job in self.jobs.values():
            if job["state"] != "succeeded":
                self.faults.append(f"A sound job did not succeed: {job}")
            elif job["kind"] == "plan":
                plan_from_dict(http.get(job["result"]["url"]).raise_for_status().json())
            else:
                http.get(job["result"]["outputs_url"]).raise_for_status()
        runs = sum(job["kind"] == "run" for job in self.jobs.values())
        recorded = len(http.get(f"/v1/plans/{runnable_plan_id}").json()["measurements"])
        if recorded != runs:
            self.faults.append(f"{runs} runs left {recorded} measurements")
        with suppress(TimeoutError):
            wait_for(lambda: all(map(has_ended, self.orphans)), 30)
        self.faults += [f"{process} outlived its parent" for process in self.orphans if not has_ended(process)]


def run_trial(folder: Path, victims: Sequence[str], postgres_url: str | None = None, seed: int = 0) -> Trial:
    # With attempts to spare, every job must end as `succeeded`, however often it is hit.
    settings: dict[str, object] = {"lease_s": _LEASE_S, "max_attempts": 1000, "solvers": 1}
    if postgres_url:
        settings["database_url"] = postgres_url
    with ExitStack() as stack:
        names = ["first", "second"] if postgres_url else ["only"]
        replicas = [stack.enter_context(Replica(folder, name, **settings)) for name in names]
        for replica in replicas:
            wait_for(replica.is_ready)
        worker = None
        if "worker" in victims:
            worker = stack.enter_context(Command(folder, "worker", ["worker", "--url", replicas[0].url]))
        plan_id = replicas[0].http.post("/v1/plans?wait=100", json=mlp_request()).raise_for_status().json()["id"]
        trial = Trial(replicas, worker, random.Random(seed))
        for number, victim in enumerate(victims, 1):
            trial.kill(victim, plan_id)
            if number % 5 == 0:
                trial.look(list(trial.jobs.values()))
                print(f"{number} kills, {len(trial.jobs)} jobs", flush=True)
        trial.check(plan_id)
        return trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    victims = random.Random(options.seed).choices(VICTIMS, k=options.kills)
    with ExitStack() as stack:
        url = stack.enter_context(postgresql()) if options.postgres else None
        trial = run_trial(Path(stack.enter_context(tempfile.TemporaryDirectory())), victims, url, options.seed)
    jobs = trial.jobs.values()
    print(f"Kills: {dict(Counter(victims))}")
    print(f"Accepted jobs: {dict(Counter(job['kind'] + ' ' + job['state'] for job in jobs))}")
    print(f"Started more than once: {dict(Counter(job['kind'] for job in jobs if job['attempt'] > 1))}")
    print(f"Faults: {len(trial.faults)}", *trial.faults, sep="\n")
    raise SystemExit(bool(trial.faults))


if __name__ == "__main__":
    main()
