"""The trainer's side of the window: claiming finished groups until they make a batch.

Only Postgres records which groups are claimed, so every method can be repeated after a lost connection.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Row

from ...advantages import drop_reason
from ...types import Group, Version
from ..db import Part, Transaction, retried, transactional
from ..errors import Unavailable
from ..experiment import at_step_limit, last_step, lock_window_as_trainer
from ..versions import FROM_ABANDONED, newest_version
from . import rules
from .groups import drop_group, load_group
from .queue import count_unpublished, read_queue

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
ATTEMPTS = 3
"""A group whose batch has failed this often is trained alone, and dropped if it fails as often again."""

Fill = Literal["full", "waiting", "drained"]
"""How far a batch has filled. A drained batch is short but not empty, and no other group is on its way."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    groups: Sequence[Group]
    step: int
    """The number of the step that will train on it."""
    parent: Version
    """The weights that the update must start from. After a rollback, they are not the ones that the trainer last saved."""
    lags: Sequence[int]
    """Each group's staleness, in steps."""


class Window(Part):
    async def take(self, size: int) -> Batch:
        """Wait for `size` groups, or for fewer once no group has been on its way for `train.flush_seconds`."""
        drained_since = time.monotonic()
        while True:
            fill = await self._fill(size)
            if fill != "drained":
                drained_since = time.monotonic()
            flush = fill == "drained" and time.monotonic() - drained_since >= self._settings.train.flush_seconds
            if (fill == "full" or flush) and (batch := await self._load_batch()):
                return batch
            await asyncio.sleep(POLL_SECONDS)

    async def claim_ahead(self, batch: Batch, size: int) -> Sequence[Group] | None:
        """The groups that `take` will return once `batch` is committed. None if there are too few, or in an outage."""
        with suppress(Unavailable):
            async with self._database.transaction() as tx:
                # The version that is being saved is unpublished too, so the staleness bound leaves room for no other.
                if await count_unpublished(tx):
                    return None
                await self._claim(tx, len(batch.groups) + size, ahead=True)
                ahead = [group.id for group in await _claimed(tx) if group.claimed_ahead]
            if len(ahead) == size:
                return await self._load_groups(ahead)
        return None

    @transactional
    async def release(self, tx: Transaction, batch: Batch, *, failed: bool = False) -> None:
        """Return an untrained batch to the queue. The attempt counts against its groups only if it `failed`."""
        await lock_window_as_trainer(tx, self._context.trainer_epoch)
        await unclaim(tx, batch, failed=failed)

    async def release_before_exit(self, batch: Batch) -> None:
        """Like `release`, but it does not wait for Postgres. If it fails, the next trainer releases the batch."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(2), self._database.transaction() as tx:
                await lock_window_as_trainer(tx, self._context.trainer_epoch)
                await unclaim(tx, batch)

    @transactional
    async def _fill(self, tx: Transaction, size: int) -> Fill:
        return await self._claim(tx, size)

    async def _claim(self, tx: Transaction, size: int, *, ahead: bool = False) -> Fill:
        """Claim groups, as far as the rules allow, until `size` are claimed. A group that keeps failing stays alone."""
        await lock_window_as_trainer(tx, self._context.trainer_epoch)
        if await at_step_limit(tx):
            return "waiting"
        width = rules.width(self._settings.window.capacity, self._settings.window.fraction)
        claimed = list(await _claimed(tx))
        if not ahead and any(group.claimed_ahead for group in claimed):
            await tx.run("UPDATE _groups SET claimed_ahead = false WHERE split = 'train' AND state = 'claimed'")
        while len(claimed) < size and all(group.attempts < ATTEMPTS for group in claimed):
            queue = await read_queue(tx)
            position = rules.next_claim(queue, width)
            if position is None:
                return "drained" if claimed and rules.may_flush(queue) else "waiting"
            # The window bounds the staleness only of groups that were sampled after they got their position.
            group = await tx.one(
                "SELECT id, attempts, gathered OR requeued AS unbounded FROM _groups WHERE position = :p", p=position
            )
            if group.attempts >= 2 * ATTEMPTS:
                log.error("dropped %s: the step fails on it", group.id)
                await drop_group(tx, group.id, "failed_step")
            elif group.unbounded and await staleness(tx, group.id) > self._settings.window.max_lag:
                await drop_group(tx, group.id, "stale")
            elif await tx.value(f"SELECT {FROM_ABANDONED} FROM _groups g WHERE id = :id", id=group.id):
                await drop_group(tx, group.id, "abandoned")
            elif group.attempts >= ATTEMPTS and claimed:
                break
            else:
                await tx.run(
                    "UPDATE _groups SET state = 'claimed', claimed_ahead = :ahead WHERE id = :id",
                    id=group.id,
                    ahead=ahead,
                )
                claimed.append(group)
        return "full"

    @retried
    async def _load_batch(self) -> Batch | None:
        """The claimed groups as a batch. None if the engines are too far behind, or if a group had to be dropped."""
        async with self._database.transaction() as tx:
            if not rules.may_step(await count_unpublished(tx)):
                return None
            parent = await newest_version(tx, self._settings.weights_dir)
            claimed = [group.id for group in await _claimed(tx)]
        groups = await self._load_groups(claimed)
        async with self._database.transaction() as tx:
            return await self._begin_attempt(tx, groups, parent)

    async def _load_groups(self, group_ids: Sequence[str]) -> list[Group]:
        """Without the window's lock: the tokens can take minutes, and admission must not wait for them."""
        async with self._database.long_transaction() as tx:
            return [await load_group(tx, group_id) for group_id in group_ids]

    async def _begin_attempt(self, tx: Transaction, groups: Sequence[Group], parent: Version) -> Batch | None:
        await lock_window_as_trainer(tx, self._context.trainer_epoch)
        # An erasure, or reward settings that differ from the gateway's, may have left a group with no learning signal.
        reward, distills = self._settings.reward, self._settings.distills
        reasons = {group.id: drop_reason(group, reward, distills=distills) for group in groups}
        for group_id, reason in reasons.items():
            if reason:
                await drop_group(tx, group_id, reason)
        if not groups or any(reasons.values()):
            return None
        await tx.run("UPDATE _groups SET attempts = attempts + 1 WHERE id = ANY(:ids)", ids=list(reasons))
        lags = [await staleness(tx, group.id) for group in groups]
        return Batch(groups=groups, step=await last_step(tx) + 1, parent=parent, lags=lags)


async def unclaim(tx: Transaction, batch: Batch, *, failed: bool = False) -> None:
    await tx.run(
        "UPDATE _groups SET state = 'finished', attempts = attempts - :refund WHERE id = ANY(:ids) AND state = 'claimed'",
        ids=[group.id for group in batch.groups],
        refund=0 if failed else 1,
    )


async def _claimed(tx: Transaction) -> Sequence[Row[Any]]:
    return await tx.all(
        "SELECT id, attempts, claimed_ahead FROM _groups WHERE split = 'train' AND state = 'claimed' ORDER BY position"
    )


async def staleness(tx: Transaction, group_id: str) -> int:
    """How many steps have been taken since the oldest version that the group sampled from."""
    lag: int | None = await tx.value(
        """SELECT (SELECT coalesce(max(step), 0) FROM _steps) - step FROM _versions WHERE version = (
               SELECT min(c.version) FROM _episodes e JOIN _calls c ON c.episode_id = e.id
               WHERE e.group_id = :id AND e.state = 'scored' AND c.excluded IS NULL AND c.delivered
           )""",
        id=group_id,
    )
    return lag or 0
