"""How groups get their position in the queue, which happens only under the window's lock and while it has room.

A group is either opened by a client, or gathered from scored episodes that came without one. When both kinds are waiting
for room, they take turns.
"""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from ... import jsontext
from ...ids import new_id
from ..db import Part, Record, Transaction, transactional
from ..errors import Conflict, NotFound
from ..experiment import lock_window
from ..runs import scorer_digest
from . import rules
from .queue import read_queue, take_position

OLDEST_GATHERED = """
    SELECT id FROM _groups WHERE split = 'train' AND state = 'finished' AND position IS NULL
    ORDER BY position, created_at LIMIT 1
"""


@dataclass(frozen=True, kw_only=True)
class GroupRequest:
    task: str
    size: int
    domain: str = "default"
    split: str = "train"
    version: int | None = None
    max_calls: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    task_row: dict[str, Any] | None = None
    scorer: str | None = None
    """A token that every reward for the group must come with."""

    def digest(self) -> bytes:
        """A field that release 0.1.0 lacked counts only if it is set, so that the digests it stored still match."""
        added = ("task_row", "scorer")
        return _digest({name: value for name, value in vars(self).items() if value is not None or name not in added})


class Admission(Part):
    @transactional
    async def find(self, tx: Transaction, request: GroupRequest, idempotency_key: str) -> str | None:
        """The id of the group that was opened under this key."""
        return await _find(tx, request, idempotency_key)

    @transactional
    async def admit(self, tx: Transaction, request: GroupRequest, idempotency_key: str | None = None) -> str | None:
        """The new group's id, or None while the window is full."""
        await lock_window(tx)
        if idempotency_key and (known := await _find(tx, request, idempotency_key)):
            return known
        if request.split == "eval":
            return await self._open(tx, request, idempotency_key, position=None)
        if await tx.value("SELECT copied_at IS NULL FROM _start"):  # no call can be served yet
            return None
        if not await tx.value("SELECT gathered_last FROM _experiment"):
            await self._enqueue_oldest_gathered(tx)
        if not rules.may_admit(await read_queue(tx), self._settings.window.capacity):
            await tx.run("UPDATE _experiment SET admission_wanted_until = now() + interval '2 seconds'")
            return None
        return await self._open(tx, request, idempotency_key, await take_position(tx, gathered=False))

    @transactional
    async def enqueue_gathered(self, tx: Transaction) -> None:
        """Give positions to gathered groups. While a client is waiting to open a group, it gets every second position."""
        if await tx.value(OLDEST_GATHERED) is None:
            return
        await lock_window(tx)
        while await tx.value("SELECT NOT gathered_last OR admission_wanted_until < now() FROM _experiment"):
            if not await self._enqueue_oldest_gathered(tx):
                return

    @transactional
    async def describe(self, tx: Transaction, group_id: str) -> Record:
        group = await tx.first(
            "SELECT id, position, state, drop_reason, version FROM _groups WHERE id = :id", id=group_id
        )
        if group is None:
            raise NotFound(f"there is no group {group_id!r}; use the id that POST /api/groups returned")
        episodes = await tx.records(
            """SELECT id, e.state, e.reward, e.error, e.num_calls,
                      (SELECT excluded FROM calls WHERE id = own.last_call_id) AS last_call_excluded,
                      (SELECT max(c.id) FROM calls c WHERE c.episode_id = e.id AND c.excluded IS NULL) AS last_trained_call
               FROM episodes e JOIN _episodes own USING (id) WHERE e.group_id = :id ORDER BY id""",
            id=group_id,
        )
        return {**group._asdict(), "episodes": episodes}

    async def _enqueue_oldest_gathered(self, tx: Transaction) -> bool:
        group_id = await tx.value(OLDEST_GATHERED)
        if group_id is None or not rules.may_admit(await read_queue(tx), self._settings.window.capacity):
            return False
        position = await take_position(tx, gathered=True)
        await tx.run("UPDATE _groups SET position = :position WHERE id = :id", id=group_id, position=position)
        return True

    async def _open(self, tx: Transaction, request: GroupRequest, key: str | None, position: int | None) -> str:
        group_id = new_id("group")
        await tx.run(
            """WITH opened AS (
                   INSERT INTO _groups (id, position, task, domain, split, state, version, idempotency_key,
                                        request_digest, metadata, task_row, scorer, deadline)
                   VALUES (:id, :position, :task, :domain, :split, 'open', :version, :key, :digest, :metadata,
                           :task_row, :scorer, now() + make_interval(secs => :deadline))
                   RETURNING *
               )
               INSERT INTO _episodes (id, group_id, origin, task, domain, split, calls_left, metadata)
               SELECT episode, id, 'group', task, domain, split, :max_calls, metadata
               FROM opened, unnest(CAST(:episodes AS text[])) AS episode""",
            id=group_id,
            position=position,
            task=jsontext.storable(request.task),
            domain=jsontext.storable(request.domain),
            split=request.split,
            version=await _version_to_evaluate(tx, request.version) if request.split == "eval" else None,
            key=_digest(key) if key else None,
            digest=request.digest(),
            metadata=jsontext.jsonb(request.metadata),
            task_row=None if request.task_row is None else jsontext.jsonb(request.task_row),
            scorer=scorer_digest(request.scorer) if request.scorer else None,
            deadline=self._settings.window.deadline_seconds,
            max_calls=request.max_calls,
            episodes=[new_id("ep") for _ in range(request.size)],
        )
        return group_id


async def _find(tx: Transaction, request: GroupRequest, key: str) -> str | None:
    known = await tx.first("SELECT id, request_digest FROM _groups WHERE idempotency_key = :key", key=_digest(key))
    if known and known.request_digest != request.digest():
        raise Conflict("this Idempotency-Key was used with another body; use a new key for a new group")
    return known.id if known else None


async def _version_to_evaluate(tx: Transaction, version: int | None) -> int:
    if version is None:
        return int(await tx.value("SELECT version FROM _versions WHERE state = 'live'"))
    if not await tx.value("SELECT probe IS NULL OR path IS NOT NULL FROM _versions WHERE version = :v", v=version):
        raise NotFound(f'version {version} does not exist or was pruned; see `forgeway sql "TABLE versions"`')
    return version


def _digest(value: object) -> bytes:
    return hashlib.sha256(jsontext.dumps(value, sort_keys=True)).digest()[:16]
