"""Notices that another rank has ended, and says which.

Gloo reports only a closed connection, and NCCL waits for its timeout. So every rank keeps an idle connection to rank
0, which the operating system closes when either process dies, and rank 0 tells the others. Unlike a heartbeat, this
cannot mistake a slow rank for a dead one.
"""

import atexit
import logging
import os
import secrets
import selectors
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from planner.errors import RunError
from spmd_runtime.training.group import from_all, from_first

_GREETING = struct.Struct("!16sq")
_NOTICE = struct.Struct("!qq")
_KILLED = -1
_CONNECT_S = 30.0
_NOTICE_WAIT_S = 1.0
_STUCK_S = 5.0
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 10}
"""A host that has been silent for a minute is gone."""

logger = logging.getLogger(__name__)
_watches: "WeakKeyDictionary[object, Watch]" = WeakKeyDictionary()


class LostRankError(RunError):
    """Another rank has ended, so this one cannot go on."""


class Departure(NamedTuple):
    rank: int
    calls: int
    """How many guarded calls it completed, or `_KILLED`."""


def watch_for(device: torch.device) -> "Watch":
    """The one watch of the default group. Every rank must ask for it."""
    if dist.group.WORLD not in _watches:
        _watches[dist.group.WORLD] = Watch(device)
    return _watches[dist.group.WORLD]


class Watch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._rank = device, dist.get_rank()
        self._hosts = from_all(socket.gethostname())
        self._peers: dict[socket.socket, int] = {}
        self._entered = self._completed = self._depth = 0
        self._departure: Departure | None = None
        self._noticed = threading.Event()
        if len(self._hosts) > 1:
            self._connect()
            # A data loader's forked workers would keep the connections open after this rank's death.
            os.register_at_fork(after_in_child=self._disconnect)
            atexit.register(lambda: self._tell(Departure(self._rank, self._completed)))
            threading.Thread(target=self._listen, name="shardwright-watch", daemon=True).start()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Around work that every rank does together."""
        self._entered += 1
        self._depth += 1
        try:
            self._raise_if_left_alone()
            yield
            self._completed = self._entered
        except RuntimeError:
            if self._peers and self._noticed.wait(_NOTICE_WAIT_S):
                self._raise_if_left_alone()
            raise
        finally:
            self._depth -= 1

    def _loss(self) -> str | None:
        """A rank that left after the last joint call is no loss."""
        if not self._departure or self._departure.calls >= self._entered:
            return None
        rank, calls = self._departure
        how = "was killed, crashed or became unreachable" if calls == _KILLED else "exited while the others went on"
        return f"Rank {rank} on {self._hosts[rank]} {how}, so rank {self._rank} stops. Its own output has the cause."

    def _raise_if_left_alone(self) -> None:
        if loss := self._loss():
            raise LostRankError(loss)

    def _connect(self) -> None:
        on_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(len(self._hosts))
        on_one_node |= "MASTER_ADDR" not in os.environ and len(set(self._hosts)) == 1
        if self._rank:
            port, token = from_first((0, b""))
            host = "127.0.0.1" if on_one_node else os.environ.get("MASTER_ADDR", self._hosts[0])
            try:
                self._add(connection := socket.create_connection((host, port), _CONNECT_S), 0)
                connection.sendall(_GREETING.pack(token, self._rank))
            except OSError as error:
                logger.warning("Rank %d cannot reach rank 0 at %s (%s), so it is not watched.", self._rank, host, error)
            return
        dual = not on_one_node and socket.has_dualstack_ipv6()
        address, family = ("127.0.0.1" if on_one_node else "", 0), socket.AF_INET6 if dual else socket.AF_INET
        # The port is open only until all ranks have connected.
        with socket.create_server(address, family=family, backlog=len(self._hosts), dualstack_ipv6=dual) as server:
            _, token = from_first((server.getsockname()[1], secrets.token_bytes(16)))
            server.settimeout(_CONNECT_S)
            with suppress(OSError):
                while len(self._peers) < len(self._hosts) - 1:
                    connection, _ = server.accept()
                    connection.settimeout(_CONNECT_S)
                    greeting = _receive(connection, _GREETING)
                    if greeting and secrets.compare_digest(greeting[0], token):
                        self._add(connection, greeting[1])
                    else:
                        connection.close()

    def _add(self, connection: socket.socket, rank: int) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items() if sys.platform == "linux" else ():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self._peers[connection] = rank

    def _disconnect(self) -> None:
        while self._peers:
            self._peers.popitem()[0].close()

    def _tell(self, departure: Departure) -> None:
        for connection in list(self._peers):
            with suppress(OSError):
                connection.sendall(_NOTICE.pack(*departure))

    def _listen(self) -> None:
        """Only the first departure matters: after it, no further joint call can succeed."""
        if not self._peers:
            return
        with selectors.DefaultSelector() as selector:
            for connection in self._peers:
                selector.register(connection, selectors.EVENT_READ, connection)
            connection = selector.select()[0][0].data
        departure = Departure(*_receive(connection, _NOTICE) or (self._peers[connection], _KILLED))
        if self._rank == 0:
            self._tell(departure)
        self._departure = departure
        if (loss := self._loss()) and (departure.calls == _KILLED or self._depth):
            # At once, because the launcher may end this rank before its main thread gets to say so.
            logger.error(loss)
        self._noticed.set()
        self._end_if_stuck()

    def _end_if_stuck(self) -> None:
        """A rank that is busy with work of its own, such as writing results, is left to finish it."""
        was_waiting = False
        while True:
            is_waiting = bool(self._loss()) and (self._depth > 0 or self._device_is_busy())
            if is_waiting and was_waiting:
                logger.error(self._loss())
                os._exit(1)
            was_waiting = is_waiting
            time.sleep(_STUCK_S)

    def _device_is_busy(self) -> bool:
        return self._device.type == "cuda" and not torch.cuda.default_stream(self._device).query()


def _receive(connection: socket.socket, form: struct.Struct) -> tuple[Any, ...] | None:
    try:
        return form.unpack(connection.recv(form.size, socket.MSG_WAITALL))
    except (OSError, struct.error):
        return None
