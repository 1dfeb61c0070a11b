"""`shardwright compare`."""

from pathlib import Path
from typing import Annotated

import typer

from planner.collecting import collecting_rarely
from shardwright.commands.explain import AsCsv, AsJson, Everything, Html, OtherCluster, other_cluster


@collecting_rarely()
def compare(
    plans: Annotated[list[Path], typer.Argument(metavar="PLAN PLAN...", help="Each is compared with the first.")],
    cluster: OtherCluster = None,
    everything: Everything = False,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    html: Html = None,
) -> None:
    """Shows plans side by side, and the strategies in which they differ."""
    import shardwright
    from shardwright.display import show, write_page

    check_one_format(as_json, as_csv)
    other = None if cluster is None else other_cluster(cluster)
    comparison = shardwright.compare(*map(shardwright.load_plan, plans), labels=list(map(str, plans)), cluster=other)
    write_page(html, comparison, read=plans)
    if as_json or as_csv:
        typer.echo(comparison.to_json() if as_json else comparison.to_csv(), nl=as_json)
    else:
        show(comparison.blocks(everything))


def check_one_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise typer.BadParameter("give either --json or --csv.")
