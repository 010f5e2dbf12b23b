"""Noting on an episode that one of its calls failed through no doing of the policy's.

A fault is committed before its client gets the error, so whoever scores the episode afterwards finds it. If Postgres is
down, the client gets its error anyway, and this gateway finishes no episode until the fault is written.
"""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from forgeway.pool import Fault, NewEpisode, Pool, Unavailable

from ..conversation import Refusal

log = logging.getLogger(__name__)

WAIT_SECONDS = 15.0
"""How long a client or a scorer waits for a fault to be written."""
RETRY_SECONDS = 600.0

# The policy runs into these limits by what it does. If they failed its episode, it would never learn to keep them.
_POLICYS_LIMITS = ("context_length_exceeded", "request_too_large", "too_deep", "episode_budget_spent")
# These requests are no calls of an open episode. Codex, for one, tries a WebSocket before it posts.
_NO_CALLS = ("method_not_allowed", "invalid_api_key", "episode_not_found", "episode_finished")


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

    async def all_written(self) -> None:
        """Wait for the faults that have been noted so far."""
        if self._writes:
            _, unwritten = await asyncio.wait(self._writes, timeout=WAIT_SECONDS)
            if unwritten:
                raise Unavailable("the gateway cannot reach its database to note a failed call; try again shortly")

    async def close(self) -> None:
        for write in self._writes:
            write.cancel()
        await asyncio.gather(*self._writes, return_exceptions=True)

    async def _write(self, statements: Coroutine[Any, Any, None]) -> None:
        write = asyncio.create_task(statements)
        self._writes.add(write)
        write.add_done_callback(self._forget)
        await asyncio.wait([write], timeout=WAIT_SECONDS)

    def _forget(self, write: asyncio.Task[None]) -> None:
        self._writes.discard(write)
        if not write.cancelled() and (error := write.exception()):
            log.error("a failed call could not be noted, so its episode may be scored for it: %s", error)
