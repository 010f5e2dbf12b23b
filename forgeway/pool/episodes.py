"""Scoring episodes and calls, and keeping episodes alive. Repeating any of these changes nothing."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import Row

from .. import jsontext
from .db import Part, Record, Transaction, transactional
from .errors import Conflict, NotFound
from .faults import UNRECOVERED_FAULT
from .window.gathering import gather
from .window.groups import close_if_done

NO_CALLS = "it was scored but made no call; give the agent the episode's base_url and api_key"
# The episode that `:id` names, by its own id or a call's. Calls are looked up first: agents may name their episodes, and
# must not capture another's reward by naming one after its call.
EPISODE_ID = "coalesce((SELECT episode_id FROM _calls WHERE id = :id), :id)"
_FIND = f"SELECT id, state FROM _episodes WHERE id = {EPISODE_ID}"
_FIND_AND_LOCK_GROUP = f"""
    SELECT id, (SELECT true FROM _groups WHERE id = e.group_id FOR NO KEY UPDATE) FROM _episodes e WHERE id = {EPISODE_ID}
"""


class Episodes(Part):
    @transactional
    async def finish(
        self,
        tx: Transaction,
        any_id: str,
        *,
        reward: float | None = None,
        error: str | None = None,
        task: str | None = None,
        domain: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Record:
        """Finish an episode with a reward or an error. `any_id` is its own id, or that of one of its calls."""
        episode = await _lock(tx, any_id)
        if episode.state == "open":
            if episode.group_id is None:
                await tx.run(
                    "UPDATE _episodes SET task = :task, domain = :domain WHERE id = :id",
                    id=episode.id,
                    task=jsontext.storable(task or episode.task),
                    domain=jsontext.storable(domain or episode.domain),
                )
            episode = await self._close(tx, episode, reward, error, metadata or {})
        elif episode.state == "expired":
            raise Conflict(f"episode {episode.id} has expired: {episode.error}")
        elif episode.reward != reward:
            had = f"the error {episode.error!r}" if episode.reward is None else f"the reward {episode.reward}"
            raise Conflict(f"episode {episode.id} has already finished with {had}; an episode is scored once")
        counted = episode.reward if episode.state == "scored" else None
        return {"id": episode.id, "state": episode.state, "reward": counted, "error": episode.error}

    @transactional
    async def heartbeat(self, tx: Transaction, any_id: str) -> Record:
        episode = await _find(tx, any_id)
        await tx.run("UPDATE _episodes SET active_at = now() WHERE id = :id AND state = 'open'", id=episode.id)
        return {"id": episode.id, "state": episode.state}

    @transactional
    async def renew(self, tx: Transaction, episode_ids: Collection[str]) -> None:
        """Mark episodes with a call in flight as active. Locked rows are skipped, since their writer does the same."""
        await tx.run(
            """UPDATE _episodes SET active_at = now() WHERE id IN (
                   SELECT id FROM _episodes WHERE id = ANY(:ids) AND state = 'open' FOR NO KEY UPDATE SKIP LOCKED
               )""",
            ids=list(episode_ids),
        )

    @transactional
    async def reward_call(self, tx: Transaction, call_id: str, reward: float, name: str) -> None:
        values = {"id": call_id, "name": jsontext.storable(name)}
        if not await tx.value("SELECT EXISTS (SELECT FROM _calls WHERE id = :id)", id=jsontext.storable(call_id)):
            raise NotFound(f"there is no call {call_id!r}; use the `id` of a reply")
        episode = await _lock(tx, call_id)
        known = await tx.value("SELECT reward FROM _rewards WHERE call_id = :id AND name = :name", **values)
        if known is not None and known != reward:
            raise Conflict(f"call {call_id} already has {known} as its {name!r} reward; use another name")
        if known is None:
            if episode.state != "open":
                raise Conflict(f"episode {episode.id} is {episode.state}; reward its calls before you finish it")
            await tx.run("INSERT INTO _rewards VALUES (:id, :name, :reward)", reward=reward, **values)

    async def _close(
        self, tx: Transaction, episode: Row[Any], reward: float | None, error: str | None, metadata: Mapping[str, Any]
    ) -> Row[Any]:
        """Returns the episode as it then stands."""
        if episode.fault is not None:
            error = episode.fault if error is None else f"{episode.fault}. Its scorer reported: {error}"
        if error is None and episode.num_calls == 0:
            error = NO_CALLS
        closed = await tx.one(
            """UPDATE _episodes SET state = :state, reward = :reward, error = :error, metadata = metadata || :metadata,
                                    finished_at = clock_timestamp(), active_at = now()
               WHERE id = :id RETURNING id, state, reward, error, task, domain""",
            id=episode.id,
            state="scored" if error is None else "failed",
            reward=reward,
            error=error and jsontext.storable(error),
            metadata=jsontext.jsonb(dict(metadata)),
        )
        if episode.group_id is not None:
            await close_if_done(tx, episode.group_id, self._settings)
            return closed
        # Keep its open replies for a while, so that an agent that continues is told that its episode is over.
        # After that, the same conversation is taken to be another agent's.
        await tx.run(
            "UPDATE _tips SET expires_at = now() + make_interval(secs => :seconds) WHERE episode_id = :id",
            id=episode.id,
            seconds=self._settings.window.lease_seconds,
        )
        if error is None:
            peers = [closed.domain] if self._settings.reward.baseline == "domain" else [closed.domain, closed.task]
            key = hashlib.sha256(jsontext.dumps(peers)).digest()[:16]
            await gather(tx, episode.id, key, self._settings)
        return closed


async def _find(tx: Transaction, any_id: str, sql: str = _FIND) -> Row[Any]:
    episode = await tx.first(sql, id=jsontext.storable(any_id))
    if episode is None:
        raise NotFound(f"there is no episode or call {any_id!r}; use an episode's id or the `id` of one of its replies")
    return episode


async def _lock(tx: Transaction, any_id: str) -> Row[Any]:
    """Lock the episode, and its group first: when two episodes finish together, exactly one then closes the group."""
    found = await _find(tx, any_id, _FIND_AND_LOCK_GROUP)
    episode = await tx.first(
        f"""SELECT id, group_id, state, reward, error, num_calls, task, domain, {UNRECOVERED_FAULT} AS fault
            FROM _episodes WHERE id = :id FOR NO KEY UPDATE""",
        id=found.id,
    )
    if episode is None:
        raise NotFound(f"episode {found.id} was erased")
    return episode
