"""What the gateways share about the engines: each gateway's lease, and what the leading gateway has loaded.

A lease says which engines and versions a gateway is using. A session does everything over the one connection that may
hold the leader's advisory lock, so a gateway that has lost the lock can no longer write as the leader.

Postgres notifies a session of every change to the fleet's state, so asking for a state that is unchanged costs nothing.
"""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from ..types import VersionState
from .db import Connection, Part
from .version_states import GO_LIVE, MARK, RETIRE_OLDER

LEASE_SECONDS = 10.0
"""A gateway that has been silent for this long loses its lease, and the lock."""
_REREAD_SECONDS = 1.0
"""Leases lapse without any write, and so without a notification."""

_READ = """
    SELECT live.version AS live, current_schema() || '-' || token || '-v' AS prefix,
           CASE WHEN written_at > now() - make_interval(secs => $2) THEN engines ELSE '{}' END AS engines,
           ARRAY(SELECT claim FROM _leases WHERE process_id <> $1 AND expires_at > now()) AS leases,
           ARRAY(SELECT (version, state) FROM _versions WHERE version > live.version AND state <> 'abandoned'
                 ORDER BY version DESC) AS unreleased,
           (SELECT lora_rank FROM _versions WHERE probe IS NOT NULL ORDER BY version DESC LIMIT 1) AS lora_rank,
           (SELECT copied_at IS NOT NULL FROM _start) AS start_copied
    FROM _versions live, _experiment, _fleet WHERE live.state = 'live'
"""


@dataclass(frozen=True, kw_only=True)
class FleetState:
    live: int
    prefix: str
    """A version's name on the engines is this prefix and its number."""
    engines: str
    """JSON, as the leader last wrote it; empty if that was long ago."""
    leases: Sequence[str]
    """The other gateways' leases, as JSON."""
    unreleased: Sequence[tuple[int, VersionState]]
    """The versions past the live one, newest first, with their states."""
    lora_rank: int | None
    """None until a version has been trained."""
    start_copied: bool | None
    """Whether version 0 has the weights of `train.init_from` yet. None if it is the base model."""


class FleetSession:
    def __init__(self, connection: Connection, process_id: str) -> None:
        self._connection = connection
        self._process_id = process_id
        self._state: FleetState | None = None
        self._current_until = 0.0

    def forget_state(self, *_: object) -> None:
        """Make the next `read` ask Postgres. The session's own writes do not wait for their notifications."""
        self._current_until = 0.0

    async def read(self) -> FleetState:
        if self._state is None or time.monotonic() >= self._current_until or self._connection.is_closed():
            # Set before the statement, so that a change which is committed meanwhile is not missed.
            self._current_until = time.monotonic() + _REREAD_SECONDS
            (row,) = await self._connection.fetch(_READ, self._process_id, LEASE_SECONDS)
            unreleased = [(version, VersionState(state)) for version, state in row["unreleased"]]
            self._state = replace(FleetState(**row), unreleased=unreleased)
        return self._state

    async def renew_lease(self, versions: Sequence[int], lease: str) -> None:
        self.forget_state()
        await self._connection.execute(
            """INSERT INTO _leases VALUES ($1, $2, $3, now() + make_interval(secs => $4))
               ON CONFLICT (process_id) DO UPDATE
               SET versions = excluded.versions, claim = excluded.claim, expires_at = excluded.expires_at""",
            self._process_id,
            versions,
            lease,
            LEASE_SECONDS,
        )

    async def leave(self) -> None:
        """End the lease. The last gateway to leave also clears the engines' state, which nobody would keep current."""
        await self._connection.execute(
            "DELETE FROM _leases WHERE process_id = $1 OR expires_at < now()", self._process_id
        )
        await self._connection.execute("UPDATE _fleet SET engines = '{}' WHERE NOT EXISTS (SELECT FROM _leases)")

    async def try_to_lead(self) -> bool:
        """The lock is held until the session ends. Only its holder may call the methods below."""
        key = "hashtextextended('forgeway.fleet.' || current_schema(), 0)"
        return bool(await self._connection.fetchval(f"SELECT pg_try_advisory_lock({key})"))

    async def publish(self, engines: str, loaded: Sequence[int]) -> None:
        self.forget_state()
        await self._connection.execute(
            "UPDATE _fleet SET engines = $1, loaded = $2, written_at = now()", engines, loaded
        )

    async def mark(self, version: int, was: str, state: VersionState, problem: str) -> None:
        """Mark the version ready or failed, unless its state is no longer `was`."""
        self.forget_state()
        await self._connection.execute(MARK, version, was, state, problem)

    async def go_live(self, version: int, was: str) -> bool:
        """Make the version live, unless its state is no longer `was`, as after a rollback. Returns whether it did."""
        self.forget_state()
        async with self._connection.transaction():
            await self._connection.execute("SELECT FROM _experiment FOR UPDATE")  # the window's lock
            if await self._connection.fetchval("SELECT state FROM _versions WHERE version = $1", version) != was:
                return False
            await self._connection.execute(RETIRE_OLDER, version)
            await self._connection.execute(GO_LIVE, version)
        return True


class Fleet(Part):
    @asynccontextmanager
    async def session(self) -> AsyncIterator[FleetSession]:
        """It is never retried: the leader's lock ends with the connection, so the caller must start again."""
        # A session that is cut off gives up before Postgres frees its lock, although it may have been idle for a while.
        async with self._database.session(timeout=LEASE_SECONDS - _REREAD_SECONDS) as connection:
            # Without this timeout, a frozen gateway would keep the lock for ever.
            await connection.execute(f"SET idle_session_timeout = '{LEASE_SECONDS:g}s'")
            session = FleetSession(connection, self._context.process_id)
            await connection.add_listener(self._database.schema, session.forget_state)
            yield session
