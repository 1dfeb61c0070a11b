"""`shardwright plan`."""

import atexit
import gc
from pathlib import Path
from typing import Annotated

import typer

Source = Annotated[
    str,
    typer.Argument(
        metavar="INPUT", help="A request, a graph, an ONNX file, or a Hugging Face config, folder or model name."
    ),
]
ClusterOption = Annotated[
    str | None, typer.Option("--cluster", help="Such as h100-sxm:8x8 (nodes x devices per node), or a cluster file.")
]
Batch = Annotated[int | None, typer.Option(help="The global batch of one optimizer step.")]
Seq = Annotated[int | None, typer.Option(help="The sequence length.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any other key of the request, such as recipe.tp=8 or mesh=[8,8]."),
]
Dims = Annotated[list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="A symbolic dim of an ONNX file.")]


def plan(
    source: Source,
    cluster: ClusterOption = None,
    batch: Batch = None,
    seq: Seq = None,
    settings: Settings = None,
    dims: Dims = None,
    time_limit: Annotated[float | None, typer.Option(metavar="SECONDS", help="Caps the search.")] = None,
    url: Annotated[
        str | None, typer.Option(help="Asks a running service, with SHARDWRIGHT_TOKEN if it is set.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("plan.json"),
) -> None:
    """Finds the fastest plan that fits."""
    import shardwright
    from shardwright.display import progress_bar, show_summary
    from shardwright.inputs import read_request

    # Otherwise Python's last collection walks all of PyTorch and transformers, which is a fifth of a small plan's time.
    atexit.register(gc.freeze)
    with progress_bar() as progress:
        progress("Reading the input", 0.0)
        request = read_request(source, cluster, batch, seq, settings or [], dims or [], time_limit)
        found = (
            shardwright.Client(url).plan(request, progress=progress)
            if url
            else shardwright.plan(request, progress=progress)
        )
    found.save(output)
    show_summary(found)
    typer.echo(f"Wrote {output}")
