"""Connections, transactions and migrations: all that differs between SQLite and PostgreSQL."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import alembic.util
from sqlalchemy import URL, Connection, Double, Engine, Executable, Row, Table, create_engine, event, exc, make_url
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement
from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

from planner.errors import InvalidInputError, ShardwrightError, needing_extra

_MIGRATION_LOCK = 0x5348415244
_FREE_LOCKS_OF_A_LOST_REPLICA = "SET LOCAL idle_in_transaction_session_timeout = '30s'"
_OLDEST_SQLITE = (3, 35)
"""The first with RETURNING."""
_SQLITE_WAIT_S = 30
_URL_HINT = "Set SHARDWRIGHT_DATABASE_URL to sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME."


class Now(FunctionElement[float]):
    """The database's clock, so that replicas agree on leases whatever their own clocks say."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_in_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _now_in_postgresql(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


class Database:
    def __init__(self, url: str) -> None:
        try:
            self.url = make_url(url)
        except (exc.ArgumentError, ValueError):
            raise InvalidInputError(f"Cannot read the database URL. {_URL_HINT}") from None
        self._is_sqlite = self.url.get_backend_name() == "sqlite"
        self._engine = _open_sqlite(self.url) if self._is_sqlite else _open_postgresql(self.url)
        self._reader = self._engine if self._is_sqlite else self._engine.execution_options(isolation_level="AUTOCOMMIT")
        # SQLite has one writer at a time, and its own way to wait is to sleep and try again.
        self._turn: AbstractContextManager[object] = threading.Lock() if self._is_sqlite else nullcontext()

    def read(self, query: Executable, **parameters: object) -> Sequence[Row[Any]]:
        with self._reader.connect() as connection:
            return connection.execute(query, parameters).all()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self._turn, self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self._is_sqlite else _FREE_LOCKS_OF_A_LOST_REPLICA)
            yield connection

    def write(self, statement: Executable) -> int:
        """Returns the number of rows changed."""
        with self.transaction() as connection:
            return connection.execute(statement).rowcount

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that can say what to do on a conflict."""
        return sqlite.insert(table) if self._is_sqlite else postgresql.insert(table)

    def migrate(self) -> None:
        config = alembic.config.Config()
        config.set_main_option("script_location", "api.store:migrations")
        try:
            with self.transaction() as connection:
                if not self._is_sqlite:
                    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
                config.attributes["connection"] = connection
                alembic.command.upgrade(config, "head")
        except exc.DBAPIError as error:
            raise ShardwrightError(f"Cannot use the database {self.name}: {error.orig}") from None
        except alembic.util.CommandError as error:
            raise ShardwrightError(
                f"The database {self.name} belongs to a newer release or another program ({error}). "
                "Upgrade Shardwright, or choose another database."
            ) from None

    @property
    def name(self) -> str:
        """Without the password, which may also stand in the query."""
        return self.url.set(query={}).render_as_string(hide_password=True)

    def close(self) -> None:
        self._engine.dispose()


def _open_sqlite(url: URL) -> Engine:
    if not url.database or url.database == ":memory:":
        raise InvalidInputError(f"A database in memory would lose every job. {_URL_HINT}")
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise ShardwrightError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and the service needs 3.35 or later. "
            "Use a Python with a newer one, or set SHARDWRIGHT_DATABASE_URL to a PostgreSQL database."
        )
    path = Path(url.database).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
    except OSError as error:
        raise InvalidInputError(f"Cannot create the database {path}: {error.strerror}. {_URL_HINT}") from None
    connect_args = {"timeout": _SQLITE_WAIT_S, "isolation_level": None}
    engine = create_engine(url.set(database=str(path)), connect_args=connect_args, hide_parameters=True)
    event.listen(engine, "connect", _configure_sqlite)
    return engine


# When two connections switch a new file to WAL at once, SQLite fails one without waiting for its timeout.
@retry(
    retry=retry_if_exception(lambda error: getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY),
    wait=wait_random(0, 0.05),
    stop=stop_after_delay(_SQLITE_WAIT_S),
    reraise=True,
)
def _configure_sqlite(connection: Any, _: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _open_postgresql(url: URL) -> Engine:
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise InvalidInputError(f"The database kind {url.get_backend_name()!r} is not supported. {_URL_HINT}")
    url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **url.query})
    with needing_extra("postgres"):
        return create_engine(url, pool_pre_ping=True, hide_parameters=True)
