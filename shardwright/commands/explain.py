"""`shardwright explain`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from planner.collecting import collecting_rarely

PlanFile = Annotated[Path, typer.Argument(metavar="PLAN", help="A file from `shardwright plan`.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also writes a page that needs no network.")]
AsJson = Annotated[bool, typer.Option("--json", help="Prints JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Prints CSV.")]
Everything = Annotated[bool, typer.Option("--all", help="Every row, rather than one screen.")]
OtherCluster = Annotated[
    str | None,
    typer.Option("--cluster", help="Re-prices on a device such as h200, or on a cluster of as many devices."),
]


@collecting_rarely()
def explain(
    plan: PlanFile,
    op: Annotated[
        str | None, typer.Option(metavar="NAME", help="What other strategies for this op would cost.")
    ] = None,
    cluster: OtherCluster = None,
    everything: Everything = False,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Says what a plan decided, and where its time and memory go."""
    import shardwright
    from shardwright.display import show, write_page

    loaded = shardwright.load_plan(plan)
    if cluster is not None:
        loaded = shardwright.reprice(loaded, other_cluster(cluster))
    found = shardwright.explain(loaded) if op is None else shardwright.alternatives(loaded, op)
    write_page(html, loaded, read=[plan])
    if as_json:
        typer.echo(found.to_json())
    else:
        show(found.blocks(everything))


def other_cluster(text: str) -> Any:
    """A device alone stays a name, so that re-pricing keeps a plan's nodes."""
    from shardwright.inputs import read_cluster

    return read_cluster(text) if ":" in text or "." in text or Path(text).is_file() else text
