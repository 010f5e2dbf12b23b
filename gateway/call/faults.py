"""Noting on an episode that one of its calls failed through no doing of the policy's.

A fault is committed before its client gets the error, so whoever scores the episode afterwards finds it. If Postgres is
down, the client gets its error anyway, and this gateway finishes no episode until the fault is written.

A gateway that is killed can note nothing. The others that share its home, and its successor, do so from its journal, before
they finish any episode.
"""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from forgeway.pool import Fault, NewEpisode, Pool, Unavailable

from ..conversation import Refusal
from .journal import DeadJournal, Journal

log = logging.getLogger(__name__)

WAIT_SECONDS = 15.0
"""How long a client or a scorer waits for a fault to be written."""
RETRY_SECONDS = 600.0

# The policy runs into these limits by what it does. If they failed its episode, it would never learn to keep them.
_POLICYS_LIMITS = ("context_length_exceeded", "request_too_large", "too_deep", "episode_budget_spent")
# These requests are no calls of an open episode. Codex, for one, tries a WebSocket before it posts.
_NO_CALLS = ("method_not_allowed", "invalid_api_key", "episode_not_found", "episode_finished")
_KILLED_IN_CALL = "a gateway was killed during one of its calls, and no later call succeeded"
_KILLED_BEFORE_RESULT = "a gateway was killed while the agent ran a tool, and no later call succeeded"


def is_fault(refusal: Refusal) -> bool:
    """Whether a call was refused for something that the policy cannot have caused."""
    if refusal.code == "invalid_request":
        # The history holds the policy's own replies. Every other field is set by the agent's program.
        return not (refusal.param or "").startswith(("messages", "input"))
    return refusal.code not in _POLICYS_LIMITS + _NO_CALLS


class FaultLog:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool.retrying(RETRY_SECONDS)
        self._writes: set[asyncio.Task[None]] = set()
        self._dead: set[Path] = set()
        self.journal = Journal(pool.settings.home / "calls" / pool.settings.experiment)

    async def note(self, fault: Fault, new_episode: NewEpisode | None = None) -> None:
        """`new_episode` is for a fault in an episode's first call, when the episode may not be stored yet."""

        async def write() -> None:
            if new_episode is not None:
                await self._pool.calls.add_episode(fault.episode_id, new_episode)
            await self._pool.faults.add(fault)

        await self._write(write())

    async def note_policy_asked(self, episode_id: str) -> None:
        """A call for `policy` that failed still shows that the episode's other names are not the agent's."""
        await self._write(self._pool.calls.exclude_other_models(episode_id))

    async def note_deaths(self) -> None:
        """Start to write the faults of the gateways that have died since the last look."""
        for dead in self.journal.of_the_dead():
            if dead.path not in self._dead:
                self._dead.add(dead.path)
                log.warning(
                    "a gateway was killed; episodes with a call in it, which fail unless they go on: %d",
                    len(dead.calls),
                )
                self._start(self._write_death(dead))

    async def _write_death(self, dead: DeadJournal) -> None:
        await self._pool.faults.add_to_those_running_tools(_KILLED_BEFORE_RESULT, at=dead.alive_at)
        faults = [
            Fault(episode_id=episode_id, model=None, error=_KILLED_IN_CALL, authorized=authorized, at=dead.alive_at)
            for authorized, episode_id in dead.calls
        ]
        await asyncio.gather(*map(self._pool.faults.add, faults))
        with suppress(OSError):
            dead.path.unlink()

    async def all_written(self) -> None:
        """Wait for the faults that have happened so far."""
        await self.note_deaths()
        if self._writes:
            _, unwritten = await asyncio.wait(self._writes, timeout=WAIT_SECONDS)
            if unwritten:
                raise Unavailable("the gateway cannot reach its database to note a failed call; try again shortly")

    async def close(self) -> None:
        for write in self._writes:
            write.cancel()
        await asyncio.gather(*self._writes, return_exceptions=True)
        self.journal.close()

    async def _write(self, statements: Coroutine[Any, Any, None]) -> None:
        await asyncio.wait([self._start(statements)], timeout=WAIT_SECONDS)

    def _start(self, statements: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        write = asyncio.create_task(statements)
        self._writes.add(write)
        write.add_done_callback(self._forget)
        return write

    def _forget(self, write: asyncio.Task[None]) -> None:
        self._writes.discard(write)
        if not write.cancelled() and (error := write.exception()):
            log.error("a failed call could not be noted, so its episode may be scored for it: %s", error)
