"""One gateway's copy of the fleet's state, and what its own calls are using. No I/O.

Calls read only this copy, so routing never waits for Postgres. `Fleet` keeps it up to date.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from msgspec.structs import replace

from forgeway.pool import LEASE_SECONDS
from forgeway.settings import EngineSettings

from .client import EngineClient
from .grammar import GrammarVerdict
from .probes import NO_ROUTES
from .records import EngineStatus, Lease, Role, RouteNeed, SwapNotice
from .routing import Load, Router
from .swaps.spans import SpanTracker

STALL_SECONDS = 20.0
"""Calls on an engine that has been down this long are ended, even though their connections are still open."""
FAILURES_TO_REPORT = 3


@dataclass
class Engine:
    """One engine, as this gateway's calls see it."""

    url: str
    client: EngineClient
    role: Role
    listed: bool = True
    """False once it has left the list of engines. It then gets no new calls, and is forgotten when its last one ends."""
    status: EngineStatus = field(default_factory=EngineStatus)
    load: Load = field(default_factory=Load)
    grammar: GrammarVerdict = field(default_factory=GrammarVerdict)
    failures: int = 0
    """How many of this gateway's calls in a row it has failed."""
    last_failure: str = ""
    backoff_until: float = 0.0
    last_up_at: float = field(default_factory=time.monotonic)
    waiting_since: float = 0.0
    """When the wait that its status names began."""
    parts_received: int = 0
    pending_reads: set[asyncio.Task[Any]] = field(default_factory=set)
    """The tasks that are waiting for its bytes."""
    trackers: set[SpanTracker] = field(default_factory=set)
    """One for each reply that it is sampling."""

    def complied_notice(self) -> SwapNotice | None:
        """The notice of a swap, once no call of this gateway's stands in its way."""
        notice = self.status.swap
        if notice is None:
            return None
        kept = 0 if notice.stage == "draining" else sum(tracker.can_be_kept for tracker in self.trackers)
        return notice if kept == self.load.calls else None

    def end_reads(self) -> None:
        """A task knows that it was cancelled from here by no longer being in the set."""
        while self.pending_reads:
            self.pending_reads.pop().cancel()

    def record_failure(self, text: str) -> None:
        self.failures += 1
        self.last_failure = f"engine {self.url} {text}; see its log"
        self.backoff_until = time.monotonic() + min(0.1 * 2 ** min(self.failures, 7), 10)

    def is_in_doubt(self, now: float) -> bool:
        return self.backoff_until > now or self.status.silent

    def problem(self, version: int) -> str | None:
        failure = self.last_failure if self.failures >= FAILURES_TO_REPORT else None
        return self.status.problem or self.status.refused.get(version) or failure

    def waiting_for(self) -> str | None:
        if self.status.waiting_for:
            return f"{self.status.waiting_for} ({time.monotonic() - self.waiting_since:.0f} s so far)"
        return f"engine {self.url} to answer its first probes" if self.status.state == "starting" else None


class FleetView:
    def __init__(self, settings: EngineSettings, http: aiohttp.ClientSession, route_need: RouteNeed) -> None:
        self.settings = settings
        self.route_need = route_need
        self._http = http
        self.engines: dict[str, Engine] = {}
        self.router = Router(shared_cache=settings.shared_cache)
        self.live = 0
        self.context_limit: int | None = None
        self.running: Counter[int] = Counter()
        """The requests on engines, by version."""
        self.waiting: Counter[int | None] = Counter()
        """The calls that wait for an engine, by version; None is the live one."""
        self.pinned_calls: Counter[int] = Counter()
        """The calls in flight that asked for a version by number."""
        self.pinned_until: dict[int, float] = {}
        """When each such version leaves the lease, once its last call has ended."""
        self.wake = asyncio.Event()
        """Set it to have the lease written and the fleet's state read at once."""
        self._updated = asyncio.Event()
        self._leased_since = self._leased_until = 0.0

    def set_engines(self, roles: Mapping[str, Role]) -> None:
        for url, role in roles.items():
            if url not in self.engines:
                self.engines[url] = Engine(url, EngineClient(url, self._http, self.settings), role)
            self.engines[url].role = role
        for url, engine in list(self.engines.items()):
            engine.listed = url in roles
            if not engine.listed and not engine.load.calls:
                del self.engines[url]

    def update(self, live: int, statuses: Mapping[str, EngineStatus], others: Sequence[Lease]) -> None:
        """Take in what the leader has published, and the other gateways' leases."""
        changed = live != self.live
        self.live, now = live, time.monotonic()
        for url, engine in self.engines.items():
            status = self._judged_by_routes(url, statuses.get(url) or EngineStatus())
            changed |= status != engine.status
            if status.waiting_for != engine.status.waiting_for:
                engine.waiting_since = now
            if status.state != engine.status.state:
                engine.failures, engine.backoff_until = 0, 0.0
            if status.swap != engine.status.swap:
                self.wake.set()  # The leader waits for the answer.
            if status != engine.status:
                for tracker in engine.trackers:
                    tracker.observe(status)
            if status.state in ("starting", "down") and engine.grammar.is_known:  # It may come back with other flags.
                engine.grammar = GrammarVerdict()
            engine.status = status
            engine.load.other_gateways = sum(lease.calls.get(url, 0) for lease in others)
            if status.state != "down":
                engine.last_up_at = now
            elif status.silent or now - engine.last_up_at > STALL_SECONDS:
                engine.end_reads()
        limits = [engine.status.context_limit for engine in self._listed() if engine.status.context_limit]
        self.context_limit = min(limits, default=self.context_limit)
        if changed:
            self._updated.set()
            self._updated = asyncio.Event()

    def _judged_by_routes(self, url: str, status: EngineStatus) -> EngineStatus:
        """An engine that lacks routes gets a warning if they are wanted, and no calls if they are required."""
        if status.gives_routes or self.route_need == "none":
            return status
        lack = None if status.gives_routes is None else f"engine {url} {NO_ROUTES}"
        if self.route_need == "required":
            return replace(status, serves={}, problem=status.problem or lack)
        if lack:
            return replace(status, warnings=[*status.warnings, f"training goes on without routing replay: {lack}"])
        return status

    async def next_update(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._updated.wait()

    def lease(self) -> Lease:
        now = time.monotonic()
        self.pinned_until = {version: until for version, until in self.pinned_until.items() if until > now}
        # A Counter's unary plus drops the keys whose count is 0.
        self.running, self.waiting, self.pinned_calls = +self.running, +self.waiting, +self.pinned_calls
        pinned = {*self.pinned_until, *self.pinned_calls}
        return Lease(
            engines={url: engine.role for url, engine in self.engines.items()},
            calls={url: one.load.calls for url, one in self.engines.items() if one.load.calls or one.status.serves},
            versions=sorted({self.live, *self.running, *pinned}),
            pinned=sorted(pinned),
            waiting=list(self.waiting),
            parts_received={url: engine.parts_received for url, engine in self.engines.items()},
            ready={url: notice for url, engine in self.engines.items() if (notice := engine.complied_notice())},
        )

    def note_renewal(self, sent_at: float) -> None:
        """The lease was written, by a statement that was sent at this time."""
        if (now := time.monotonic()) >= self._leased_until:
            self._leased_since = now
        self._leased_until = sent_at + LEASE_SECONDS

    def has_lease_since(self, moment: float) -> bool:
        """If not, the leader may have swapped an engine's weights without waiting for this gateway to know of it."""
        return self._leased_since <= moment and time.monotonic() < self._leased_until

    def serving(self, version: int, *, to_the_end: bool = False) -> list[Engine]:
        """With `to_the_end`, only the engines on which a call that starts now may keep that version."""
        engines = [engine for engine in self.engines.values() if engine.listed and version in engine.status.serves]
        return [engine for engine in engines if engine.status.swap is None] if to_the_end else engines

    def refusal(self, version: int) -> str | None:
        """Why the version cannot be loaded, once every engine that is not down has refused it."""
        reasons = [engine.status.refused.get(version) for engine in self._listed() if engine.status.state != "down"]
        return reasons[0] if reasons and all(reasons) else None

    def will_serve(self, version: int) -> bool:
        """Whether a call only has to wait for a swap, or for its turn on an engine that holds other full weights."""
        statuses = [engine.status for engine in self._listed() if version not in engine.status.refused]
        swapping = any(status.state == "swapping" for status in statuses)
        return swapping or any(served.label for status in statuses for served in status.serves.values())

    def problem(self) -> str | None:
        """The fault that keeps calls to the live version from being served, if one does. A normal wait is none."""
        serving = self.serving(self.live)
        if any(engine.failures < FAILURES_TO_REPORT for engine in serving):
            return None
        return None if not serving and self.will_serve(self.live) else self._fault(self.live)

    def waiting_for(self) -> str | None:
        """The step on an engine that holds calls up, as words that complete "waiting for …"."""
        versions = [self.live if version is None else version for version in (None, *+self.waiting)]
        if all(self.serving(version, to_the_end=True) for version in versions):
            return None
        return next(filter(None, (engine.waiting_for() for engine in self._listed())), None)

    def explain(self, version: int) -> str:
        """Why no engine serves the version."""
        wait = self.waiting_for() or f"an engine to load version {version}"
        return self._fault(version) or f"the gateway is waiting for {wait}"

    def _fault(self, version: int) -> str | None:
        if not self._listed():
            return "no engine is listed; add one to engine.urls_file"
        return next(filter(None, (engine.problem(version) for engine in self._listed())), None)

    def warnings(self) -> list[str]:
        problem = self.problem()
        found = [text for engine in self._listed() for text in (engine.problem(self.live), *engine.status.warnings)]
        for engine in self._listed():
            refused = engine.status.refused.items()
            found += [f"version {version} is not served: {why}" for version, why in refused if version > self.live]
            if other := engine.grammar.problem:
                found.append(f"calls under a JSON schema are not trained on: engine {engine.url} {other}")
        return [text for text in dict.fromkeys(found) if text and text != problem]

    def describe_engines(self) -> list[dict[str, Any]]:
        return [
            {
                "url": url,
                "role": engine.role,
                "state": engine.status.state if engine.listed else "leaving",
                "versions": sorted(engine.status.serves),
                "calls": engine.load.calls,
                "context_limit": engine.status.context_limit,
                "waiting_for": engine.waiting_for(),
            }
            for url, engine in self.engines.items()
        ]

    def _listed(self) -> list[Engine]:
        return [engine for engine in self.engines.values() if engine.listed]
