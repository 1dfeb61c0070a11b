"""`shardwright calibrate`: writes a cluster file from measurements."""

import codecs
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from planner.errors import InvalidInputError, needing_extra
from planner.files import write_atomically

if TYPE_CHECKING:
    from cost_models import Cluster, Device
    from cost_models.nccl_tests import NcclTest

_MAX_FILE_BYTES = 64 * 2**20


def calibrate(
    output: Annotated[Path, typer.Option("--output", "-o", help="The cluster file to write.")] = Path("cluster.json"),
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Local ranks to start.", show_default="one for each GPU, or 2 on a CPU")
    ] = None,
    nccl_tests: Annotated[
        list[Path] | None,
        typer.Option(help="Output of nccl-tests to fit the links to, in place of measuring here. May be repeated."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="With --nccl-tests: the preset or cluster file that supplies the kernels.",
            show_default="the GPU that the tests name",
        ),
    ] = None,
) -> None:
    """Measure kernels and collectives, and write a cluster file for --cluster. Under torchrun it measures all nodes."""
    from rich.console import Console

    is_writer = os.environ.get("RANK", "0") == "0"
    if device is not None and (not nccl_tests or ranks is not None):
        raise InvalidInputError("--device supplies the kernels for --nccl-tests. Leave it out to measure them here.")
    if is_writer:
        _check_output(output, nccl_tests or [])
    cluster = _from_files(nccl_tests, device, ranks, is_writer) if nccl_tests else _measure(ranks, is_writer)
    if not is_writer:
        return
    text = cluster.model_dump_json(indent=2, exclude_none=True) + "\n"
    try:
        write_atomically(output, text.encode())
    except InvalidInputError as error:
        typer.echo(text)
        raise InvalidInputError(f"{error} The cluster is printed above.") from error
    Console(stderr=True, markup=False, highlight=False, emoji=False).print(
        f"Wrote {output}: {cluster.name}.\n{cluster.spec.note}\nPlan with: shardwright plan INPUT --cluster {output}"
    )


def _check_output(output: Path, inputs: list[Path]) -> None:
    """Before the minute of measuring, not after it."""
    is_writable = os.access(output if os.path.exists(output) else output.parent, os.W_OK)
    if os.path.isdir(output) or not os.path.isdir(output.parent) or not is_writable:
        raise InvalidInputError(f"Cannot write {output}. Give -o a file in a folder that exists and is writable.")
    if output.resolve() in [path.resolve() for path in inputs]:
        raise InvalidInputError(f"{output} is also an input, and would be overwritten. Give -o another file.")


def _measure(ranks: int | None, show_progress: bool) -> "Cluster":
    from shardwright.display import progress_bar

    with needing_extra("torch", "Measuring"):
        from spmd_runtime import calibration

    if not show_progress:
        return calibration.calibrate(ranks)
    # Drawn rarely, because drawing takes time from the ranks that are being timed.
    with progress_bar(draws_per_s=2) as progress:
        return calibration.calibrate(ranks, progress)


def _from_files(paths: list[Path], device: str | None, ranks: int | None, show_progress: bool) -> "Cluster":
    from cost_models.nccl_tests import cluster_from_nccl_tests, read_nccl_tests

    tests = []
    for path in paths:
        try:
            tests += read_nccl_tests(_read_text(path), path.name)
        except ValueError as error:
            raise InvalidInputError(f"Cannot use {path}: {error}") from error
    kernels = _named_device(device, tests) if ranks is None else _measure(ranks, show_progress).spec
    try:
        return cluster_from_nccl_tests(kernels, tests)
    except ValueError as error:
        raise InvalidInputError(str(error)) from error


def _named_device(device: str | None, tests: list["NcclTest"]) -> "Device":
    from pydantic import ValidationError

    from cost_models import Cluster, preset

    gpus = sorted({test.gpu for test in tests})
    if device is None and len(gpus) > 1:
        raise InvalidInputError(f"The tests ran on different GPUs: {gpus}. Give the files of one cluster.")
    try:
        if device is not None and Path(device).suffix == ".json":
            return Cluster.model_validate_json(_read_text(Path(device))).spec
        return preset(gpus[0] if device is None else device)
    except ValidationError as error:
        raise InvalidInputError(f"{device} is not a cluster file: {error.errors()[0]['msg']}.") from error
    except ValueError as error:
        raise InvalidInputError(f"{error} Give --device a preset or a cluster file.") from error


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidInputError(f"{path} is over the limit of 64 MiB. Run the test without NCCL_DEBUG.")
    # PowerShell's > writes UTF-16.
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
