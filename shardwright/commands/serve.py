"""`shardwright serve`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def serve(
    host: Annotated[
        str | None, typer.Option(help="Any address but loopback needs SHARDWRIGHT_TOKEN.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(help="0 takes a free port.", show_default="8000")] = None,
    solvers: Annotated[int | None, typer.Option(help="Requests solved at once.", show_default="2")] = None,
) -> None:
    """Serve plans over HTTP. They are kept in ./shardwright.db, or where SHARDWRIGHT_DATABASE_URL says."""
    # Our own `api` package must win over a user's folder of that name.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from api import server, settings

    server.serve(settings.read_settings(host=host, port=port, solvers=solvers))
