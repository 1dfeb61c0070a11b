"""What commands show in a terminal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import typer

from planner.plan import Plan
from planner.progress import Progress
from planner.reports.figures import figures_of, summary_blocks
from planner.reports.tables import Block, printable, to_text


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """On standard error, and only in a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bars

    console = Console(stderr=True)
    columns = (SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Bars(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        task = bars.add_task("", total=1.0)
        yield lambda description, fraction: bars.update(task, description=printable(description), completed=fraction)


def show(blocks: Iterable[Block]) -> None:
    """As plain text, so that nothing in a name is taken for markup. Headings are bold in a terminal."""
    typer.echo(to_text(blocks, partial(typer.style, bold=True)))


def show_summary(plan: Plan) -> None:
    show(summary_blocks(figures_of(plan), plan.search, plan.baselines, plan.warnings))
