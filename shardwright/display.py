"""What commands show in a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from planner.plan import Plan
from planner.progress import Progress
from planner.units import format_bytes, format_seconds


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """On standard error, and only in a terminal."""
    console = Console(stderr=True)
    columns = (SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Bars(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        task = bars.add_task("", total=1.0)
        yield lambda description, fraction: bars.update(task, description=description, completed=fraction)


def show_summary(plan: Plan) -> None:
    estimate = plan.estimate
    print(plan.parallelism.summary, format_seconds(estimate.step_time_s), format_bytes(estimate.peak_memory_bytes))
