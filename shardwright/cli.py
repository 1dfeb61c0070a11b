"""The `shardwright` command. Exit status: 0 done, 1 failed or cannot fit, 2 bad input."""

import sys
from typing import Annotated

import typer

from planner.errors import InvalidInputError, ShardwrightError
from shardwright.commands import calibrate, compare, explain, export, plan, run, serve, solve, sweep, verify, worker

app = typer.Typer(
    help="Plans how to shard a model over a cluster, and runs the plan with PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    plan.plan,
    verify.verify,
    run.run,
    explain.explain,
    compare.compare,
    export.export,
    sweep.sweep,
    solve.solve,
    calibrate.calibrate,
    serve.serve,
    worker.worker,
):
    app.command()(command)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        typer.echo(version("shardwright"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Prints the release.")] = False,
) -> None:
    """Options that come before a command."""


def main() -> None:
    try:
        app()
    except ShardwrightError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
