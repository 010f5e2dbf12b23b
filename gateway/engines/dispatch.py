"""Sending one call to an engine: wait for one that serves the version, choose among them, and retry on failure.

No token that has been yielded is sampled again, so after the first one a failure is an error, never a retry. Only a
reply that a failed swap has interrupted goes on, in a new request whose prompt ends with the tokens so far.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from forgeway.types import VersionSpan

from ..conversation import Refusal
from .client import COMPLETIONS, GENERATE, READ_TIMEOUT_SECONDS, BadResponse, EngineError, decode
from .completions import Chunk, ChunkReader, CompletionResponse, Generation, completions_body, generate_body
from .joining import UNJOINED_TOKENS
from .probes import PROMPT
from .records import ServedVersion
from .routing import Route
from .state import Engine, FleetView
from .swaps.spans import SpanTracker, joined

log = logging.getLogger(__name__)

T = TypeVar("T")

ATTEMPTS = 4
"""A call that fails this often may itself be the cause. Refused connections and aborts do not count."""
_BAD_REQUEST = (400, 413, 422)
_NOT_SERVING = (404, 503)
"""The engine no longer has the version, or it aborted the call for a swap."""
_OTHER_WEIGHTS = "no longer holds the version's weights"


class _Interrupted(Exception):
    """A swap under the request has failed. The tokens that were yielded are good."""


class Dispatch:
    def __init__(self, view: FleetView, pinned: int | None, encode: Callable[[str], list[int]], model: str) -> None:
        self._view = view
        self._model = model
        self._pinned = pinned
        self._encode = encode
        self._seconds_left = view.settings.wait_seconds
        self.version = view.live if pinned is None else pinned
        """Until the first chunk has come, a call that is not pinned follows the live version."""
        self.queued_seconds = 0.0
        self.grammar_agrees = False
        """With `Generation.checks_grammar`: whether the engine that samples has the trainer's grammar."""
        self._may_span = pinned is None
        self._tracker: SpanTracker | None = None
        self._earlier_spans: list[VersionSpan] = []
        self.earlier_tokens = 0
        """The tokens that came from requests which a swap interrupted."""

    def version_spans(self, tokens: int) -> list[VersionSpan]:
        """Which versions sampled the reply's first `tokens` tokens."""
        earlier = self.earlier_tokens
        latest = self._tracker.spans(tokens - earlier, offset=earlier) if self._tracker else []
        return joined([*self._earlier_spans, *latest])

    async def wait_for_engines(self) -> list[Engine]:
        """Return the engines that serve the version, as soon as there is one."""
        view = self._view
        while True:
            self.version = view.live if self._pinned is None else self._pinned
            if engines := view.serving(self.version, to_the_end=not self._may_span):
                return engines
            if self._pinned is not None and (why := view.refusal(self.version)):
                raise Refusal(404, "model_not_found", f"version {self.version} cannot be loaded: {why}", param="model")
            if not view.waiting[self._pinned]:
                view.wake.set()
            view.waiting[self._pinned] += 1
            try:
                await self._pause(1.0, view.explain(self.version), for_swap=view.will_serve(self.version))
            finally:
                view.waiting[self._pinned] -= 1

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        failures, first_attempt = 0, True
        tried: set[str] = set()
        self._may_span &= generation.may_span_versions
        while True:
            engines = await self.wait_for_engines()
            engine, route = self._choose(generation, engines, tried)
            if engine.url in tried:  # Every engine has failed this call, so back off before the next round.
                tried.clear()
                await self._pause(0.1 * 2**failures, engine.last_failure)
                continue
            began = time.monotonic()
            yielded: list[int] = []
            prefillers = _prefillers(engine, engines) if first_attempt and not _gets_routes(generation, engine) else []
            try:
                if generation.checks_grammar and not engine.grammar.is_known:
                    await self._probe_grammar(engine, route)
                    self.queued_seconds += time.monotonic() - began
                    continue  # The fleet may have changed meanwhile.
                self.grammar_agrees = generation.checks_grammar and not engine.grammar.problem
                async with aclosing(self._attempt(generation, engine, route, prefillers)) as chunks:
                    async for chunk in chunks:
                        yielded += chunk.ids
                        yield chunk
                return
            except _Interrupted:
                self._earlier_spans = self.version_spans(self.earlier_tokens + len(yielded))
                self._tracker, first_attempt = None, False
                self.earlier_tokens += len(yielded)
                generation = generation.continued(yielded)
            except EngineError as error:
                if error.status not in _BAD_REQUEST:
                    engine.record_failure(str(error))
                    tried.add(engine.url)
                elif not yielded and not prefillers:  # With a prefiller, the fault may lie in the KV transfer.
                    raise Refusal(400, "invalid_request", f"the engine refused the request: {error.detail}") from None
                if yielded:
                    raise Refusal(502, "engine_failed", f"engine {engine.url} {error}; call again") from None
                if error.status not in _NOT_SERVING and not error.unsent:
                    failures += 1
                if failures >= ATTEMPTS:
                    raise Refusal(503, "engine_unavailable", engine.last_failure) from None
                first_attempt = False
                self.queued_seconds += time.monotonic() - began

    def _choose(self, generation: Generation, engines: Sequence[Engine], tried: set[str]) -> tuple[Engine, Route]:
        """Prefer engines not yet tried, then those not in doubt, then decoders. The router picks among the best."""
        if len(self._view.engines) == 1:
            return engines[0], Route(engines[0].url)
        now = time.monotonic()
        ranks = [(engine.url in tried, engine.is_in_doubt(now), engine.role == "prefill") for engine in engines]
        best = min(ranks)
        loads = {engine.url: engine.load for engine, rank in zip(engines, ranks, strict=True) if rank == best}
        route = self._view.router.choose(generation, self.version, loads)
        return self._view.engines[route.url], route

    async def _pause(self, seconds: float, why: str, *, for_swap: bool = False) -> None:
        """Wait until the fleet changes. Waiting for a weight swap does not count against `engine.wait_seconds`."""
        if self._seconds_left <= 0 and not for_swap:
            raise Refusal(503, "engine_unavailable", why)
        began = time.monotonic()
        await self._view.next_update(seconds if for_swap else min(seconds, self._seconds_left))
        waited = time.monotonic() - began
        self.queued_seconds += waited
        self._seconds_left -= 0 if for_swap else waited

    async def _attempt(
        self, generation: Generation, engine: Engine, route: Route, prefillers: Sequence[Engine]
    ) -> AsyncGenerator[Chunk, None]:
        if engine.status.gives_routes:
            generation = generation.with_routes_start()
        view, served = self._view, engine.status.serves[self.version]
        prompt_tokens, opened = len(generation.prompt_ids), time.monotonic()
        path = _choose_path(generation, engine, served)
        is_labelled = path == GENERATE and served.label is not None
        self._tracker = tracker = SpanTracker(self.version, served, may_span=is_labelled and self._may_span)
        tracker.awaits_kv = bool(prefillers) and route.uncached_tokens >= view.settings.prefill_min_tokens
        # A swap waits until the KV has been fetched, which only the first token shows.
        asked = replace(generation, stream=True) if is_labelled and tracker.awaits_kv else generation
        body = generate_body(asked, served) if path == GENERATE else completions_body(asked, served)
        reader = self._reader(generation, engine)
        # A leader that has lost sight of this gateway may pause such an engine under any call, on either route.
        may_be_paused = served.label is not None and engine.status.has_generate_route

        def must_hold() -> bool:
            in_doubt = bool(tracker.unverified) or not view.has_lease_since(opened)
            return in_doubt or not generation.stream

        with self._counted(route, engine, prompt_tokens), _tracked(engine, tracker, reader):
            if tracker.awaits_kv:
                body |= await self._prefill(generation, prefillers)
            began = time.monotonic()
            if asked.stream:
                async with _post(engine, path, body, joins=lambda: reader.tokens >= UNJOINED_TOKENS) as parts:
                    while part := await _unless_down(engine, anext(parts, None)):
                        engine.parts_received += 1
                        chunk = reader.feed(part, hold=may_be_paused and must_hold())
                        tracker.awaits_kv &= not reader.tokens
                        if chunk:
                            tracker.released += len(chunk.ids)
                            if not route.started:
                                await _confirm_weights(engine, served, tracker)
                                view.router.first_token(route, engine.load)
                            yield chunk
            else:
                reader.read(await _read_whole(engine, path, body))
            last = reader.end()
            if is_labelled:
                await self._confirm_labels(engine, tracker, reader, since=opened)
            elif not route.started or (may_be_paused and must_hold()):
                await _confirm_weights(engine, served)
            engine.failures = 0
            seconds = time.monotonic() - began
            view.router.learn(route, engine.load, prompt_tokens=prompt_tokens, tokens=reader.tokens, seconds=seconds)
        last.cached_tokens = min(last.cached_tokens, prompt_tokens - self.earlier_tokens)
        yield last

    def _reader(self, generation: Generation, engine: Engine) -> ChunkReader:
        # Raw logprobs are those of the sampled distribution only at a temperature of 1.
        kind = engine.status.logprobs
        wrong = kind == "logits" or (kind == "raw" and generation.sampling.get("temperature", 1) != 1)
        return ChunkReader(len(generation.prompt_ids), self._encode, suspect=wrong, top=generation.top_logprobs > 0)

    async def _confirm_labels(self, engine: Engine, tracker: SpanTracker, reader: ChunkReader, *, since: float) -> None:
        """Raise unless verified weights sampled every token. A reply may end while its last weights are being probed."""
        while tracker.take_report(reader.label_spans or []) < reader.tokens:
            swap = engine.status.swap
            if not (swap and swap.label in tracker.unverified and self._view.has_lease_since(since)):
                raise BadResponse(_OTHER_WEIGHTS, 503)
            await self._view.next_update(1.0)

    async def _probe_grammar(self, engine: Engine, route: Route) -> None:
        served, prompt = engine.status.serves[self.version], self._encode(PROMPT)
        with self._counted(route, engine, len(prompt)):
            await _unless_down(engine, engine.grammar.probe(engine.client, served.model, self._model, prompt))

    async def _prefill(self, generation: Generation, prefillers: Sequence[Engine]) -> dict[str, Any]:
        """Run the prompt on a prefill engine, and return the request fields with which the decoder fetches its KV.

        After a failure there are none, and the decoder runs the prompt itself.
        """
        engine, route = self._choose(generation, prefillers, set())
        if engine.is_in_doubt(time.monotonic()):
            return {}
        served = engine.status.serves[self.version]
        body = completions_body(generation, served) | {"stream": False, "stream_options": None, "max_tokens": 1}
        body["kv_transfer_params"] = {"do_remote_decode": True, "do_remote_prefill": False}
        try:
            with self._counted(route, engine, len(generation.prompt_ids)):
                response = await _read_whole(engine, COMPLETIONS, body)
                await _confirm_weights(engine, served)
            if not (transfer := decode(response, CompletionResponse).kv_transfer_params):
                raise BadResponse("hands over no KV, as if started without a --kv-transfer-config", 502)
        except EngineError as error:
            if error.status != 400:
                engine.record_failure(str(error))
                log.warning("a prompt is read by the engine that decodes it: %s", engine.last_failure)
            return {}
        engine.failures = 0
        return {"kv_transfer_params": transfer}

    @contextmanager
    def _counted(self, route: Route, engine: Engine, prompt_tokens: int) -> Iterator[None]:
        """Count the request in the engine's load, and keep its version in this gateway's lease."""
        view, version = self._view, self.version
        view.running[version] += 1
        view.router.begin(route, engine.load, prompt_tokens)
        try:
            yield
        finally:
            view.running[version] -= 1
            view.router.end(route, engine.load)


def _gets_routes(generation: Generation, engine: Engine) -> bool:
    """Such a call's prefill is never split off, since an engine has no routes for KV that it was handed."""
    return generation.routes_start is not None and bool(engine.status.gives_routes)


def _prefillers(decoder: Engine, engines: Sequence[Engine]) -> list[Engine]:
    """A prompt is not split between engines of which one is about to be swapped."""
    if decoder.role != "decode" or decoder.status.swap:
        return []
    return [engine for engine in engines if engine.role == "prefill" and not engine.status.swap]


@contextmanager
def _tracked(engine: Engine, tracker: SpanTracker, reader: ChunkReader) -> Iterator[None]:
    """Tell the tracker of the engine's swaps. A failure during one counts against neither the call nor the engine."""
    engine.trackers.add(tracker)
    try:
        yield
    except EngineError:
        good_tokens = tracker.take_report(reader.label_spans) if reader.label_spans else tracker.released
        if tracker.unverified and good_tokens >= tracker.released:
            raise _Interrupted from None
        raise
    finally:
        engine.trackers.discard(tracker)


def _choose_path(generation: Generation, engine: Engine, served: ServedVersion) -> str:
    """Only full weights and routing replay need the generate route."""
    is_useful = served.label is not None or _gets_routes(generation, engine)
    return (
        GENERATE if is_useful and engine.status.has_generate_route and generation.fits_generate_route else COMPLETIONS
    )


def _post(
    engine: Engine, path: str, body: dict[str, Any], *, joins: Callable[[], bool] = lambda: False
) -> aclosing[AsyncGenerator[bytes, None]]:
    return aclosing(engine.client.stream("POST", path, body, seconds=READ_TIMEOUT_SECONDS, joins=joins))


async def _read_whole(engine: Engine, path: str, body: dict[str, Any]) -> bytes:
    whole = []
    async with _post(engine, path, body) as parts:
        while part := await _unless_down(engine, anext(parts, None)):
            engine.parts_received += 1
            whole.append(part)
    return b"".join(whole)


async def _unless_down(engine: Engine, read: Awaitable[T]) -> T:
    """Read with no deadline. `Engine.end_reads` ends it if the engine hangs, or stays down with its connection open.

    It runs for every chunk of a stream, for which `asyncio.timeout` costs too much.
    """
    task = asyncio.current_task()
    assert task is not None
    engine.pending_reads.add(task)
    try:
        return await read
    except asyncio.CancelledError:
        if task not in engine.pending_reads and task.uncancel() == 0:
            raise EngineError("has stopped answering") from None
        raise
    finally:
        engine.pending_reads.discard(task)


async def _confirm_weights(engine: Engine, served: ServedVersion, tracker: SpanTracker | None = None) -> None:
    """A request cannot name full weights, and an engine that has restarted answers with the base model's."""
    if served.label is None:
        return
    label = await _unless_down(engine, engine.client.weight_label(seconds=READ_TIMEOUT_SECONDS))
    if label != served.label and not (tracker and tracker.expects(label)):
        raise BadResponse(_OTHER_WEIGHTS, 503)
