"""What commands show in a terminal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from planner.errors import InvalidInputError
from planner.files import write_atomically
from planner.plan import Plan
from planner.progress import Progress
from planner.reports.figures import figures_of, summary_blocks
from planner.reports.tables import Block, printable, to_text

if TYPE_CHECKING:
    from planner.reports.comparison import Comparison
    from planner.reports.sweeps import Sweep


@contextmanager
def progress_bar(draws_per_s: float = 10) -> Iterator[Progress]:
    """On standard error, and only in a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bars

    console = Console(stderr=True)
    columns = (SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    is_hidden = not console.is_terminal
    with Bars(*columns, console=console, transient=True, disable=is_hidden, refresh_per_second=draws_per_s) as bars:
        task = bars.add_task("", total=1.0)
        yield lambda description, fraction: bars.update(task, description=printable(description), completed=fraction)


def show(blocks: Iterable[Block]) -> None:
    """As plain text, so that nothing in a name is taken for markup. Headings are bold in a terminal."""
    typer.echo(to_text(blocks, partial(typer.style, bold=True)))


def show_summary(plan: Plan) -> None:
    show(summary_blocks(figures_of(plan), plan.search, plan.baselines, plan.warnings))


def write_page(path: Path | None, subject: "Plan | Comparison | Sweep", read: Iterable[Path]) -> None:
    """Refuses to replace a file that the command has `read`."""
    if path is None:
        return
    from planner.reports.pages.documents import report

    if path.exists() and any(each.exists() and path.samefile(each) for each in read):
        raise InvalidInputError(f"--html would overwrite the input {path}. Give another file, such as report.html.")
    write_atomically(path, report(subject).encode())
    typer.echo(f"Wrote {printable(str(path))}", err=True)
