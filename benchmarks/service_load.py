"""Measures a fresh service under load, on loopback: `python -m benchmarks.service_load`."""

import argparse
import asyncio
import json
import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil

from benchmarks.service_processes import Replica, mlp_request, postgresql, wait_for

RANKS = 256
CONNECTIONS = 8
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def call(stream: Stream, method: str, path: str, body: bytes = b"") -> bytes:
    """A bare HTTP client, because a full one would take more of the shared cores than the service does."""
    reader, writer = stream
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
    head = await reader.readuntil(b"\r\n\r\n")
    content = await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))
    if int(head.split()[1]) not in (200, 201):
        raise RuntimeError(f"{method} {path}: {content[:500]!r}")
    return content


async def connect(replica: Replica, count: int) -> list[Stream]:
    return [await asyncio.open_connection("127.0.0.1", replica.port) for _ in range(count)]


def metric(replica: Replica, prefix: str) -> int:
    values = re.findall(rf"^{re.escape(prefix)}.* (\S+)$", replica.http.get("/metrics").text, re.MULTILINE)
    return int(sum(map(float, values)))


async def identical_posts(replica: Replica, body: bytes) -> str:
    streams = await connect(replica, RANKS)
    started = time.perf_counter()
    answers = await asyncio.gather(*(call(stream, "POST", "/v1/plans?wait=120", body) for stream in streams))
    elapsed_s = time.perf_counter() - started
    ids = {str(json.loads(answer)["id"]) for answer in answers}
    solves = wait_for(lambda: metric(replica, "shardwright_solves_total"))
    print(f"{RANKS} identical posts at once: {solves} solve, {len(ids)} plan id, all answered in {elapsed_s:.2f} s")
    return ids.pop()


async def throughput(replica: Replica, duration_s: float, method: str, path: str, body: bytes = b"") -> None:
    async def repeat(stream: Stream) -> int:
        count = 0
        while time.perf_counter() < started + duration_s:
            await call(stream, method, path, body)
            count += 1
        return count

    server, streams = psutil.Process(replica.process.pid), await connect(replica, CONNECTIONS)
    started, cpu_before_s = time.perf_counter(), sum(server.cpu_times()[:2])
    count = sum(await asyncio.gather(*map(repeat, streams)))
    rate, cpu_ms = count / (time.perf_counter() - started), 1e3 * (sum(server.cpu_times()[:2]) - cpu_before_s) / count
    print(f"Stored plan by {method}: {rate:.0f} requests a second, {cpu_ms:.2f} ms of the service's CPU each")


async def health_while_solving(replica: Replica, duration_s: float) -> None:
    for number in range(100):
        replica.http.post("/v1/plans?wait=0", json=mlp_request(1024 + 64 * number, 96, "h100-sxm:4x8"))
    wait_for(lambda: metric(replica, 'shardwright_jobs{kind="plan",state="running"}') == 2)
    solvers, (stream,) = replica.children(), await connect(replica, 1)
    latencies_ms = []
    started, cpu_before_s = time.perf_counter(), sum(sum(solver.cpu_times()[:2]) for solver in solvers)
    while (sent := time.perf_counter()) < started + duration_s:
        await call(stream, "GET", "/healthz")
        latencies_ms.append(1e3 * (time.perf_counter() - sent))
        await asyncio.sleep(0.01)
    cores = (sum(sum(solver.cpu_times()[:2]) for solver in solvers) - cpu_before_s) / duration_s
    median_ms, tail_ms = np.percentile(latencies_ms, [50, 99])
    print(
        f"/healthz while solvers use {cores:.2f} cores: median {median_ms:.1f} ms, "
        f"99th percentile {tail_ms:.1f} ms, of {len(latencies_ms)} calls"
    )


async def measure(replica: Replica, duration_s: float) -> None:
    body = json.dumps(mlp_request()).encode()
    plan_id = await identical_posts(replica, body)
    await throughput(replica, duration_s, "POST", "/v1/plans", body)
    await throughput(replica, duration_s, "GET", f"/v1/plans/{plan_id}")
    await health_while_solving(replica, 2 * duration_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="start a PostgreSQL server in place of SQLite")
    parser.add_argument("--seconds", type=float, default=5, help="of each throughput measurement")
    options = parser.parse_args()
    with ExitStack() as stack:
        settings = {"database_url": stack.enter_context(postgresql())} if options.postgres else {}
        replica = stack.enter_context(Replica(Path(stack.enter_context(tempfile.TemporaryDirectory())), **settings))
        wait_for(replica.is_ready)
        print(f"Load average before the start: {psutil.getloadavg()[0]:.1f} on {psutil.cpu_count()} cores")
        asyncio.run(measure(replica, options.seconds))


if __name__ == "__main__":
    main()
