"""`shardwright sweep`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from planner.errors import InvalidInputError
from shardwright.commands.compare import check_one_format
from shardwright.commands.explain import AsCsv, AsJson, Html
from shardwright.commands.plan import ClusterOption, Dims, Seq, Settings, Source

Number = TypeVar("Number", int, float)


def sweep(
    source: Source,
    cluster: ClusterOption = None,
    devices: Annotated[str, typer.Option(metavar="N,N", help="Device counts. 8..64 doubles from 8 to 64.")] = "",
    device_types: Annotated[str, typer.Option(metavar="NAME,NAME", help="Such as h100-sxm,h200.")] = "",
    batch: Annotated[str, typer.Option(metavar="N,N", help="Global batches, for a Hugging Face model.")] = "",
    memory_gib: Annotated[str, typer.Option(metavar="GIB,GIB", help="Sizes of one device's memory.")] = "",
    seq: Seq = None,
    settings: Settings = None,
    dims: Dims = None,
    time_limit: Annotated[float | None, typer.Option(metavar="SECONDS", help="Caps each search.")] = None,
    url: Annotated[str | None, typer.Option(help="Asks a running service, which also stores the plans.")] = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    html: Html = None,
) -> None:
    """Plans for several device counts, device types, batches or memory sizes, and finds the smallest that fits."""
    import shardwright
    from shardwright.display import progress_bar, show, write_page
    from shardwright.inputs import read_request

    check_one_format(as_json, as_csv)
    counts, batches = _numbers("--devices", devices, int), _numbers("--batch", batch, int)
    with progress_bar() as progress:
        request = read_request(source, cluster, next(iter(batches), None), seq, settings or [], dims or [], time_limit)
        found = shardwright.sweep(
            request,
            devices=counts,
            device_types=device_types.replace(",", " ").split(),
            batches=batches if len(batches) > 1 else (),
            memory_gib=_numbers("--memory-gib", memory_gib, float),
            client=shardwright.Client(url) if url else None,
            progress=progress,
        )
    # The searches took long, so their results are shown even if the page cannot be written.
    if as_json or as_csv:
        typer.echo(found.to_json() if as_json else found.to_csv(), nl=as_json)
    else:
        show(found.blocks())
    write_page(html, found, read=[Path(source), Path(cluster or source)])
    if not found.smallest:
        raise typer.Exit(1)


def _numbers(option: str, text: str, read: Callable[[str], Number]) -> list[Number]:
    numbers = []
    for item in text.replace(",", " ").split():
        try:
            first, last = map(read, item.split("..") if ".." in item else (item, item))
            if not 0 < first <= last < 2**40:
                raise ValueError
        except ValueError:
            raise InvalidInputError(
                f"{option}: cannot read {item!r}. Write positive numbers, as in 8,16 or 8..64."
            ) from None
        while first <= last:
            numbers.append(first)
            first *= 2
    return numbers
