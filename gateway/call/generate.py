"""Sampling a call's reply from an engine, and streaming its text to the client as it comes.

Once a token has been sampled, the result is always a `Completion`, even if the engine fails or the client leaves, so
that every sampled token is stored. Tool calls are not streamed here: they go out only after the call is stored.

The stored tokens are the engine's own, up to the one that ends the reply. A tool call that the client does not allow is
kept from the client, but stays among them.
"""

import asyncio
import logging
import math
import time
from contextlib import aclosing
from functools import partial
from heapq import nlargest
from operator import itemgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from forgeway.settings import Settings
from forgeway.types import Routes, VersionSpan

from .. import offload
from ..conversation import Delta, Message, Refusal, Request, TokenLogprob
from ..engines import Chunk, Fleet, Generation
from ..rewards import Grader, Sampled
from ..routing_replay import NO_PLAN, RoutingReplay
from ..text import Codec, ReplyParser
from . import echo, sampling
from .placement import Placement
from .prompts import Prompt
from .response import ResponseWriter

log = logging.getLogger(__name__)

UNSTREAMED_INTERVAL = 16
"""The tokens in each of the engine's events, when only the gateway watches them and the client waits for the end."""


class Completion(Sampled, frozen=True, kw_only=True):
    """A sampled reply, and how it was sampled."""

    version: int
    """The oldest that sampled it."""
    version_spans: list[VersionSpan]
    sampling: dict[str, Any]
    """The values that were used and, under `asked`, those of the client's that were overridden."""
    excluded: str | None
    """Why it may not be trained on."""
    json_schema: str | None
    """The one that it was sampled under, if the trainer can rebuild its engine's grammar."""
    routes: Routes | None
    cached_tokens: int
    token_logprobs: list[TokenLogprob] | None
    """For the client, if it asked for them."""
    sent_at: float
    """When it stopped waiting for an engine, on the monotonic clock."""
    failure: Refusal | None
    """The engine's failure after the first token, which the client gets once the call is stored."""


class _Streamed(NamedTuple):
    tokens: Chunk
    """All of them, as one chunk."""
    version_spans: list[VersionSpan]
    sent_at: float
    failure: Refusal | None
    grammar_agrees: bool


class Sampler:
    def __init__(
        self,
        settings: Settings,
        codec: Codec,
        fleet: Fleet,
        grader: Grader,
        replay: RoutingReplay,
        *,
        trains_schemas: bool,
    ) -> None:
        self._settings = settings
        self._codec = codec
        self._fleet = fleet
        self._grader = grader
        self._replay = replay
        self._trains_schemas = trains_schemas
        self._reported_fields: set[str] = set()

    async def sample(
        self, call_id: str, placement: Placement, prompt: Prompt, limit: int, writer: ResponseWriter
    ) -> Completion:
        request, episode = placement.history.request, placement.episode
        version, excluded = sampling.plan(request, episode, trains_schemas=self._trains_schemas)
        schema = sampling.schema_text(request, trains_schemas=self._trains_schemas)
        room = limit - len(prompt.ids)
        values, overridden = sampling.values(
            request, schema, trained=excluded is None, room=room, settings=self._settings
        )
        self._report_overridden(request)
        tools = [] if request.tool_choice == "none" else request.tools
        if schema is not None:
            tools = []  # the reply is the client's JSON, even where it looks like a call
        stop, include_stop = request.sampling.stop, request.sampling.include_stop
        parser = prompt.codec.parser(prompt.tail(), prompt.opener, tools, stop, include_stop=include_stop)
        plan = NO_PLAN
        if self._fleet.collects_routes:
            plan = await self._replay.plan(prompt.base_id, prompt.base_tokens, len(prompt.ids), trained=not excluded)
        generation = Generation(
            prompt_ids=prompt.ids,
            prompt_json=prompt.tokens.json,
            sampling={**values, "stop_token_ids": prompt.codec.stop_ids},
            stream=request.stream or self._grader.watches_tokens,
            stream_interval=1 if request.stream else UNSTREAMED_INTERVAL,
            episode_id=placement.episode_id,
            group_id=episode and episode.group_id,
            position=episode and episode.position,
            shared_tokens=prompt.base_tokens,
            top_logprobs=request.top_logprobs,
            routes_start=plan.start,
            one_version=episode is not None and episode.split == "eval",
            # An evaluation's too, because a dry run says what training would leave out.
            checks_grammar=self._trains_schemas and schema is not None and excluded in (None, "eval"),
        )
        generation.stream |= generation.has_unsent_stops
        tokens, spans, sent_at, failure, grammar_agrees = await self._stream(generation, version, parser, writer)
        writer.version = min((span.version for span in spans), default=writer.version)

        usable = sampling.usable(tokens.logprobs)
        if failure is not None:
            excluded = "engine_error"
        elif (tokens.ids or not writer.disconnected) and (tokens.suspect or not usable):
            excluded = excluded or "bad_logprobs"
        elif tokens.ids and schema is not None and not grammar_agrees:
            excluded = excluded or "grammar"

        finish = partial(_finish, parser, [] if generation.stream else tokens.ids)
        deltas, reply = await offload.run(finish, heavy=len(tokens.ids) > offload.TOKENS_TO_DECODE)
        if not request.parallel_calls:
            reply = _with_one_call(reply)
        finish_reason = tokens.finish_reason or "abort"
        if finish_reason != "abort":
            await writer.deltas(deltas)
        token_logprobs = None
        if request.logprobs:  # With 20 alternatives for each token, a long reply would stall the other calls.
            token_logprobs = await asyncio.to_thread(self._token_logprobs, tokens, request.top_logprobs)
        return Completion(
            call_id=call_id,
            episode_id=placement.episode_id,
            request=request,
            reply=echo.with_tool_call_ids(reply, call_id),
            parser=parser,
            ids=tokens.ids,
            # Postgres' `real` holds NaN, but not every number that JSON can.
            logprobs=tokens.logprobs if usable else [one if abs(one) < 1e30 else math.nan for one in tokens.logprobs],
            finish_reason="tool_calls" if finish_reason == "stop" and reply.tool_calls else finish_reason,
            version=writer.version,
            version_spans=spans,
            sampling={**values, "asked": overridden} if overridden else values,
            excluded=excluded,
            json_schema=schema if grammar_agrees else None,
            routes=await self._replay.to_store(plan, tokens.routed_experts, len(prompt.ids) + len(tokens.ids)),
            cached_tokens=tokens.cached_tokens,
            token_logprobs=token_logprobs,
            sent_at=sent_at,
            failure=failure,
        )

    def _report_overridden(self, request: Request) -> None:
        for name in request.overridden.keys() - self._reported_fields:
            self._reported_fields.add(name)
            log.warning("an agent sets %s, which the gateway does not follow; calls.sampling records it as asked", name)
        if sampling.schema_rules_out_tools(request) and "tool_choice" not in self._reported_fields:
            self._reported_fields.add("tool_choice")
            log.warning(
                "an agent sends tools together with a JSON schema for the reply, so the model cannot call them; "
                "send the schema only when the agent wants the answer, or make the answer a tool"
            )

    def _token_logprobs(self, tokens: Chunk, top: int) -> list[TokenLogprob]:
        texts = {id_: self._codec.decode([id_]) for id_ in set().union(*tokens.top_logprobs)}
        likeliest = [
            tuple(TokenLogprob(texts[id_], logprob) for id_, logprob in nlargest(top, found.items(), key=itemgetter(1)))
            for found in tokens.top_logprobs or [{}] * len(tokens.ids)
        ]
        return list(map(TokenLogprob, self._codec.token_texts(tokens.ids), tokens.logprobs, likeliest))

    async def _stream(
        self, generation: Generation, version: int | None, parser: ReplyParser, writer: ResponseWriter
    ) -> _Streamed:
        ids: list[int] = []
        logprobs: list[float] = []
        top_logprobs: list[dict[int, float]] = []
        last, sent_at, failure = Chunk([], [], None), time.monotonic(), None
        dispatch = None
        writer.version = writer.version if version is None else version
        try:
            # The timeout has no deadline. It is made to expire, which aborts the generation, if the client leaves.
            async with asyncio.timeout(0 if writer.disconnected else None) as abort:
                writer.on_disconnect = lambda: None if abort.expired() else abort.reschedule(0)
                async with self._fleet.dispatch(version) as dispatch, aclosing(dispatch.generate(generation)) as chunks:
                    writer.version = dispatch.version
                    async for last in chunks:
                        writer.version = dispatch.version  # A retry before the first token may get a newer version.
                        ended_by_engine = last.finish_reason is not None
                        # An engine that goes on with another request's reply misses a stop string that began there.
                        if generation.has_unsent_stops or dispatch.earlier_tokens:
                            last, deltas = _feed_until_stop(parser, last)
                        else:
                            deltas = parser.feed(last.ids) if generation.stream else []
                        ids += last.ids
                        logprobs += last.logprobs
                        top_logprobs += last.top_logprobs[: len(last.ids)]
                        await writer.deltas(deltas)
                        if last.finish_reason and not ended_by_engine:
                            break
                        if not last.finish_reason and self._grader.should_stop(ids, len(last.ids)):
                            last = replace(last, finish_reason="length")
                            break
                    sent_at += dispatch.queued_seconds
        except TimeoutError:
            if not abort.expired():
                raise
        except Refusal as refusal:
            if not ids:
                raise
            failure = refusal
        finally:
            writer.on_disconnect = None
        tokens = replace(last, ids=ids, logprobs=logprobs, top_logprobs=top_logprobs)
        if dispatch is None:
            return _Streamed(tokens, [], sent_at, failure, grammar_agrees=False)
        return _Streamed(tokens, dispatch.version_spans(len(ids)), sent_at, failure, dispatch.grammar_agrees)


def _feed_until_stop(parser: ReplyParser, chunk: Chunk) -> tuple[Chunk, list[Delta]]:
    """End the chunk with the token that completes a stop string, which is where an engine would have stopped."""
    deltas: list[Delta] = []
    for end, token in enumerate(chunk.ids, 1):
        deltas += parser.feed([token])
        if parser.stop_sequence is not None:
            return replace(chunk, ids=chunk.ids[:end], logprobs=chunk.logprobs[:end], finish_reason="stop"), deltas
    return chunk, deltas


def _finish(parser: ReplyParser, unread: list[int]) -> tuple[list[Delta], Message]:
    """An unstreamed reply is parsed only here, where a client that leaves cannot cancel the wait for a thread."""
    parser.feed(unread)
    return parser.finish()


def _with_one_call(reply: Message) -> Message:
    return replace(reply, tool_calls=reply.tool_calls[:1], withheld_calls=len(reply.tool_calls[1:]))
