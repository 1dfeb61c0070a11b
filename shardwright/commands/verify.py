"""`shardwright verify`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from planner.errors import InvalidInputError, RunError, needing_extra

if TYPE_CHECKING:
    from spmd_runtime.verification import Verification

_MAX_ROWS = 12


def verify(
    plan_path: Annotated[Path, typer.Argument(metavar="PLAN")],
    seed: Annotated[int, typer.Option(min=0, help="For dropout, and for the tensors that are not given.")] = 0,
    tensors: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Weights and inputs by name, as safetensors.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where all ranks run: cpu, cuda or cuda:N.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Prints every tensor's error as JSON.")] = False,
) -> None:
    """Runs all ranks in one process, and compares outputs and gradients with the unsharded model's."""
    from planner.loading import load_plan
    from shardwright.display import progress_bar

    plan = load_plan(plan_path)
    with progress_bar() as progress:
        progress("Loading PyTorch", 0.0)
        with needing_extra("torch"):
            from spmd_runtime import verification
        progress("Running sharded and unsharded", 0.3)
        names = {name for source in plan.graph.sources for name in (source.name, *getattr(source, "aliases", ()))}
        report = verification.verify(plan, seed, _read_tensors(tensors, names) if tensors else None, device)
    typer.echo(json.dumps(report.to_dict(), indent=2) if as_json else _text(report))
    if not report.ok:
        raise RunError(f"The sharded run does not match the unsharded one in {report.worst.name}.")


def _read_tensors(path: Path, names: set[str]) -> dict[str, Any]:
    from spmd_runtime.training.tensor_files import stored_tensors

    found = {name: stored.read() for name, stored in stored_tensors(path).items() if name in names}
    if not found:
        raise InvalidInputError(f"{path} has none of the plan's tensors. They have names such as {sorted(names)[:3]}.")
    return found


def _text(report: "Verification") -> str:
    rows = sorted(report.tensors, key=lambda tensor: (tensor.ok, -tensor.error))[:_MAX_ROWS]
    width = max(len("Tensor"), *(len(row.name) for row in rows))
    lines = [f"{'Tensor':<{width}}  {'Error':>8}  {'Tolerance':>9}"]
    lines += [f"{row.name:<{width}}  {row.error:>8.1e}  {row.tolerance:>9.0e}  {row.problem or 'ok'}" for row in rows]
    if len(report.tensors) > len(rows):
        lines.append(f"and {len(report.tensors) - len(rows)} more")
    return "\n".join([*lines, "", report.summary])
