"""Faults: calls that failed through no doing of the policy's, such as a 5xx or the refusal of an image.

An episode with a fault that no later call made good is never scored. A call that succeeds writes nothing here: which
faults were made good is worked out once, when the episode finishes.
"""

import time
from dataclasses import dataclass, field

from .. import jsontext
from .db import Part, retried


@dataclass(frozen=True, kw_only=True)
class Fault:
    episode_id: str
    model: str | None
    """None if the request was refused before it was read."""
    error: str
    authorized: bool
    """Whether the caller is known to own the episode. If not, it can fail only a named one, which any agent may call."""
    upstream: bool = False
    """Whether `model` names an upstream."""
    at: float = field(default_factory=time.monotonic)


# The latest fault of the episode `_episodes` that was not made good, or null. Only a call that began after a fault makes
# it good. A judge's or a simulated user's call says nothing about the agent, so it counts only for its own model's faults.
# Nor does the agent's call say anything about an upstream.
UNRECOVERED_FAULT = """(
    SELECT f.error FROM _faults f WHERE f.episode_id = _episodes.id AND NOT EXISTS (
        SELECT FROM _calls c WHERE c.episode_id = f.episode_id AND c.created_at > f.created_at AND c.delivered
            AND (c.model = f.model OR NOT f.upstream
                 AND coalesce(c.excluded, '') NOT IN ('pinned', 'other_model', 'upstream', 'engine_error'))
    ) ORDER BY f.created_at DESC LIMIT 1
)"""
_ADD = """
    INSERT INTO _faults (episode_id, model, error, created_at, upstream)
    SELECT id, $2, $3, now() - make_interval(secs => $4), $6 FROM _episodes
    WHERE id = $1 AND state = 'open' AND (origin = 'named' OR $5) FOR KEY SHARE
    RETURNING $7::int
"""
# It is dated as the call that asked for the tool, so that any later call makes it good.
_ADD_TO_THOSE_RUNNING_TOOLS = """
    INSERT INTO _faults (episode_id, model, error, created_at)
    SELECT e.id, c.model, $1, c.created_at FROM _episodes e JOIN _calls c ON c.id = e.last_call_id
    WHERE e.state = 'open' AND c.finish_reason = 'tool_calls'
      AND c.created_at < now() - make_interval(secs => $2) AND e.active_at > now() - make_interval(secs => $2 + $3)
    FOR KEY SHARE OF e
"""


class Faults(Part):
    @retried
    async def add(self, fault: Fault) -> None:
        """It is dated by when it happened, since an outage of Postgres may have delayed it until after the retry."""
        model, error = fault.model and jsontext.storable(fault.model), jsontext.storable(fault.error)
        age = time.monotonic() - fault.at
        await self._database.fetch_batched(_ADD, fault.episode_id, model, error, age, fault.authorized, fault.upstream)

    @retried
    async def add_to_those_running_tools(self, error: str, *, at: float) -> None:
        """For each episode that was active at that time, and had yet to send a tool's result. `at` is as in `Fault`."""
        age, idle_seconds = time.monotonic() - at, self._settings.window.lease_seconds
        await self._database.fetch(_ADD_TO_THOSE_RUNNING_TOOLS, error, age, idle_seconds)
