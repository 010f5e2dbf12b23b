"""Connecting to a server, whatever its defaults, and learning at the start whether it can hold our sessions.

Invariant: every connection has the experiment's schema and the settings that our SQL assumes. They are set by a
statement, because a pooler such as PgBouncer refuses or drops those that come with the login.
"""

from contextlib import AsyncExitStack
from typing import Any, TypeAlias, cast

import asyncpg

from ...errors import ForgewayError
from .url import DatabaseUrl

Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

LARGEST_POOL = 6
"""A process has two pools of connections of this size at most, and a gateway has one more connection, for its lease."""
_SMALLEST_POOL = 2
_LEFT_FOR_OTHERS = 10
"""Connections for the trainer and for commands."""

_SETTINGS = {
    # We keep our own time limits, which tell a long statement from a lost server.
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_session_timeout": "0",
    # A frozen process must not hold the window's lock for ever.
    "idle_in_transaction_session_timeout": "20s",
    # A statement that has waited for a lock must see what its holder committed.
    "default_transaction_isolation": "read committed",
    "timezone": "UTC",
    "datestyle": "ISO",
    "extra_float_digits": "1",
    "standard_conforming_strings": "on",
    "transform_null_equals": "off",
    "jit": "off",
}
# A limit of -1 means none, and superusers are held only to the server's.
_CONNECTION_LIMIT = """
    SELECT least(
        current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int,
        CASE WHEN NOT rolsuper THEN least(nullif(rolconnlimit, -1), nullif(datconnlimit, -1)) END
    ) FROM pg_roles, pg_database WHERE rolname = session_user AND datname = current_database()
"""


async def connect(url: DatabaseUrl, schema: str, *, timeout: float | None) -> Connection:
    connection = await _log_in(url, command_timeout=timeout)
    settings = _SETTINGS | {"search_path": schema}
    if connection.get_server_version().major >= 17:
        settings["transaction_timeout"] = "0"
    try:
        statements = "".join(f"SET {name} = '{value}';" for name, value in settings.items())
        await connection.execute(statements, timeout=url.connect_seconds)
    except BaseException:
        connection.terminate()
        raise
    return connection


async def end_stalled_sessions(connection: Connection, seconds: float) -> None:
    """End our sessions that hold locks in this experiment, and have waited this long for their own process.

    Postgres' idle timeout misses a process that froze between preparing a statement and running it: it counts as active.
    A clock that steps back delays that timeout too, so an idle holder of the window's lock is ended as well.
    """
    await connection.execute(
        """SELECT pg_terminate_backend(pid) FROM pg_stat_activity session
           WHERE usename = session_user AND application_name = current_setting('application_name')
             AND datname = current_database() AND wait_event IN ('ClientRead', 'ClientWrite')
             AND state_change < now() - make_interval(secs => $1)
             AND EXISTS (
                 SELECT FROM pg_locks JOIN pg_class ON pg_class.oid = relation
                 JOIN pg_namespace ON pg_namespace.oid = relnamespace
                 WHERE pid = session.pid AND nspname = current_schema() AND mode IN ('RowShareLock', 'RowExclusiveLock')
                   AND (state = 'active' OR relname = '_experiment')
             )""",
        seconds,
    )


async def is_behind_pooler(url: DatabaseUrl) -> bool:
    """Raises if the pooler moves clients between sessions. It sets nothing, which would then reach other clients."""
    options = {"statement_cache_size": 0, "command_timeout": url.connect_seconds}
    async with AsyncExitStack() as cleanup:
        first = await _log_in(url, **options)
        cleanup.callback(first.terminate)
        backend = await first.fetchval("SELECT pg_backend_pid()")
        if backend == first.get_server_pid():  # a pooler makes up the process id that it gives at the login
            return False
        second = await _log_in(url, **options)
        cleanup.callback(second.terminate)
        for connection in (first, second, first) * 3:
            if (await connection.fetchval("SELECT pg_backend_pid()") == backend) != (connection is first):
                raise ForgewayError(
                    "database_url leads to a pooler in transaction or statement mode, but Forgeway keeps its schema "
                    "and its locks in the session; set PgBouncer's pool_mode = session, or connect to Postgres itself"
                )
        return True


async def pool_size(connection: Connection, workers: int) -> int:
    """The size of each of a process's pools at which this many such processes fit the server's limit."""
    limit: int = await connection.fetchval(_CONNECTION_LIMIT)
    size = ((limit - _LEFT_FOR_OTHERS) // workers - 1) // 2
    if size < _SMALLEST_POOL and workers > 1:
        needed = workers * (2 * _SMALLEST_POOL + 1) + _LEFT_FOR_OTHERS
        raise ForgewayError(
            f"{workers} gateway workers and a trainer need {needed} connections, but the database allows {limit}; "
            "lower gateway.workers, or use a Postgres with a higher max_connections"
        )
    return min(max(size, _SMALLEST_POOL), LARGEST_POOL)


async def _log_in(url: DatabaseUrl, **options: Any) -> Connection:
    connection = await asyncpg.connect(url.for_driver(), timeout=url.connect_seconds, **options)
    url.tune(cast(Any, connection)._transport.get_extra_info("socket"))  # asyncpg has no public way to its socket
    return cast(Connection, connection)
