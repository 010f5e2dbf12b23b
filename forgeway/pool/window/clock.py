"""The clock by which episodes expire, and what is done when the database's own clock jumps.

Invariant: time that never passed counts against nobody. Expiry goes by `SWEPT_AT`, which passes a jump only in the
transaction that moves every running timer along with it. So among many gateways, one handles each jump.
"""

import logging
import time

from ..db import Context, Part, Transaction, retried
from ..experiment import lock_window
from ..fleet import LEASE_SECONDS

log = logging.getLogger(__name__)

SWEPT_AT = "(SELECT swept_at FROM _clock)"
_JUMP_SECONDS = 1.0

_JUMP = "make_interval(secs => :jump)"
_UNDER_WAY = "(state = 'open' OR gather_key IS NOT NULL)"


def _timer(column: str, latest: str = SWEPT_AT) -> str:
    """It gains the time of a jump ahead. `latest` keeps a timer that was set after the jump, or a jump back, in bounds."""
    return f"{column} = least({column} + greatest({_JUMP}, '0'), {latest})"


def _move_history(table: str) -> str:
    """The times of an episode's calls and faults give its duration, and tell which faults were made good."""
    return f"""UPDATE {table} SET created_at = created_at + {_JUMP}
               WHERE episode_id IN (SELECT id FROM _episodes WHERE {_UNDER_WAY})
                 AND ({_JUMP} < '0' OR created_at < {SWEPT_AT} - {_JUMP} / 2)"""


class Clock(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._ticked_at: float | None = None

    @retried
    async def tick(self) -> None:
        started = time.monotonic()
        if self._ticked_at is None or not await self._advance_by_at_most(started - self._ticked_at + _JUMP_SECONDS):
            await self._advance_past_any_jump()
        self._ticked_at = started

    async def _advance_by_at_most(self, seconds: float) -> bool:
        """The usual tick, which needs no transaction. It does nothing if the clock has gone back or further ahead."""
        advanced = await self._database.fetch(
            """UPDATE _clock SET swept_at = now()
               WHERE now() BETWEEN swept_at AND swept_at + make_interval(secs => $1) RETURNING true""",
            seconds,
        )
        return bool(advanced)

    async def _advance_past_any_jump(self) -> None:
        async with self._database.transaction() as tx:
            gap = await tx.value(
                """UPDATE _clock SET swept_at = clock_timestamp() FROM (SELECT swept_at FROM _clock FOR UPDATE) before
                   RETURNING extract(epoch FROM _clock.swept_at - before.swept_at)::float8"""
            )
            # The latest sweep is no older than our own. At our first, Forgeway may have been stopped for any time.
            longest = max(gap, 0) if self._ticked_at is None else time.monotonic() - self._ticked_at
            # This errs towards the past, so that what is moved still comes before what happens next.
            jump = gap - longest
            if gap < 0 or jump > _JUMP_SECONDS:
                log.warning("the database's clock has jumped by %+.0f s; deadlines and leases move with it", jump)
                await self._move_timers(tx, jump)

    async def _move_timers(self, tx: Transaction, jump: float) -> None:
        await lock_window(tx)
        latest_deadline = f"{SWEPT_AT} + make_interval(secs => :deadline)"
        latest_lease = f"{SWEPT_AT} + interval '{LEASE_SECONDS} seconds'"
        for statement in (
            "UPDATE _experiment SET admission_wanted_until = DEFAULT",
            f"UPDATE _groups SET {_timer('deadline', latest_deadline)} WHERE state = 'open' AND deadline IS NOT NULL",
            f"UPDATE _episodes SET {_timer('active_at')}, {_timer('swept_at')} WHERE state = 'open'",
            f"UPDATE _episodes SET {_timer('finished_at')} WHERE gather_key IS NOT NULL",
            _move_history("_calls"),
            _move_history("_faults"),
            f"UPDATE _tips SET expires_at = expires_at + greatest({_JUMP}, '0'), {_timer('claimed_until', latest_lease)}",
            f"UPDATE _leases SET {_timer('expires_at', latest_lease)}",
            f"UPDATE _fleet SET {_timer('written_at')}",
            f"UPDATE _processes SET {_timer('seen_at')}",
            f"UPDATE _run_locks SET {_timer('renewed_at')}",
        ):
            await tx.run(statement, jump=jump, deadline=self._settings.window.deadline_seconds)
