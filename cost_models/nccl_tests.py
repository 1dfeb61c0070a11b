"""Reads the text that nccl-tests and rccl-tests print, and fits a cluster's links to it."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from cost_models.cluster import Cluster
from cost_models.collectives import Group, recv_bytes_of
from cost_models.device import Device
from cost_models.fitting import fit_links
from cost_models.timings import CollectiveTiming

_KIND_OF_TEST = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
}
_USABLE_TESTS = "all_reduce, all_gather, reduce_scatter, alltoall and sendrecv"
_TEST_NAMES = r"all[-_]?reduce|all[-_]?gather|reduce[-_]?scatter|all[-_]?to[-_]?allv?|send[-_]?recv"
_PROGRAM = re.compile(rf"\b({_TEST_NAMES}|broadcast|reduce|gather|scatter|hypercube)_perf", re.IGNORECASE)
_RANK = re.compile(
    r"Rank +(?P<rank>\d+) +(?:Group +(?P<group>\d+) +)?Pid +\d+ +on +(?P<host>\S+) +device +\d+ +\[[^]]*\] *(?P<gpu>.*)"
)
# What mpirun --tag-output, srun --label and their like put before each line.
_LAUNCHER_PREFIX = re.compile(r"^\s*(?:\[[^]]*\](?:<stdout>)?:?|\d+:)")
_MAX_LINE_CHARACTERS = 400
# Below this size latency hides the bandwidth, and a fit would invent it.
_LEAST_BYTES_FOR_BANDWIDTH = 2**20


@dataclass(frozen=True)
class NcclTest:
    """One table of results."""

    gpu: str
    nodes: int
    devices_per_node: int
    timings: tuple[CollectiveTiming, ...]


@dataclass
class _Table:
    """One run's lines, as they are gathered."""

    program: str = ""
    gpu: str = ""
    hosts: dict[tuple[int, int], str] = field(default_factory=dict)  # By group and rank.
    columns: list[str] = field(default_factory=list)
    rows: list[dict[str, str]] = field(default_factory=list)


def read_nccl_tests(text: str, file_name: str = "") -> list[NcclTest]:
    """Every table in a log. Older versions do not print which test they are: the file's name may say."""
    tables = [_Table()]
    for whole_line in text.splitlines():
        line = _LAUNCHER_PREFIX.sub("", whole_line[:_MAX_LINE_CHARACTERS])
        words = line.replace("#", " ").split()
        rank = _RANK.search(line)
        program = None if "concluded" in line else _PROGRAM.search(line)
        is_header = words[:3] == ["size", "count", "type"]
        if tables[-1].rows and (rank or program or is_header):
            tables.append(_Table())
        table = tables[-1]
        if rank:
            table.hosts[int(rank["group"] or 0), int(rank["rank"])] = rank["host"]
            table.gpu = rank["gpu"].strip()
        elif program:
            table.program = program[1]
        elif is_header:
            table.columns = words
        elif "cputime" in table.columns:
            raise ValueError("it holds the host's times, not the collectives'. Run the test without -C 1.")
        elif row := _row(table.columns, words):
            table.rows.append(row)
    tests = [_test(table, file_name) for table in tables if table.rows]
    if not tests:
        raise ValueError("it holds no nccl-tests results. Save the whole output of a test such as all_reduce_perf.")
    return tests


def cluster_from_nccl_tests(device: Device, tests: Sequence[NcclTest]) -> Cluster:
    """The largest cluster that the tests ran on, with `device`'s kernels and the links that the tests show."""
    timings = [timing for test in tests for timing in test.timings]
    fitted, kept = [], []
    for spans_nodes, links in ((False, "inside a node"), (True, "between nodes")):
        sizes = [timing.recv_bytes for timing in timings if timing.spans_nodes == spans_nodes]
        if sizes and max(sizes) < _LEAST_BYTES_FOR_BANDWIDTH:
            raise ValueError(f"The messages {links} are too small to show a bandwidth. Test with -b 8 -e 1G -f 2.")
        if sizes:
            fitted.append(f"Links {links} are fitted to nccl-tests.")
        else:
            kept.append(f"No test ran {links}: those links are {device.name}'s.")
    note = " ".join([f"Kernels are {device.name}'s.", *fitted, *kept])
    return Cluster(
        device=fit_links(device, timings).replace(note=note),
        nodes=max(test.nodes for test in tests),
        devices_per_node=max(test.devices_per_node for test in tests),
    )


def _row(columns: list[str], words: list[str]) -> dict[str, str]:
    """A result's out-of-place columns, which come first, or nothing if the line is something else."""
    if "time" not in columns or "busbw" not in columns or len(words) < 2 or not (words[0] + words[1]).isdecimal():
        return {}
    names = columns[: columns.index("busbw") + 1]
    if "redop" in names and len(words) > 3 and not words[3].isalpha():
        names.remove("redop")  # Some versions leave it blank for collectives that do not reduce.
    row = dict(zip(names, words, strict=False))
    try:
        figures = [float(row[name]) for name in ("size", "time", "algbw", "busbw")]
    except (KeyError, ValueError):
        return {}  # Cut short, or broken by a log message.
    size, time_us = figures[:2]
    return row if all(map(math.isfinite, figures)) and 0 < size < 1e15 and 1e-3 < time_us < 1e15 else {}


def _test(table: _Table, file_name: str) -> NcclTest:
    if not table.hosts:
        raise ValueError("it lacks the '# Rank ... on HOST' lines, which say how many GPUs and nodes took part.")
    first_group = min(table.hosts)[0]
    members = Counter(host for (group, _), host in table.hosts.items() if group == first_group)
    group = Group(members.total(), min(members.values()))
    if group.size < 2:
        raise ValueError("the test ran on one GPU, so it timed no link. Run it with -g 8, or under mpirun.")
    if max(rank for _, rank in table.hosts) >= len(table.hosts):
        raise ValueError("some of its '# Rank' lines are missing. Save the whole output.")
    kind = _kind(table, group.size, file_name)
    timings = tuple(
        CollectiveTiming(kind, group, recv_bytes_of(kind, group.size, float(row["size"])), float(row["time"]) * 1e-6)
        for row in table.rows
    )
    devices_by_host = Counter(table.hosts.values())
    return NcclTest(table.gpu, len(devices_by_host), max(devices_by_host.values()), timings)


def _kind(table: _Table, size: int, file_name: str) -> str:
    """The kind that the log names, or else the one that the table's own columns and the file's name agree on."""
    last = max(table.rows, key=lambda row: float(row["algbw"]))
    if table.program or last.get("root", "-1") != "-1":
        if kind := _KIND_OF_TEST.get(_plain(table.program)):
            return kind
        raise ValueError(f"plans do not use {table.program or 'this collective'}. Use one of {_USABLE_TESTS}.")
    reduces = last.get("redop", "none") != "none"
    bus_ratio = float(last["busbw"]) / max(float(last["algbw"]), 1e-9)
    possible = [
        kind
        for kind in (("all_reduce", "reduce_scatter", "send_recv") if reduces else ("all_gather", "all_to_all"))
        if math.isclose(bus_ratio, recv_bytes_of(kind, size, 1), rel_tol=0.03)
    ]
    named = [_KIND_OF_TEST.get(_plain(name), "") for name in re.findall(_TEST_NAMES, file_name, re.IGNORECASE)]
    if len(possible) == 1:
        return possible[0]
    if len(named) == 1 and named[0]:
        return named[0]
    raise ValueError(f"it does not say which test it is. Name the file after the test: one of {_USABLE_TESTS}.")


def _plain(test_name: str) -> str:
    return re.sub("[-_]", "", test_name.lower())
