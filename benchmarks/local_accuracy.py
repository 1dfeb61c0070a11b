"""Estimates against real steps of 24 plans on two ranks of this machine.

    python -m benchmarks.local_accuracy [--cluster cluster.json]

Without a file from `shardwright calibrate`, it calibrates first. The times mean something only on an idle machine.
"""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress as Bar

import shardwright
from planner.progress import Progress
from spmd_runtime.calibration import calibrate
from spmd_runtime.training.launch import RunReport, run_plan
from spmd_runtime.training.local_ranks import run_on_local_ranks

RANKS = 2
_LLAMA = {"model_type": "llama", "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}
_GPT2 = {"model_type": "gpt2", "n_layer": 4, "n_head": 4, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
MODELS: dict[str, dict[str, Any]] = {
    "small Llama": {
        "hf_config": _LLAMA | {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 1024},
        "batch": 8,
        "seq": 64,
    },
    "GPT-2": {"hf_config": _GPT2 | {"n_embd": 256, "vocab_size": 2048, "n_positions": 128}, "batch": 8, "seq": 128},
    "wide Llama": {
        "hf_config": _LLAMA | {"hidden_size": 512, "intermediate_size": 1408, "vocab_size": 4096},
        "batch": 8,
        "seq": 64,
    },
}
RECIPES: dict[str, dict[str, Any]] = {
    "DDP": {"dp": 2, "zero": 0, "micro_batch": 4, "recompute": "none"},
    "ZeRO-1, 4 micro-batches": {"dp": 2, "zero": 1, "micro_batch": 1, "recompute": "none"},
    "FSDP, full recomputation": {"fsdp": 2, "micro_batch": 4, "recompute": "full"},
    "FSDP, 4 micro-batches": {"fsdp": 2, "micro_batch": 1, "recompute": "none"},
    "tensor": {"tp": 2, "sequence_parallel": False, "micro_batch": 8, "recompute": "none"},
    "tensor and sequence, selective": {"tp": 2, "sequence_parallel": True, "micro_batch": 2, "recompute": "selective"},
    "context": {"cp": 2, "zero": 0, "micro_batch": 8, "recompute": "none"},
    "pipeline, 4 micro-batches": {"pp": 2, "virtual_stages": 1, "micro_batch": 2, "recompute": "none"},
}


def plans(cluster: shardwright.Cluster) -> Iterator[shardwright.Plan]:
    for model in MODELS.values():
        for recipe in RECIPES.values():
            yield shardwright.plan(model=model, cluster=cluster, recipe=recipe)


def _run_all(documents: Sequence[bytes], steps: int, rounds: int, progress: Progress) -> list[RunReport]:
    """On every rank. Each plan's quietest round counts, so a disturbance of some seconds does no harm."""
    loaded = [shardwright.Plan.model_validate_json(document) for document in documents]
    reports: list[RunReport] = []
    for plan in loaded * rounds:
        progress("Running", len(reports) / (len(loaded) * rounds))
        reports.append(run_plan(plan, steps=steps))
    return [min(reports[first :: len(loaded)], key=lambda each: each.step_time_s) for first in range(len(loaded))]


def rank_correlation(reports: Sequence[RunReport]) -> float:
    """Spearman's, of the predicted and the measured step times."""
    times_s = np.array([(report.predicted_step_time_s, report.step_time_s) for report in reports]).T
    return statistics.correlation(*times_s.argsort().argsort().tolist())


def summary(reports: Sequence[RunReport]) -> Iterator[str]:
    time_errors = np.array([report.predicted_step_time_s / report.step_time_s - 1 for report in reports])
    memory_errors = np.array([report.peak_memory_bytes / report.predicted_peak_memory_bytes - 1 for report in reports])
    names = [f"{model}, {recipe}" for model in MODELS for recipe in RECIPES]
    yield "| Plan | Predicted ms | Measured ms | Error | Predicted MiB | Measured MiB | Measured over predicted |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for name, report, time_error, memory_error in zip(names, reports, time_errors, memory_errors, strict=True):
        yield (
            f"| {name} | {1e3 * report.predicted_step_time_s:.1f} | {1e3 * report.step_time_s:.1f} | {time_error:+.0%} "
            f"| {report.predicted_peak_memory_bytes / 2**20:.1f} | {report.peak_memory_bytes / 2**20:.1f} "
            f"| {memory_error:+.1%} |"
        )
    by_model = (reports[first : first + len(RECIPES)] for first in range(0, len(reports), len(RECIPES)))
    within = ", ".join(f"{model} {rank_correlation(own):.2f}" for model, own in zip(MODELS, by_model, strict=True))
    yield f"\nMedian step-time error: {np.median(np.abs(time_errors)):.1%} (signed {np.median(time_errors):+.1%})"
    yield f"Rank correlation: {rank_correlation(reports):.3f} (within one model: {within})"
    yield f"Memory error: median {np.median(np.abs(memory_errors)):.1%}, worst {np.abs(memory_errors).max():.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cluster", type=Path, help=f"a calibrated cluster of {RANKS} ranks")
    parser.add_argument("--steps", type=int, default=6, help="for each plan and round; the first is not timed")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    with Bar(console=Console(stderr=True), refresh_per_second=1) as bar:
        task = bar.add_task("Planning", total=1)

        def progress(stage: str, done: float) -> None:
            bar.update(task, description=stage, completed=done)

        if arguments.cluster:
            cluster = shardwright.Cluster.model_validate_json(arguments.cluster.read_text(encoding="utf-8-sig"))
        else:
            cluster = calibrate(RANKS, progress)
        documents = [plan.to_json() for plan in plans(cluster)]
        reports = run_on_local_ranks(RANKS, partial(_run_all, documents, arguments.steps, arguments.rounds), progress)
    print(f"{cluster.name}: {cluster.spec.note}\n", *summary(reports), sep="\n")


if __name__ == "__main__":
    # The ranks find `_run_all` by its module's name, which `__main__` is not.
    from benchmarks import local_accuracy

    local_accuracy.main()
