"""Connections and transactions. A lost connection always surfaces as `Unavailable`, so there is one error to retry."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import asyncpg
from asyncpg.pool import PoolConnectionProxy
from sqlalchemy import NullPool, Row, exc, text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from ...errors import ForgewayError
from ..errors import Unavailable
from . import disk, server
from .batching import Rows, StatementBatcher
from .server import Connection
from .url import UNREADABLE, parse_url

T = TypeVar("T")
Record = dict[str, Any]
"""A row, by column name."""

STATEMENT_SECONDS = 30
"""A statement that takes longer counts as an outage, unless it is in a `long_transaction`."""
_CLEAN_UP_SECONDS = 3
_FULL_DISK_SECONDS = 30
"""How long the server's disk counts as full after a write has failed for that reason."""
_CONNECTION_LOST = (
    OSError,  # includes TimeoutError
    exc.TimeoutError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.TransactionRollbackError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.ReadOnlySQLTransactionError,  # a primary that has become a standby
    asyncpg.InternalClientError,
)
_statement = lru_cache(maxsize=512)(text)


class Transaction:
    """Statements take `:name` parameters."""

    def __init__(self, connection: AsyncConnection) -> None:
        self.connection = connection

    async def run(self, sql: str, /, **values: object) -> int:
        """Returns how many rows were changed."""
        return (await self.connection.execute(_statement(sql), values)).rowcount

    async def all(self, sql: str, /, **values: object) -> Sequence[Row[Any]]:
        return (await self.connection.execute(_statement(sql), values)).all()

    async def records(self, sql: str, /, **values: object) -> list[Record]:
        return [row._asdict() for row in await self.all(sql, **values)]

    async def column(self, sql: str, /, **values: object) -> list[Any]:
        return [row[0] for row in await self.all(sql, **values)]

    async def first(self, sql: str, /, **values: object) -> Row[Any] | None:
        return (await self.connection.execute(_statement(sql), values)).first()

    async def one(self, sql: str, /, **values: object) -> Row[Any]:
        return (await self.connection.execute(_statement(sql), values)).one()

    async def value(self, sql: str, /, **values: object) -> Any:
        return (await self.connection.execute(_statement(sql), values)).scalar()


class Database:
    def __init__(self, url: str, schema: str, folder: Path | None = None) -> None:
        self.url = parse_url(url)
        self.schema = schema
        self.folder = folder
        """Where the embedded Postgres keeps its files. None for any other server."""
        self.address = self.url.address or self.url.options.get("host") or "its local socket"
        self.behind_pooler = False
        self.pool_size = server.LARGEST_POOL
        self._asyncpg_pool: asyncpg.Pool[asyncpg.Record] | None = None
        self._batchers: dict[str, StatementBatcher] = {}
        self._disk_full_until = 0.0

    @cached_property
    def _engine(self) -> AsyncEngine:
        connect = partial(self.connect, timeout=STATEMENT_SECONDS)
        return _new_engine(connect, pool_size=self.pool_size, max_overflow=0, pool_use_lifo=True)

    @cached_property
    def _long_engine(self) -> AsyncEngine:
        return _new_engine(partial(self.connect, timeout=None), poolclass=NullPool)

    async def connect(self, *, timeout: float | None = STATEMENT_SECONDS) -> Connection:
        """A new connection, which the caller must close."""
        return await server.connect(self.url, self.schema, timeout=timeout)

    @asynccontextmanager
    async def session(self, *, timeout: float | None = None) -> AsyncIterator[Connection]:
        """A connection outside the connection pools, for session locks, cursors and long statements."""
        with self._detecting_outage():
            connection = await self.connect(timeout=timeout)
            try:
                yield connection
            finally:
                connection.terminate()

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Transaction]:
        with self._detecting_outage():
            try:
                async with self._engine.begin() as connection:
                    yield Transaction(connection)
            except TimeoutError:
                await self._end_stalled_sessions()
                raise

    async def _end_stalled_sessions(self) -> None:
        """A statement may have timed out behind the lock of a frozen process. If so, its retry then gets the lock."""
        with suppress(Unavailable, TimeoutError):  # it is the server that does not answer
            async with asyncio.timeout(_CLEAN_UP_SECONDS), self.session() as connection:
                await server.end_stalled_sessions(connection, STATEMENT_SECONDS / 2)

    @asynccontextmanager
    async def long_transaction(self) -> AsyncIterator[Transaction]:
        """For work that grows with the data. It may take any time, as long as the server answers other statements."""
        with self._detecting_outage():
            async with self._long_engine.begin() as connection:
                driver = (await connection.get_raw_connection()).driver_connection
                assert driver is not None
                watchdog = asyncio.create_task(self._end_when_silent(driver))
                try:
                    tx = Transaction(connection)
                    await tx.run("SET LOCAL idle_in_transaction_session_timeout = 0")
                    yield tx
                finally:
                    watchdog.cancel()

    async def _end_when_silent(self, connection: Connection) -> None:
        try:
            while True:
                await asyncio.sleep(STATEMENT_SECONDS)
                await self.fetch("SELECT")
        except Unavailable:
            connection.terminate()

    async def fetch(self, sql: str, *values: object) -> list[asyncpg.Record]:
        """Run one statement with `$1` parameters. It bypasses SQLAlchemy, which would add a millisecond to every call."""
        return await self._with_asyncpg(lambda connection: connection.fetch(sql, *values))

    async def fetch_batched(self, sql: str, *values: object) -> Rows:
        """Like `fetch`, but batched with concurrent runs of the same statement, which must suit `StatementBatcher`."""
        if sql not in self._batchers:
            self._batchers[sql] = StatementBatcher(
                lambda many: self._with_asyncpg(lambda connection: connection.fetchmany(sql, many))
            )
        return await self._batchers[sql].fetch(values)

    async def _with_asyncpg(self, work: "Callable[[PoolConnectionProxy[asyncpg.Record]], Awaitable[T]]") -> T:
        with self._detecting_outage():
            if self._asyncpg_pool is None:
                self._asyncpg_pool = asyncpg.create_pool(
                    connect=lambda *_, **__: self.connect(), min_size=0, max_size=self.pool_size, reset=_skip_reset
                )
                await self._asyncpg_pool
            async with self._asyncpg_pool.acquire(timeout=STATEMENT_SECONDS) as connection:
                return await work(connection)

    @contextmanager
    def _detecting_outage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.raise_if_lost(error)
            raise

    def raise_if_lost(self, error: BaseException) -> None:
        """Raise `Unavailable` if the error, or one of its causes, means that Postgres cannot be reached."""
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ForgewayError):
            closed = isinstance(cause, asyncpg.InterfaceError) and not isinstance(cause, ValueError)
            out_of_space = _is_out_of_space(cause)
            if closed or out_of_space or isinstance(cause, _CONNECTION_LOST):
                if out_of_space:
                    self._disk_full_until = time.monotonic() + _FULL_DISK_SECONDS
                raise Unavailable(self.full_disk() or self._describe_outage(cause)) from error
            cause = cause.__cause__

    def full_disk(self) -> str | None:
        """The problem and its fix, if the server has no room to store calls."""
        if self.folder and (problem := disk.full_disk(self.folder)):
            return problem
        if not self.folder and time.monotonic() < self._disk_full_until:
            return f"the disk of the database at {self.address} is full; free some space there"
        return None

    def _describe_outage(self, cause: BaseException) -> str:
        reason = str(cause).partition("\n")[0] or "it did not answer in time"
        if isinstance(cause, asyncpg.TooManyConnectionsError):
            fix = "run fewer gateways or gateway.workers, or raise Postgres' max_connections"
        elif self.folder:
            fix = f"see {self.folder.parent / 'logs' / 'postgres.log'}"
        elif self.behind_pooler and isinstance(cause, TimeoutError):
            fix = f"the pooler must allow {2 * self.pool_size + 1} sessions for each gateway worker, and 10 more"
        elif isinstance(cause, OSError) and self.url.options.get("channel_binding") == "require":
            fix = "channel_binding=require needs TLS and a certificate that sslrootcert or this system trusts"
        else:
            fix = "start Postgres, or correct database_url"
        return f"cannot reach the database at {self.address} ({reason}); {fix}"

    async def close(self) -> None:
        if self._asyncpg_pool is not None:
            self._asyncpg_pool.terminate()
        await self._engine.dispose()


async def open_database(url: str, schema: str, *, folder: Path | None = None, workers: int = 1) -> Database:
    """Connect once, so that a wrong URL, password or pooler gets a clear error before anything else runs."""
    database = Database(url, schema, folder)
    try:
        database.behind_pooler = folder is None and await server.is_behind_pooler(database.url)
        async with database.session(timeout=STATEMENT_SECONDS) as connection:
            database.pool_size = await server.pool_size(connection, workers)
    except (OSError, asyncpg.PostgresError, asyncpg.InternalClientError) as error:
        database.raise_if_lost(error)
        raise ForgewayError(f"the database at {database.address} refused: {error}; correct database_url") from None
    except (ValueError, OverflowError, asyncpg.InterfaceError):
        raise ForgewayError(UNREADABLE) from None
    return database


def _is_out_of_space(error: BaseException) -> bool:
    """When it is a quota or a limit on file size that keeps a table from growing, Postgres reports an internal error."""
    if isinstance(error, asyncpg.InternalServerError):
        return getattr(error, "server_source_function", None) in ("mdextend", "mdzeroextend")
    return isinstance(error, asyncpg.DiskFullError)


def _new_engine(connect: Callable[[], Awaitable[Connection]], **options: Any) -> AsyncEngine:
    return create_async_engine("postgresql+asyncpg://", async_creator=connect, **options)


async def _skip_reset(_: object) -> None:
    """Nothing on the hot path changes a session, so a connection needs no round trip to reset it."""
