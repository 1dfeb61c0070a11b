"""`shardwright export`."""

from enum import StrEnum
from typing import Annotated

import typer

from shardwright.commands.explain import PlanFile


class Target(StrEnum):
    mindspore = "mindspore"
    paddle = "paddle"
    hlo = "hlo"
    dtensor = "dtensor"


def export(plan: PlanFile, to: Annotated[Target, typer.Option(help="The notation.")]) -> None:
    """Prints a plan's layouts as JSON that `strategies` takes. What the target cannot express goes to stderr."""
    import shardwright
    from planner.reports.tables import printable

    exported = shardwright.export(shardwright.load_plan(plan), to.value)
    typer.echo(exported.to_json())
    for loss in exported.losses:
        typer.echo(printable(str(loss)), err=True)
