"""`shardwright run`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from planner.errors import RunError, needing_extra
from planner.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from planner.plan import Plan
    from spmd_runtime.training.launch import RunReport

_MAX_LOSSES_SHOWN = 10


def run(
    plan_path: Annotated[Path, typer.Argument(metavar="PLAN")],
    steps: Annotated[int, typer.Option(min=1)] = 3,
    seed: Annotated[int, typer.Option(min=0, help="For dropout, and for the tensors that are not given.")] = 0,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compares the ranks' outputs and gradients with one device's.")
    ] = False,
    tensors: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Weights and inputs by name, as safetensors.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Gets the trained weights or the outputs, as safetensors."),
    ] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Gets a Chrome trace of a step on rank 0.")] = None,
    record: Annotated[bool, typer.Option("--record", help="Adds the measurement to the plan's file.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Prints the report as JSON.")] = False,
) -> None:
    """Runs a plan on real ranks, here or under torchrun, and shows measured beside predicted."""
    from planner.loading import load_plan
    from planner.plan import Measurement
    from shardwright.display import progress_bar

    plan = load_plan(plan_path)
    with progress_bar() as progress:
        progress("Loading PyTorch", 0.0)
        with needing_extra("torch"):
            from spmd_runtime.training.launch import run_plan
        report = run_plan(
            plan,
            steps=steps,
            seed=seed,
            verify=verify,
            tensors_path=tensors,
            outputs_path=output,
            trace_path=trace,
            progress=progress,
        )
    is_right = report.verification is None or report.verification["ok"]
    if os.environ.get("RANK", "0") == "0":
        typer.echo(report.model_dump_json(indent=2) if as_json else _text(plan, report))
        if record and is_right:
            measured = Measurement(**report.model_dump(include=set(Measurement.model_fields)))
            plan.model_copy(update={"measurements": (*plan.measurements, measured)}).save(plan_path)
    if not is_right:
        raise RunError("The sharded run differs from one device's. `shardwright verify` shows where.")


def _text(plan: "Plan", report: "RunReport") -> str:
    rows = [
        ("Step time", format_seconds, report.step_time_s, report.predicted_step_time_s),
        ("Peak memory", format_bytes, report.peak_memory_bytes, report.predicted_peak_memory_bytes),
    ]
    lines = [
        plan.parallelism.summary,
        f"Steps: {report.steps}. Ranks: {report.ranks}, on {report.device} over {report.backend}.",
        "",
        f"{'':<12}{'Measured':>12}{'Predicted':>12}{'Ratio':>8}",
    ]
    for label, spell, measured, predicted in rows:
        ratio = f"{measured / predicted:.2f}" if predicted else "-"
        lines.append(f"{label:<12}{spell(measured):>12}{spell(predicted):>12}{ratio:>8}")
    lines.append("")
    if losses := [f"{loss:.6g}" for loss in report.losses]:
        if len(losses) > _MAX_LOSSES_SHOWN:
            losses[_MAX_LOSSES_SHOWN // 2 : -_MAX_LOSSES_SHOWN // 2] = ["..."]
        lines.append(f"Losses: {', '.join(losses)}")
    if report.verification:
        verdict = "equal to" if report.verification["ok"] else "DIFFERENT from"
        error = "not finite" if (largest := report.verification["max_error"]) is None else f"{largest:.1e}"
        lines.append(f"Verified: {verdict} one device. The largest relative error is {error}.")
    return "\n".join([*lines, *(f"Note: {note}" for note in report.warnings)]).rstrip()
