"""Bringing one engine to the state that the leader wants: healthy, probed, and holding the wanted versions.

A version is reported as served only after its logprobs on this engine have matched the trainer's. Before its first
adapter, the engine must also apply that version's canary. After an outage, everything known about the engine is
discarded and it is probed again: it may have restarted and lost its weights.

Every wait on the engine has a limit, and is named in its status. No check of its health waits for its core, which a load
of weights can keep busy for minutes.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from forgeway.pool import FleetState
from forgeway.settings import Settings
from forgeway.types import Probe, Version
from forgeway.up.children import has_parent

from ..text import Codec
from . import probes
from .client import LOAD_SECONDS, EngineClient, EngineError
from .records import EngineState, EngineStatus, Lease, ServedVersion, SwapNotice
from .swaps import weight_swap
from .swaps.weight_swap import LABEL_PREFIX, LoadFailed, PauseMode
from .watchdog import Watchdog

log = logging.getLogger(__name__)

NO_VERSION = -1
"""Stands for the base model in an experiment whose version 0 has other weights. It is never served."""
CHECK_SECONDS = 1.0
PROBE_SECONDS = 5.0
"""The base model is served after this long, even if the probes have not been answered."""
DRAIN_SECONDS = 1800.0
RETRY_SECONDS = {"adapter": 5.0, "full": 120.0}
"""A refused version is tried again after this long. With full weights each try takes the engine out of service."""
_POLL_SECONDS = 0.02


class _Restarted(Exception):
    pass


class EngineReconciler:
    def __init__(
        self, client: EngineClient, settings: Settings, codec: Codec, changed: Callable[[], None], *, drains: bool
    ) -> None:
        self._drains = drains
        self._client = client
        self._settings = settings
        self._codec = codec
        self._changed = changed
        self._wake = asyncio.Event()
        self._wanted: dict[int, Version] = {}
        self._live = 0
        self._prefix = ""
        self._full_weights = False
        self._starts_from_base = True
        self._problem: str | None = None
        self._waiting_for: str | None = None
        self.watchdog = Watchdog(client, settings.engine.hang_seconds, self._is_built_in)
        """It outlives a reset: an engine that hangs must not get calls again merely because it has reconnected."""
        self._may_be_loading = True
        """True until it answers, and again after a refused connection. A loading engine listens, but is silent."""
        self.inherited: EngineStatus | None = None
        """The status that the previous leader published. It stands until this one has checked the engine."""
        self.leases: Sequence[Lease] = ()
        self._reset()

    def _reset(self) -> None:
        self._base: probes.ModelCard | None = None
        self._probe_results: probes.ProbeResults | None = None
        self._loaded: set[str] = set()
        """The names of all the adapters on the engine, verified or not."""
        self._adapters: dict[int, Version] = {}
        """The adapters that have been verified."""
        self._passed_canary = False
        self._refused: dict[int, tuple[str, float]] = {}
        """For each version that failed to load: the reason, and when it may be tried again."""
        self._label: str | None = None
        self._trial_label: str | None = None
        self._notice: SwapNotice | None = None
        self._previous_probe: Probe | None = None
        self._draft: str | None = None
        self._draft_problem: str | None = None
        self._connected_at = self.swapped_at = time.monotonic()
        self.weights: int | None = None
        """The version of its full weights; None if they are unknown or unverified."""
        self.swapping_to: Version | None = None

    def want(self, versions: dict[int, Version], state: FleetState, *, full: bool) -> None:
        if (versions.keys(), state.live, full) != (self._wanted.keys(), self._live, self._full_weights):
            self._wake.set()
        self._wanted, self._live, self._prefix, self._full_weights = versions, state.live, state.prefix, full
        self._starts_from_base = state.start_copied is None

    def swap_to(self, version: Version, *, keep_replies: bool) -> None:
        """With `keep_replies`, running replies go on with the new weights, if the engine can say from which token."""
        labels_tokens = self._probe_results is not None and self._probe_results.has_generate_route
        # A swap that fails makes unstreamed replies start again, so one that outlasts the pause between tries would
        # never end.
        is_retry = version.version in self._refused
        keeps = keep_replies and labels_tokens and self.weights is not None and not (self._drains or is_retry)
        self._notice = SwapNotice(weight_swap.new_trial_label(), "closing" if keeps else "draining")
        self.swapping_to, self.inherited = version, None
        self._wake.set()

    def may_try(self, version: int) -> bool:
        return version not in self._refused or time.monotonic() > self._refused[version][1]

    def allow_retry(self, version: int) -> None:
        self._refused.pop(version, None)
        self._wake.set()

    @property
    def full_version(self) -> int | None:
        """The version that its full weights are, as in `weights`, or `NO_VERSION`."""
        holds_base = self.weights == 0 and not str(self._label).startswith(LABEL_PREFIX)
        return NO_VERSION if holds_base and not self._starts_from_base else self.weights

    @property
    def probed(self) -> bool:
        """Whether no probe is outstanding. An engine without usable weights is probed only once it has some."""
        return self._base is not None and (self._probe_results is not None or self.weights is None)

    def status(self) -> EngineStatus:
        waiting_for = self._waiting_for and self._about_engine(self._waiting_for)
        if self._base is not None and (hang := self.watchdog.problem):
            return EngineStatus(state="down", problem=self._about_engine(hang), waiting_for=waiting_for, silent=True)
        if self.inherited is not None:
            return self.inherited
        if self._base is None:
            state: EngineState = "down" if self._problem or waiting_for else "starting"
            return EngineStatus(state=state, problem=self._problem, waiting_for=waiting_for)
        if not self.probed and time.monotonic() - self._connected_at < PROBE_SECONDS:
            return EngineStatus()
        found = self._probe_results or probes.ProbeResults()
        warnings = [*found.faults, *found.warnings, self._draft_problem]
        if self._full_weights and self._probe_results and not (found.has_generate_route or self._drains):
            warnings.append(weight_swap.NO_GENERATE_ROUTE)
        # Adapters need the base model's weights under them.
        foreign = self.weights != 0 and not self._full_weights
        needs_weights = self._full_weights and self.weights is None and self.may_try(self._live)
        closed = self._notice is not None and self._notice.stage != "closing"
        return EngineStatus(
            state="swapping" if self.swapping_to or needs_weights else "up",
            serves={} if closed or foreign else self._serves(self._base.id),
            swap=self._notice,
            refused={version: problem for version, (problem, _) in self._refused.items()},
            context_limit=self._base.max_model_len or probes.ASSUMED_LIMIT,
            logprobs=found.logprobs,
            has_generate_route=found.has_generate_route,
            gives_routes=found.gives_routes if self._probe_results else None,
            problem=self._about_engine("holds another experiment's weights; restart it") if foreign else None,
            warnings=[self._about_engine(text) for text in warnings if text],
            waiting_for=waiting_for,
            silent=self.watchdog.silent,
        )

    def _serves(self, base: str) -> dict[int, ServedVersion]:
        """A version with no probe has not been trained, so the base model serves it."""
        models = {} if self.full_version is None or self.full_version == NO_VERSION else {self.full_version: base}
        if self.weights is not None and not self._full_weights:
            models |= {number: base for number, version in self._wanted.items() if version.probe is None}
            models |= {number: version.name for number, version in self._adapters.items() if number in self._wanted}
        label = self._label if self._full_weights else None
        return {
            number: ServedVersion(model, f"salt-{self._prefix}{number}", label, self._trial_label)
            for number, model in models.items()
        }

    def held_versions(self) -> set[int]:
        return {*self._adapters, *([self.swapping_to.version] if self.swapping_to else [])}

    async def run(self) -> None:
        while True:
            pause = 0.0
            try:
                base = await self._connect()
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._check_health(base))
                    tasks.create_task(self._check_label())
                    # A request to an engine that has no weights would crash it.
                    tasks.create_task(self.watchdog.watch(base.id, may_probe=lambda: self.weights is not None))
                    tasks.create_task(self._reconcile(base))
            except* _Restarted:
                log.warning("%s", self._about_engine("has restarted"))
            except* EngineError as errors:
                pause = 0.25
                self._report_down(errors.exceptions[0])
            except* Exception:
                pause = CHECK_SECONDS
                log.exception("%s", self._about_engine("is checked again after an unexpected error"))
            self._reset()
            self.inherited = None
            self._changed()
            await asyncio.sleep(pause)

    def _is_built_in(self) -> bool:
        return self._probe_results is not None and self._probe_results.built_in

    def _report_down(self, error: Exception) -> None:
        self._may_be_loading |= isinstance(error, EngineError) and error.unsent
        # The stack that runs this gateway also starts the built-in engine, and starts it again after a crash.
        if self._may_be_loading and self._settings.engine.built_in and has_parent.is_set():
            if self._waiting_for is None:
                log.info("%s", self._about_engine("is starting; it answers once it has loaded the model"))
            self._problem, self._waiting_for = None, "to start and load the model"
            return
        problem = self._about_engine(probes.explain_outage(error, self._settings.engine))
        if self._problem is None:
            log.warning("%s", problem)
        self._problem = problem

    async def _connect(self) -> probes.ModelCard:
        base, self._loaded = await probes.read_models(self._client, self._settings.model)
        self._label = label = await self._client.weight_label()
        if not str(label).startswith(LABEL_PREFIX):
            self.weights = 0
        elif (number := str(label).removeprefix(LABEL_PREFIX + self._prefix)).isdecimal():
            self.weights = int(number)
        if self._full_weights and self.weights is not None and await self._client.optional("/is_paused", "is_paused"):
            await self._client.post("/resume")  # The previous leader died just as it began a swap.
        if self._problem or self._waiting_for:
            log.info("%s", self._about_engine("answers"))
        self._base, self._connected_at = base, time.monotonic()
        self._problem = self._waiting_for = None
        self._may_be_loading = False
        return base

    async def _check_health(self, base: probes.ModelCard) -> None:
        """Raise `_Restarted` once the engine has lost an adapter or changed its model."""
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            before = self._adapter_names()  # Loads go on while the request is in flight.
            card, loaded = await probes.read_models(self._client, self._settings.model)
            lost = (before & self._adapter_names()) - loaded
            if lost or (card.id, card.max_model_len) != (base.id, base.max_model_len):
                raise _Restarted
            self._wake.set()

    async def _check_label(self) -> None:
        """Raise `_Restarted` once the label of the engine's weights has changed by itself."""
        while self._label is not None:
            await asyncio.sleep(CHECK_SECONDS)
            swapped_at = self.swapped_at  # A whole swap may pass while the request is in flight.
            label = await self._client.weight_label(seconds=LOAD_SECONDS)
            if label != self._label and not self.swapping_to and swapped_at == self.swapped_at:
                raise _Restarted

    async def _reconcile(self, base: probes.ModelCard) -> None:
        while True:
            self._wake.clear()
            if self._probe_results is None and self.weights is not None:
                await self._probe(base)
            if self.swapping_to:
                await self._swap_full_weights(base, self.swapping_to)
            elif not self._full_weights and self.weights == 0:
                await self._sync_adapters(base)
            self.inherited = None
            self._refused = {n: why for n, why in self._refused.items() if n in self._wanted or not self.may_try(n)}
            self._changed()
            await self._sync_draft()
            await self._wake.wait()

    async def _probe(self, base: probes.ModelCard) -> None:
        with self._wait("to answer its first probes"):
            self._probe_results = await probes.run_all(self._client, base, self._codec, self._settings.model)
        for text in (*self._probe_results.faults, *self._probe_results.warnings):
            log.warning("%s", self._about_engine(text))

    async def _sync_adapters(self, base: probes.ModelCard) -> None:
        """Load and verify the wanted adapters, the live one first. Then unload this experiment's other adapters."""
        for number, version in sorted(self._wanted.items(), key=lambda item: item[0] != self._live):
            if version.probe is None or number in self._adapters or not self.may_try(number):
                continue
            try:
                self._require_no_fault(version)
                if version.probe.canary_logprobs and not self._passed_canary:
                    with self._wait(f"to apply the canary adapter of version {number}"):
                        await weight_swap.verify_canary(self._client, base, version)
                    self._passed_canary = True
                with self._wait(f"to load version {number}"):
                    await weight_swap.load_adapter(self._client, version)
                self._loaded.add(version.name)
                await self._verify(base, version)
            except LoadFailed as failure:
                self._record_failure(number, failure, "adapter")
            else:
                self._adapters[number] = version
                self._refused.pop(number, None)
            self._changed()
        self._adapters = {number: version for number, version in self._adapters.items() if number in self._wanted}
        for name in self._loaded - self._adapter_names():
            if name.startswith(self._prefix):
                with self._wait(f"to unload the adapter {name}"):
                    await weight_swap.unload_adapter(self._client, name)
                self._loaded.discard(name)

    async def _swap_full_weights(self, base: probes.ModelCard, version: Version) -> None:
        """Pause the engine, replace its weights, verify them, and only then give them the version's label."""
        assert self._notice is not None
        trial_label, mode = self._notice.label, None
        try:
            if self._label is None:
                raise LoadFailed(weight_swap.NO_SWAP_ROUTES)
            self._require_no_fault(version)
            mode = await self._make_way(version)
            if self.watchdog.problem:  # It could not be paused, and the other engines' swaps would wait for it.
                self.swapping_to = self._notice = None
                return
            self.weights, self._label = None, trial_label
            with self._wait(f"to load version {version.version}"):
                await self._pause(mode)
                await weight_swap.replace_weights(self._client, version.path or base.root or base.id, trial_label)
            await self._verify(base, version)
            if self._probe_results is None:
                await self._probe(base)
            self._require_no_fault(version)
            await weight_swap.set_label(self._client, LABEL_PREFIX + version.name)
        except LoadFailed as failure:
            if mode == "keep":  # The gateways send these replies on in new requests, from their last good token.
                with suppress(LoadFailed):
                    await self._pause("abort")
            self._record_failure(version.version, failure, "full")
        else:
            self.weights, self._label, self._trial_label = version.version, LABEL_PREFIX + version.name, trial_label
            self._previous_probe = version.probe
            self._refused.pop(version.version, None)
        self.swapping_to, self._notice, self.swapped_at = None, None, time.monotonic()

    async def _make_way(self, version: Version) -> PauseMode:
        """Wait until no call stands in the way of the swap, and return what the pause must do with the others."""
        assert self._notice is not None
        if self.weights is None:  # Whatever it holds was left by a swap that failed, or whose leader died.
            return "abort"
        give_up, minutes = time.monotonic() + DRAIN_SECONDS, DRAIN_SECONDS / 60
        keeps = self._notice.stage == "closing"
        calls = "the calls that must stay on one version" if keeps else "its calls"
        with self._wait(f"to drain for version {version.version}; {calls} get {minutes:g} minutes to end"):
            ready = await self._gateways_comply(self._notice, give_up)
            if keeps:
                await self._until_core_answers()
                self._notice = SwapNotice(self._notice.label, "pausing")
                self._changed()
                ready = await self._gateways_comply(self._notice, give_up)
        if ready:
            return "keep" if keeps else "wait"
        log.warning("%s", self._about_engine(f"has not drained in {minutes:g} minutes, so its calls are aborted"))
        return "abort"

    async def _gateways_comply(self, notice: SwapNotice, give_up: float) -> bool:
        """False if the time runs out. The status of an engine that hangs has no notice, so that ends the wait too."""
        while not self.watchdog.problem and any(lease.holds_up(self._client.url, notice) for lease in self.leases):
            if time.monotonic() >= give_up:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def _until_core_answers(self) -> None:
        """Or until the watchdog finds that it hangs. A drain would show that too, but replies that are kept do not."""
        answer = asyncio.create_task(self._client.weight_label(seconds=LOAD_SECONDS))
        try:
            while not answer.done() and not self.watchdog.problem:
                await asyncio.wait([answer], timeout=_POLL_SECONDS)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()

    async def _pause(self, mode: PauseMode) -> None:
        # Salts keep the versions apart anyway, and clearing a shared cache would empty it for the other engines too.
        clear_cache = not self._settings.engine.shared_cache
        await weight_swap.pause(self._client, mode, clear_cache=clear_cache, seconds=self.watchdog.hang_seconds)

    async def _sync_draft(self) -> None:
        """Load the live version's draft model for speculative decoding, once for each version."""
        live = self._wanted.get(self._live)
        if live is None or live.path in (None, self._draft) or self._live not in self.status().serves:
            return
        self._draft, folder = live.path, Path(str(live.path), "draft")
        # A gateway may lack the weights folder or the trainer's settings, so either one is evidence of a draft.
        has_draft = bool(self._settings.train.draft_model) or await asyncio.to_thread(os.path.isdir, folder)
        if not has_draft or self._is_built_in():
            return
        try:
            with self._wait(f"to load the draft of version {live.version}"):
                await weight_swap.load_draft(self._client, folder)
            self._draft_problem = None
        except LoadFailed as failure:
            if self._draft_problem is None:
                log.warning("%s", self._about_engine(str(failure)))
            self._draft_problem = str(failure)

    async def _verify(self, base: probes.ModelCard, version: Version) -> None:
        tolerance = self._settings.engine.probe_tolerance
        with self._wait(f"to score the probe of version {version.version}"):
            await weight_swap.verify(self._client, base, version, tolerance=tolerance, earlier=self._previous_probe)

    @contextmanager
    def _wait(self, what: str) -> Iterator[None]:
        """Name the wait in the engine's status. `what` completes "waiting for engine URL …"."""
        self._waiting_for = what
        try:
            yield
        finally:
            self._waiting_for = None

    def _adapter_names(self) -> set[str]:
        return {version.name for version in self._adapters.values()}

    def _require_no_fault(self, version: Version) -> None:
        """An engine with a fault that would spoil training may serve the base model, but no trained version."""
        if version.probe is not None and self._probe_results and self._probe_results.faults:
            raise LoadFailed(self._probe_results.faults[0])

    def _record_failure(self, version: int, failure: LoadFailed, kind: str) -> None:
        problem = self._about_engine(str(failure))
        if version not in self._refused:
            log.error("version %d is not served: %s", version, problem)
        self._refused[version] = problem, time.monotonic() + RETRY_SECONDS[kind]

    def _about_engine(self, text: str) -> str:
        return f"engine {self._client.url} {text}"
