"""Listens, and shuts down gracefully."""

import logging
import signal
import socket
from collections.abc import Sequence

import uvicorn

from api.app import create_app
from api.logs import log_as_json
from api.service import Service
from api.settings import Settings
from api.solving.process import COMMAND
from planner.errors import ShardwrightError

_BACKLOG = 4096
_DRAIN_S = 20
# Longer than proxies and clients keep an idle connection, so that they close it and never find it closed.
_KEEP_ALIVE_S = 75

logger = logging.getLogger(__name__)


class Server(uvicorn.Server):
    def __init__(self, settings: Settings, solver_command: Sequence[str] = COMMAND) -> None:
        self.listener = _listen(settings.host, settings.port)
        self.service = Service(settings)
        super().__init__(
            uvicorn.Config(
                create_app(self.service, solver_command),
                log_config=None,
                access_log=False,
                ws="none",
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=_DRAIN_S,
            )
        )

    @property
    def url(self) -> str:
        host, port = self.listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn waits for open requests first, and long polls are among them.
        self.service.stop()
        await super().shutdown(sockets)


def serve(settings: Settings) -> None:
    log_as_json(settings.log_level)
    server = Server(settings)
    logger.info("Listening", extra={"fields": {"url": server.url, "database": server.service.database.name}})
    # Uvicorn passes the signal on after a clean shutdown, which would otherwise end the process as a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    server.run([server.listener])
    logger.info("Stopped")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise ShardwrightError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from None
    # Connections inherit this. Without it, a body waits 40 ms for its header to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
