"""A gateway's periodic tasks: keep its calls' episodes alive, expire idle ones, follow erasures, drop spent routes, and
log stalls.

A task that fails is logged and runs again. An outage of the database is not counted as an agent's idleness.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from forgeway.pool import RESERVATION_SECONDS, Pool, Unavailable

from .call.serve import CallServer
from .engines import Fleet

log = logging.getLogger(__name__)

SWEEP_SECONDS = 0.5
ERASURE_SECONDS = 1.0
ROUTES_SECONDS = 2.0
WATCH_SECONDS = 10.0
STALL_SECONDS = 40.0


class BackgroundTasks:
    def __init__(self, pool: Pool, fleet: Fleet, server: CallServer) -> None:
        self._pool = pool
        self._fleet = fleet
        self._server = server
        self._reached_at = self._reachable_since = self._progressed_at = time.monotonic()
        self._progress: object = None
        self._erasures: int | None = None
        self._logged: set[str] = set()

    @property
    def database_answers(self) -> bool:
        return time.monotonic() - self._reached_at < 5

    def report(self) -> dict[str, Any]:
        window = self._pool.settings.window
        report = {**self._fleet.report(), "window": {"capacity": window.capacity, "fraction": window.fraction}}
        dropped = [f"the hosted tool {name!r} is left out of prompts" for name in sorted(self._server.dropped_tools)]
        warnings = [*report["warnings"], *dropped, *self._server.grader.warnings()]
        return {**report, "warnings": warnings, "calls": len(self._server.in_flight)}

    async def run(self) -> None:
        renewal = min(self._pool.settings.window.lease_seconds, RESERVATION_SECONDS) / 3
        await asyncio.gather(
            self._every(SWEEP_SECONDS, self._sweep),
            self._every(SWEEP_SECONDS, self._server.faults.note_deaths),
            self._every(renewal, self._renew),
            self._every(WATCH_SECONDS, self._log_stalls),
            self._every(ERASURE_SECONDS, self._follow_erasures),
            self._every(ROUTES_SECONDS, self._pool.routes.drop_spent),
            self._every(WATCH_SECONDS, self._log_silent_database),
        )

    async def _every(self, seconds: float, task: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await task()
            except Unavailable as error:
                self._log_once(str(error))
            except Exception:
                log.exception("a background task failed, and will be tried again")
            await asyncio.sleep(seconds)

    async def _sweep(self) -> None:
        if not self.database_answers:
            self._reachable_since = time.monotonic()
        # After an outage, give agents time to call again before their episodes expire as idle.
        grace = min(self._pool.settings.window.lease_seconds, 60)
        await self._pool.sweep(expire_idle=time.monotonic() - self._reachable_since > grace)
        self._reached_at = time.monotonic()

    async def _renew(self) -> None:
        if episode_ids := list(set(self._server.in_flight.values())):
            await self._pool.episodes.renew(episode_ids)
            await self._pool.open_replies.renew(episode_ids)

    async def _follow_erasures(self) -> None:
        erasures = await self._pool.erasure.count()
        if erasures != self._erasures:
            self._erasures = erasures
            self._server.clear_caches()

    async def _log_silent_database(self) -> None:
        """A Postgres that is frozen or cut off gives no error: the other tasks just wait for it."""
        if (silent := time.monotonic() - self._reached_at) > WATCH_SECONDS:
            self._log_once(
                f"the database at {self._pool.address} has not answered for {silent:.0f} s; calls wait for it"
            )

    async def _log_stalls(self) -> None:
        status = await self._pool.status()
        progress = status["step"], status["version"], status["head"]
        if progress != self._progress:
            self._progress, self._progressed_at = progress, time.monotonic()
            self._logged.intersection_update(map(_without_digits, status["warnings"]))
        for warning in status["warnings"]:
            self._log_once(warning)
        if time.monotonic() - self._progressed_at < STALL_SECONDS:
            return
        if any(process.get("problem") for process in status["processes"]):
            self._log_once(f"training has stalled: {status['waiting_for']}")  # It is then a whole sentence.
        else:
            # Long episodes, steps and loads are normal. A trainer that is missing is not.
            has_trainer = any(process["role"] == "trainer" for process in status["processes"])
            level = logging.INFO if has_trainer else logging.WARNING
            self._log_once(f"training waits for {status['waiting_for']}", level)

    def _log_once(self, text: str, level: int = logging.WARNING) -> None:
        gist = _without_digits(text)
        if gist not in self._logged:
            self._logged.add(gist)
            log.log(level, "%s", text)


def _without_digits(text: str) -> str:
    """Warnings that differ only in their figures are logged once."""
    return "".join(character for character in text if not character.isdigit())
