"""The sweep, which expires episodes that are idle or past their deadline, so that the window never waits for ever.

Any number of gateways may run it at once. Most sweeps find nothing to do, so one statement first asks what is due.
"""

import logging

from ..db import Context, Part, Record, Transaction, retried, transactional
from .admission import OLDEST_GATHERED, Admission
from .clock import SWEPT_AT, Clock
from .gathering import gather_overdue
from .groups import close_if_done

log = logging.getLogger(__name__)

_GROUPS_PER_SWEEP = 500
_ROWS_PER_SWEEP = 5000
# A group is idle only when all its episodes are, so its open episodes expire together.
_EXPIRED_GROUPS = f"""
    SELECT id, deadline < {SWEPT_AT} AS overdue FROM _groups g
    WHERE state = 'open' AND (deadline < {SWEPT_AT} OR CAST({{expire_idle}} AS boolean) AND NOT EXISTS (
        SELECT FROM _episodes WHERE group_id = g.id AND active_at > {SWEPT_AT} - make_interval(secs => {{idle_seconds}})
    ))
"""
_NEXT_EXPIRED_GROUP = f"""
    {_EXPIRED_GROUPS.format(expire_idle=":expire_idle", idle_seconds=":idle_seconds")}
    LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
"""
# Each minimum is read from the end of an index. For EXISTS, the planner would expect a match and scan the table.
_DUE = f"""
    SELECT EXISTS ({_EXPIRED_GROUPS.format(expire_idle="$1", idle_seconds="$2")}) AS groups,
           (SELECT min(swept_at) FROM _episodes WHERE state = 'open' AND group_id IS NULL)
               < {SWEPT_AT} - make_interval(secs => $3)
               OR (SELECT min(expires_at) FROM _tips) < {SWEPT_AT} AS ungrouped,
           (SELECT min(finished_at) FROM _episodes WHERE gather_key IS NOT NULL)
               <= {SWEPT_AT} - make_interval(secs => $4) AS gathering,
           ({OLDEST_GATHERED}) IS NOT NULL AS enqueuing
"""


class Expiry(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._clock = Clock(context)

    async def sweep(self, *, expire_idle: bool = True) -> None:
        """Pass `expire_idle=False` just after an outage, when agents have had no way to show that they are active."""
        await self._clock.tick()
        due = await self._find_due(expire_idle)
        if due["groups"]:
            while await self._expire_one_group(expire_idle):
                pass
        if due["ungrouped"]:
            await self._expire_ungrouped()
        if due["gathering"]:
            for _ in range(_GROUPS_PER_SWEEP):
                if not await self._gather_one_group():
                    break
        if due["gathering"] or due["enqueuing"]:
            await Admission(self._context).enqueue_gathered()

    @retried
    async def _find_due(self, expire_idle: bool) -> Record:
        window = self._settings.window
        limits = window.lease_seconds, window.feedback_seconds, window.gather_seconds
        (due,) = await self._database.fetch(_DUE, expire_idle, *limits)
        return dict(due)

    @transactional
    async def _expire_one_group(self, tx: Transaction, expire_idle: bool) -> bool:
        window = self._settings.window
        group = await tx.first(_NEXT_EXPIRED_GROUP, idle_seconds=window.lease_seconds, expire_idle=expire_idle)
        if group is None:
            return False
        if group.overdue:
            why = f"its group was open for {window.deadline_seconds:g} s (window.deadline_seconds)"
        else:
            why = f"no call or heartbeat came for {window.lease_seconds:g} s (window.lease_seconds)"
        expired = await tx.run(
            """UPDATE _episodes SET state = 'expired', error = :why, finished_at = now()
               WHERE group_id = :id AND state = 'open'""",
            id=group.id,
            why=why,
        )
        await close_if_done(tx, group.id, self._settings)
        log.warning("%d episodes of %s expired: %s", expired, group.id, why)
        return True

    @transactional
    async def _expire_ungrouped(self, tx: Transaction) -> None:
        """Expire the episodes without a group whose reward never came, and delete old open replies."""
        seconds = self._settings.window.feedback_seconds
        await tx.run(
            f"""WITH due AS (
                   SELECT id, active_at < {SWEPT_AT} - make_interval(secs => :seconds) AS over FROM _episodes
                   WHERE state = 'open' AND group_id IS NULL
                     AND swept_at < {SWEPT_AT} - make_interval(secs => :seconds)
                   ORDER BY swept_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED
               )
               UPDATE _episodes e SET swept_at = active_at, state = CASE WHEN over THEN 'expired' ELSE state END,
                   error = CASE WHEN over THEN :why END, finished_at = CASE WHEN over THEN now() END
               FROM due WHERE e.id = due.id""",
            seconds=seconds,
            limit=_ROWS_PER_SWEEP,
            why=f"no reward came within {seconds:g} s of its last call (window.feedback_seconds)",
        )
        await tx.run(
            f"""DELETE FROM _tips WHERE call_id IN (
                   SELECT call_id FROM _tips WHERE expires_at < {SWEPT_AT}
                   ORDER BY expires_at LIMIT :limit FOR UPDATE SKIP LOCKED
               )""",
            limit=_ROWS_PER_SWEEP,
        )

    @transactional
    async def _gather_one_group(self, tx: Transaction) -> bool:
        return await gather_overdue(tx, self._settings)
