"""The engines as the rest of the gateway uses them, and the loop that syncs this gateway's view with Postgres.

While Postgres is down, calls are still routed by the state that was last read.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from forgeway.errors import ForgewayError
from forgeway.pool import FleetSession, Pool, Unavailable, is_pruned

from ..conversation import Refusal
from ..text import Codec
from .addresses import read_addresses
from .client import open_session
from .dispatch import Dispatch
from .leader import RENEW_SECONDS, Leader
from .records import EngineStatus, Lease, RouteNeed
from .state import FleetView

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
START_SECONDS = 3.0
"""How long a starting gateway waits for the first status of its engines."""
PINNED_SECONDS = 10.0
"""A pinned version stays leased this long after its last call, since the agent's next call is likely to follow."""


class Fleet:
    def __init__(self, pool: Pool, codec: Codec, route_need: RouteNeed = "none") -> None:
        self._settings = pool.settings.engine
        self._pool = pool
        self._codec = codec
        self._http = open_session()
        self._view = FleetView(self._settings, self._http, route_need)
        self._view.set_engines(read_addresses(self._settings))
        self._urls_file_problem: str | None = None
        self._always_drains = False

    @property
    def live_version(self) -> int:
        return self._view.live

    @property
    def ready(self) -> bool:
        """Whether calls can be served. This stays true during a weight swap, which only delays them."""
        return bool(self._view.serving(self._view.live)) or self._view.will_serve(self._view.live)

    @property
    def collects_routes(self) -> bool:
        """Whether routes are of use, and an engine gives them or may yet turn out to."""
        engines = self._view.engines.values()
        return self._view.route_need != "none" and any(engine.status.gives_routes is not False for engine in engines)

    def outage(self) -> str | None:
        """Why calls to the live version get no answer just now, if they get none. A weight swap counts too."""
        view = self._view
        if view.problem() or not view.serving(view.live, to_the_end=True):
            return view.explain(view.live)
        # A client may give up on a hung engine long before the engine is known to hang.
        silent = [engine.url for engine in view.serving(view.live) if engine.status.silent]
        return f"engine {silent[0]} had stopped sampling" if silent else None

    def report(self) -> dict[str, Any]:
        view = self._view
        return {
            "problem": view.problem(),
            "waiting_for": view.waiting_for(),
            "warnings": [text for text in (self._urls_file_problem, *view.warnings()) if text],
            "engines": view.describe_engines(),
        }

    async def context_limit(self) -> int:
        """The smallest context length among the engines. Waits until one of them has reported its own."""
        view, give_up = self._view, time.monotonic() + self._settings.wait_seconds
        while view.context_limit is None:
            if time.monotonic() >= give_up:
                raise Refusal(503, "engine_unavailable", view.explain(view.live))
            await view.next_update(give_up - time.monotonic())
        return view.context_limit

    @asynccontextmanager
    async def dispatch(self, version: int | None) -> AsyncIterator[Dispatch]:
        """Wait for an engine that serves the version, and keep a pinned version loaded. None is the live version."""
        view = self._view
        if version is not None:
            if not view.serving(version):
                await self._require_version(version)
            view.pinned_calls[version] += 1
        try:
            dispatch = Dispatch(view, version, self._codec.encode_text, self._pool.settings.model)
            await dispatch.wait_for_engines()
            yield dispatch
        finally:
            if version is not None:
                view.pinned_calls[version] -= 1
                view.pinned_until[version] = time.monotonic() + PINNED_SECONDS

    async def _require_version(self, number: int) -> None:
        version = await self._pool.versions.get(number)
        if version is None or is_pruned(version):
            why = "does not exist" if version is None else "has been pruned"
            message = f"version {number} {why}; the live one is {self.live_version}"
            raise Refusal(404, "model_not_found", message, param="model")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        view = self._view
        view.live = (await self._pool.versions.live()).version
        # A kept reply keeps its salt, so it would read the old version's KV from a shared cache, and write the new one's.
        # And release 0.1 promised its experiments that one version samples each call.
        self._always_drains = self._settings.shared_cache or await self._pool.experiment.is_from_0_1()
        tasks = [asyncio.create_task(self._run()), asyncio.create_task(self._watch_urls_file())]
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(START_SECONDS):
                    while any(engine.status.state == "starting" for engine in view.engines.values()):
                        await view.next_update(START_SECONDS)
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._http.close()
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(2), self._pool.fleet.session() as session:
                    await session.leave()

    async def _watch_urls_file(self) -> None:
        while self._settings.urls_file is not None:
            await asyncio.sleep(0.5)
            try:
                self._view.set_engines(await asyncio.to_thread(read_addresses, self._settings))
                self._urls_file_problem = None
            except ForgewayError as error:
                self._urls_file_problem = f"the engines stay as they were: {error}"

    async def _run(self) -> None:
        while True:
            try:
                async with self._pool.fleet.session() as session:
                    await self._sync(session)
            except Unavailable:
                pass
            except Exception:
                log.exception("the fleet's loop starts again after an unexpected error")
            await asyncio.sleep(0.5)

    async def _sync(self, session: FleetSession) -> None:
        """Write this gateway's lease, read the fleet's state, and act as the leader if the lock is free."""
        view, leader = self._view, None
        written, written_at = None, 0.0
        try:
            while True:
                view.wake.clear()
                lease = view.lease()
                # A change is written at once, except in the counts of calls, which are only a hint for routing.
                urgent = (lease.engines, lease.calls.keys(), lease.versions, lease.pinned, lease.waiting, lease.ready)
                if urgent != written or time.monotonic() - written_at > RENEW_SECONDS:
                    written, written_at = urgent, time.monotonic()
                    await session.renew_lease(lease.versions, msgspec.json.encode(lease).decode())
                    view.note_renewal(written_at)
                if leader is None and await session.try_to_lead():
                    leader = Leader(self._pool, self._codec, self._http, view.wake.set, drains=self._always_drains)
                state = await session.read()
                others = [msgspec.json.decode(text, type=Lease) for text in state.leases]
                view.update(state.live, msgspec.json.decode(state.engines, type=dict[str, EngineStatus]), others)
                if leader and await leader.tick(session, state, [*others, view.lease()]):
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await view.wake.wait()
        finally:
            if leader:
                await leader.stop()
