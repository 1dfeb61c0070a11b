"""Shardwright against what XLA, MindSpore and Paddle do on small cases.

    python -m benchmarks.conformance FOLDER [FOLDER ...] [--only NAME ...]

A FOLDER holds the recorded cases, or request files. Every case that differs is listed with the reason. The exit status
is 1 if a difference is not an explained one.
"""

import argparse
import json
from pathlib import Path

from benchmarks.conformance import mindspore, paddle, requests, xla
from benchmarks.conformance.report import Report

CHECKS = {
    "hlo_sharding_strings": xla.check_strings,
    "reshard_xla": xla.check_reshards,
    "conv_xla": xla.check_convolutions,
    "mindspore_rank_slices": mindspore.check_rank_slices,
    "mindspore_strategies": mindspore.check_strategies,
    "paddle_spmd": paddle.check_rules,
    "paddle_mlp": paddle.check_mlps,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="file names without .json")
    arguments = parser.parse_args()
    paths = [path for folder in arguments.folders for path in sorted(folder.glob("*.json"))]
    paths = [path for path in paths if not arguments.only or path.stem in arguments.only]
    if not paths:
        parser.error("there is no such JSON file.")
    failures = 0
    for path in paths:
        content, report = json.loads(path.read_text("utf-8-sig")), Report()
        if path.stem in CHECKS:
            CHECKS[path.stem](content, report)
        else:
            requests.check_request(content, report)
        print(f"{path.name}: {report}", flush=True)
        failures += len(report.failures)
    print(f"\nUnexplained differences: {failures}")
    return int(failures > 0)


raise SystemExit(main())
