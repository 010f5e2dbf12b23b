"""Releasing versions. Only the gateway that holds the fleet's lock runs this.

A version goes live only after engines have loaded and verified it. Every version in a gateway's lease stays loaded.
With full weights, only one engine is swapped at a time.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence

import aiohttp
import msgspec
from msgspec.structs import replace

from forgeway.pool import FleetSession, FleetState, Pool, VersionState, is_pruned
from forgeway.types import Version

from ..text import Codec
from .client import EngineClient
from .reconciler import EngineReconciler
from .records import EngineStatus, Lease, Role
from .swaps import swap_order
from .swaps.swap_order import Release

log = logging.getLogger(__name__)

RENEW_SECONDS = 1.0
GRACE_SECONDS = 0.5
"""A version stays loaded this long after its last lease: a gateway that has just read it as live is about to lease it."""
STRAGGLER_SECONDS = 10.0
"""Once one engine has an adapter, the others are waited for this long. A late one gets no calls until it has it."""
_AWAITING_START = "the trainer to copy the weights of train.init_from"


class Leader:
    def __init__(
        self, pool: Pool, codec: Codec, http: aiohttp.ClientSession, changed: Callable[[], None], *, drains: bool
    ) -> None:
        """With `drains`, no reply ever goes on through a swap of full weights."""
        self._drains = drains
        self._settings = pool.settings
        self._pool = pool
        self._codec = codec
        self._http = http
        self._changed = changed
        self._reconcilers: dict[str, EngineReconciler] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wanted: dict[int, Version] = {}
        self._wanted_until: dict[int, float] = {}
        self._release: Release | None = None
        self._last_unserved_at = 0.0
        self._published_at = 0.0
        self._full_weights = False
        self._start_copied: bool | None = None

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def tick(self, session: FleetSession, state: FleetState, leases: Sequence[Lease]) -> bool:
        """Move the fleet towards what is wanted, without waiting for any engine. Return whether its state changed."""
        automatic = self._settings.gateway.promote == "auto"
        self._full_weights = not (self._settings.train.lora_rank if state.lora_rank is None else state.lora_rank)
        roles = {url: role for lease in leases for url, role in lease.engines.items()}
        release = swap_order.next_release(state.unreleased, automatic=automatic)
        promoted = release is not None and release.state == VersionState.PROMOTED
        leased = {version for lease in leases for version in lease.versions}
        if state.start_copied != self._start_copied:  # version 0 is no longer what was read before
            self._start_copied, self._wanted, self._wanted_until = state.start_copied, {}, {}
        if self._start_copied is not False:
            await self._read_versions({state.live, release.version if release else state.live, *leased})

        self._update_reconcilers(roles, state)
        for url, reconciler in self._reconcilers.items():
            reconciler.want(self._wanted, state, full=self._full_weights)
            reconciler.leases = leases
            reconciler.watchdog.observe(
                calls=sum(lease.calls.get(url, 0) for lease in leases),
                parts_received=sum(lease.parts_received.get(url, 0) for lease in leases),
            )
            if release and promoted and release != self._release:
                reconciler.allow_retry(release.version)
        if release != self._release:
            self._release, self._last_unserved_at = release, time.monotonic()

        statuses = self._statuses()
        engines = msgspec.json.encode(statuses).decode()
        if engines != state.engines or time.monotonic() - self._published_at > RENEW_SECONDS:
            held = {version for reconciler in self._reconcilers.values() for version in reconciler.held_versions()}
            await session.publish(engines, sorted({*self._wanted, *held}))
            self._published_at = time.monotonic()

        copies = 1  # One engine is enough to verify a version that is not to go live yet.
        for_agents = {state.live}
        if release:
            running = [status for status in statuses.values() if status.state in ("up", "swapping")]
            if goes_live := automatic or promoted:
                for_agents.add(release.version)
                able = sum(release.version not in status.refused for status in running)
                copies = swap_order.quorum(able) if self._full_weights else able
            if await self._advance_release(session, release, running, copies, goes_live):
                return True
        if self._full_weights:
            self._start_next_swap(state.live, copies, for_agents, leases, roles)
        return engines != state.engines

    def _statuses(self) -> dict[str, EngineStatus]:
        # A version can be pruned after a gateway has checked it and before it is leased. Its calls must not wait forever.
        pruned = dict.fromkeys(self._wanted_until.keys() - self._wanted.keys(), "its folder has been pruned")
        statuses = {url: reconciler.status() for url, reconciler in self._reconcilers.items()}
        if self._start_copied is False:
            return {url: replace(status, serves={}, waiting_for=_AWAITING_START) for url, status in statuses.items()}
        return {url: replace(status, refused=status.refused | pruned) for url, status in statuses.items()}

    async def _read_versions(self, numbers: set[int]) -> None:
        now = time.monotonic()
        self._wanted_until = {number: until for number, until in self._wanted_until.items() if until > now}
        self._wanted_until |= dict.fromkeys(numbers, now + GRACE_SECONDS)
        found = [self._wanted.get(number) or await self._pool.versions.get(number) for number in self._wanted_until]
        self._wanted = {version.version: version for version in found if version and not is_pruned(version)}

    def _update_reconcilers(self, roles: Mapping[str, Role], state: FleetState) -> None:
        for url in self._reconcilers.keys() - roles.keys():
            if not self._reconcilers[url].swapping_to:  # An engine must not be left paused.
                del self._reconcilers[url]
                self._tasks.pop(url).cancel()
        for url in sorted(roles.keys() - self._reconcilers.keys()):
            client = EngineClient(url, self._http, self._settings.engine)
            reconciler = EngineReconciler(client, self._settings, self._codec, self._changed, drains=self._drains)
            self._reconcilers[url] = reconciler
            last = msgspec.json.decode(state.engines, type=dict[str, EngineStatus]).get(url)
            reconciler.inherited = last if last and last.state == "up" else None
            self._tasks[url] = asyncio.create_task(reconciler.run())

    async def _advance_release(
        self, session: FleetSession, release: Release, running: Sequence[EngineStatus], copies: int, goes_live: bool
    ) -> bool:
        """Mark the version failed, ready or live once the engines show which it is. Return whether they did."""
        version, state = release
        holders = sum(version in status.serves for status in running)
        if not holders:
            self._last_unserved_at = time.monotonic()
            all_refused = running and all(version in status.refused for status in running)
            if state == VersionState.FAILED or not all_refused:
                return False
            await session.mark(version, state, VersionState.FAILED, running[0].refused[version])
            return True
        if holders < copies and (self._full_weights or time.monotonic() - self._last_unserved_at < STRAGGLER_SECONDS):
            return False
        if not goes_live:
            await session.mark(version, state, VersionState.READY, f"it waits for `forgeway promote {version}`")
            log.info("version %d is ready; `forgeway promote %d` serves it", version, version)
        elif await session.go_live(version, state):
            log.info("version %d is live", version)
        return True

    def _start_next_swap(
        self, live: int, copies: int, for_agents: set[int], leases: Sequence[Lease], roles: Mapping[str, Role]
    ) -> None:
        """`copies` is how many engines the next release needs. Other things being equal, decoders are swapped first.

        Replies may go on only with the versions `for_agents`: never with a pinned one, or one that awaits approval.
        """
        if any(reconciler.swapping_to for reconciler in self._reconcilers.values()):
            return
        engines = [
            swap_order.EngineWeights(
                url=url,
                version=reconciler.full_version,
                seconds_held=time.monotonic() - reconciler.swapped_at,
                refuses={version for version in self._wanted if not reconciler.may_try(version)},
            )
            for url, reconciler in sorted(self._reconcilers.items(), key=lambda item: roles.get(item[0]) == "prefill")
            if reconciler.probed and not reconciler.watchdog.problem
        ]
        pinned = {version for lease in leases for version in lease.pinned}
        waiting = {live if version is None else version for lease in leases for version in lease.waiting}
        waiting &= self._wanted.keys()
        release = self._release and (self._release.version, copies)
        swap = swap_order.next_swap(engines, live=live, release=release, pinned=pinned, waiting=sorted(waiting))
        if swap and swap.version in self._wanted:
            self._reconcilers[swap.url].swap_to(self._wanted[swap.version], keep_replies=swap.version in for_agents)
            self._changed()
