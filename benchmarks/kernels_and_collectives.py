"""Errors of the kernel and collective models on published timings that they were not fitted to.

    python -m benchmarks.kernels_and_collectives kernels.json collectives.json [--constants]

Half of the rows, chosen by a hash of their shapes, fit the constants; every error printed is on the other half.
"""

import argparse
import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cost_models import Device, Group, preset
from cost_models.collectives import recv_bytes_of
from cost_models.fitting import fit_kernels, fit_links, relative_errors
from cost_models.timings import AttentionTiming, CollectiveTiming, MatmulTiming, Timing

Row = dict[str, Any]

# The published kernels and collectives were timed alone, on the device: no host launches them and nothing throttles.
ISOLATED = {"sustained_share": 1, "launch_us": 1e-3}
LARGE_MESSAGE_BYTES = 2**26


def kernel_timing(row: Row) -> Timing:
    measured_s = row["time_us"] * 1e-6
    if row["op"] == "gemm":
        return MatmulTiming(row["dtype"], 1, row["m"], row["n"], row["k"], measured_s)
    return AttentionTiming(row["dtype"], row["batch"] * row["heads"], row["seq"], row["head_dim"], False, measured_s)


def collective_timing(row: Row) -> CollectiveTiming:
    kind, size = row["collective"], row["n_gpus"]
    group = Group(size, size // row["nodes"])
    return CollectiveTiming(kind, group, recv_bytes_of(kind, size, row["bytes"]), row["time_us"] * 1e-6)


def is_for_fitting(timing: Timing) -> bool:
    return zlib.crc32(repr(timing[:-1]).encode()) // 256 % 2 == 0


def preset_of(row: Row) -> str:
    return "a100-80gb" if "A100" in row["gpu"] else "h100-sxm"


def report(label: str, shipped: Device, fitted: Device, timings: Sequence[Timing]) -> None:
    held_out = [timing for timing in timings if not is_for_fitting(timing)]
    if not held_out:
        return
    cells = []
    for device in (fitted, shipped):
        errors = np.abs(relative_errors(device, held_out))
        cells += [f"{np.median(errors):.1%}", f"{np.quantile(errors, 0.9):.0%}"]
    print(f"| {label} | {len(held_out)} | {' | '.join(cells)} |")


def changed_constants(shipped: Device, fitted: Device) -> str:
    return ", ".join(f"{name} = {value}" for name, value in fitted if value != getattr(shipped, name))


def report_kernels(rows: list[Row]) -> list[str]:
    by_preset = defaultdict(list)
    for row in rows:
        if row["dtype"] != "fp8":
            by_preset[preset_of(row)].append(kernel_timing(row))
    constants = []
    for name, timings in by_preset.items():
        shipped = preset(name).replace(**ISOLATED)
        fitted = fit_kernels(shipped, list(filter(is_for_fitting, timings)), "bfloat16", peak_is_known=True)
        for label, kind in (("matmul", MatmulTiming), ("causal attention", AttentionTiming)):
            report(f"{name} {label}", shipped, fitted, [timing for timing in timings if isinstance(timing, kind)])
        constants.append(f"{name}: {changed_constants(shipped, fitted)}")
    return constants


def report_collectives(rows: list[Row]) -> list[str]:
    """Each source's network is its own, so each is fitted apart, as `calibrate --nccl-tests` would fit it."""
    by_system = defaultdict(list)
    for row in rows:
        by_system[preset_of(row), row["nodes"], row["dataset"]].append(collective_timing(row))
    constants = []
    for (name, nodes, dataset), timings in sorted(by_system.items()):
        shipped = preset(name)
        fitted = fit_links(shipped, list(filter(is_for_fitting, timings)))
        label = f"{name} collectives, {nodes} node{'s' * (nodes > 1)}, {dataset}"
        report(label, shipped, fitted, timings)
        if dataset == "aiconfigurator":
            large = [timing for timing in timings if timing.recv_bytes >= LARGE_MESSAGE_BYTES]
            report("of those, 64 MiB or more", shipped, fitted, large)
        constants.append(f"{label}: {changed_constants(shipped, fitted)}")
    return constants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", type=Path)
    parser.add_argument("collectives", type=Path)
    parser.add_argument("--constants", action="store_true", help="also print where a fit differs from its preset")
    arguments = parser.parse_args()
    print("| Timings | Rows | Fitted: median | 90th percentile | Preset: median | 90th percentile |")
    print("|---|--:|--:|--:|--:|--:|")
    constants = report_kernels(json.loads(arguments.kernels.read_bytes()))
    constants += report_collectives(json.loads(arguments.collectives.read_bytes()))
    if arguments.constants:
        print("", *constants, sep="\n")


if __name__ == "__main__":
    main()
