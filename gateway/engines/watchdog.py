"""Finding an engine whose core has stopped while its HTTP server goes on answering `/health`, as vLLM's does.

An engine is hung only if a one-token probe goes unanswered *and* it shows no other sign of work. An overloaded engine
leaves the probe in its queue too, but its calls get tokens, or its metrics move.

The verdict cancels nothing, and ends with the next sign of work. So a load that merely blocks the core still completes.
"""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress

from .client import COMPLETIONS, LOAD_SECONDS, BadResponse, EngineClient, EngineError
from .probes import probe_request

log = logging.getLogger(__name__)

HANG_SECONDS = 60.0
BUILT_IN_HANG_SECONDS = 900.0
"""On a CPU, one step of the built-in engine can take minutes and move no metric."""
TICK_SECONDS = 2.0
IDLE_TICKS = 15
"""An engine that has no calls is probed this seldom."""
_SILENT_TICKS = 2
# Only a step of the core moves these. A long prefill samples nothing, but it fills the cache.
_WORK_METRICS = re.compile(rb"^vllm:(?:generation_tokens_total|kv_cache_usage_perc)\b.*", re.MULTILINE)


class Watchdog:
    def __init__(self, client: EngineClient, hang_seconds: float | None, is_built_in: Callable[[], bool]) -> None:
        self._client = client
        self._chosen_seconds = hang_seconds
        self._is_built_in = is_built_in
        self._calls = 0
        self._parts_received = 0
        self._last_signs: dict[str, object] = {}
        self._unanswered_ticks = 0
        """Time is counted in ticks, so that a gateway that was itself frozen does not blame the engine."""

    @property
    def hang_seconds(self) -> float:
        return self._chosen_seconds or (BUILT_IN_HANG_SECONDS if self._is_built_in() else HANG_SECONDS)

    @property
    def _tick(self) -> float:
        return min(TICK_SECONDS, self.hang_seconds / 8)

    @property
    def silent(self) -> bool:
        """Whether it may be hung: a probe has waited for a moment, with no sign of work."""
        return self._unanswered_ticks >= _SILENT_TICKS

    @property
    def problem(self) -> str | None:
        """If it is hung, the words that complete "engine URL …"."""
        if self._unanswered_ticks * self._tick < self.hang_seconds:
            return None
        return (
            f"answers /health, but has sampled no token for {self.hang_seconds:g} s; "
            "restart it, or if one of its steps can take that long, raise engine.hang_seconds"
        )

    def observe(self, *, calls: int, parts_received: int) -> None:
        """Take in the sums over all the gateways' leases."""
        self._calls, self._parts_received = calls, parts_received

    async def watch(self, model: str, may_probe: Callable[[], bool]) -> None:
        while True:
            await self._until_quiet()
            was_hung = self.problem
            if may_probe():
                await self._probe(model, may_probe)
            else:
                self._unanswered_ticks = 0
            if self.problem and not was_hung:
                log.warning("engine %s %s", self._client.url, self.problem)

    async def _until_quiet(self) -> None:
        """Return once the engine has calls but shows no work, or has been idle for long, or is already in doubt."""
        for _ in range(IDLE_TICKS):
            await asyncio.sleep(self._tick)
            if self.silent or (self._calls and not await self._has_worked()):
                return

    async def _probe(self, model: str, may_probe: Callable[[], bool]) -> None:
        """Wait for one probe, which keeps its place in the engine's queue for as long as the engine shows work."""
        answered = asyncio.create_task(self._is_answered(model))
        give_up = (self._unanswered_ticks if self.problem else 0) + self.hang_seconds / self._tick
        try:
            while self._unanswered_ticks < give_up:
                await asyncio.wait([answered], timeout=self._tick)
                if answered.done():
                    if answered.result():
                        self._unanswered_ticks = 0
                    return
                if not may_probe() or await self._has_worked():
                    self._unanswered_ticks = 0
                else:
                    self._unanswered_ticks += 1
        finally:
            answered.cancel()

    async def _is_answered(self, model: str) -> bool:
        try:
            await self._client.post(COMPLETIONS, probe_request(model, [0]), seconds=LOAD_SECONDS)
        except EngineError as error:
            return isinstance(error, BadResponse)  # An error is an answer. A broken connection shows nothing.
        return True

    async def _has_worked(self) -> bool:
        if self._has_moved("parts", self._parts_received):
            return True
        with suppress(EngineError):  # An engine need not have metrics.
            return self._has_moved("metrics", _WORK_METRICS.findall(await self._client.read("GET", "/metrics")))
        return False

    def _has_moved(self, sign: str, value: object) -> bool:
        last, self._last_signs[sign] = self._last_signs.get(sign, value), value
        return value != last
