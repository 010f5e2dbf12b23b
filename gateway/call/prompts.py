"""Building a call's prompt: its parent's stored token ids, followed by the new messages only.

Sampled tokens are never tokenized again, so the trainer sees the ids that the engine sampled. Where the chat template
rewrites earlier turns or gets other variables, or the parent's tokens hold calls that its client never got, the whole
prompt is rendered anew, and the call records a fork.
"""

import asyncio
from array import array
from functools import partial

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from forgeway import jsontext
from forgeway.pool import EarlierCall, Pool

from .. import limits, offload
from ..conversation import Message, Refusal
from ..text import Codec
from . import echo
from .forks import Fork, common_length, explain_template
from .placement import Placement
from .template_variables import Codecs, has_same_variables
from .tokens import NO_TOKENS, Tokens

TAIL_TOKENS = 32
_CACHED_TOKENS = 16_000_000
_ENTRY_TOKENS = 4_000
"""What an entry counts for besides its tokens, so that the number of entries is bounded too."""


class Prompt(Struct, frozen=True):
    tokens: Tokens
    opener: list[int]
    """The last of `ids`, if they are there to force a tool call, or an answer without reasoning."""
    base_id: str | None
    """The earlier call whose first `base_tokens` tokens and `base_messages` messages need not be stored again."""
    base_tokens: int
    base_messages: int
    parent_id: str | None
    """The base, if the prompt starts with all of its prompt and reply."""
    fork: Fork | None
    codec: Codec
    """The one that rendered the prompt, and so has to read the reply."""

    @property
    def ids(self) -> "array[int]":
        return self.tokens.ids

    def tail(self) -> list[int]:
        """The tokens just before the opener, from which the parser learns how the reply starts."""
        end = len(self.ids) - len(self.opener)
        return self.ids[max(0, end - TAIL_TOKENS) : end].tolist()


class Prompts:
    def __init__(self, pool: Pool, codec: Codec) -> None:
        self._pool = pool
        self._codecs = Codecs(codec)
        self._keep_reasoning = pool.settings.gateway.reasoning == "keep"
        self._tokens: LRUCache[str, Tokens] = LRUCache(_CACHED_TOKENS, lambda one: len(one.ids) + _ENTRY_TOKENS)

    async def build(self, placement: Placement, limit: int) -> Prompt:
        request, parent, fork = placement.history.request, placement.parent, placement.fork
        _check_depth(request.sampling.json_schema)
        codec = await self._codecs.with_variables(request.template_kwargs)
        base_id, base_messages = None, 0
        if parent:
            base_id, base_messages = parent.call.id, parent.call.num_messages
        elif fork:
            base_id, base_messages = fork.detail["call"], fork.shared_messages
        base = await self._load(base_id) if base_id else NO_TOKENS
        tokens, base_tokens = await self._render(codec, placement, base, limit)
        ids = tokens.ids
        parent_id = base_id if parent and base_tokens == len(base.ids) else None
        if parent and parent_id is None:
            fork = explain_template(parent, base.ids, ids, base_tokens, codec.decode)
        forced = request.tool_choice == "required"
        opener = codec.opener(ids[-TAIL_TOKENS:].tolist(), request.forced_tool) if forced else []
        if not forced and request.sampling.json_schema is not None:
            opener = codec.answer_opener(ids[-TAIL_TOKENS:].tolist())
        return Prompt(tokens.extended(opener), opener, base_id, base_tokens, base_messages, parent_id, fork, codec)

    def remember(self, prompt: Prompt, call_id: str, completion_ids: list[int]) -> Tokens:
        """Cache a call's prompt and reply for its child. They replace its parent's, which are seldom needed again."""
        if prompt.parent_id:
            self._tokens.pop(prompt.parent_id, None)
        tokens = prompt.tokens.extended(completion_ids)
        if len(tokens.ids) + _ENTRY_TOKENS <= _CACHED_TOKENS:
            self._tokens[call_id] = tokens
        return tokens

    def clear_cache(self) -> None:
        self._tokens.clear()
        self._codecs.clear_cache()

    async def _render(self, codec: Codec, placement: Placement, base: Tokens, limit: int) -> tuple[Tokens, int]:
        """Return the prompt's tokens, and how many of them it shares with the base."""
        request, parent = placement.history.request, placement.parent
        messages = request.messages if self._keep_reasoning else await self._with_reasoning(placement)
        # After withheld calls, the sampled tokens would tell the model that it had made them.
        if parent and not parent.reply.withheld_calls and has_same_variables(parent.call, codec):
            at, reply_ids = parent.call.num_messages, base.ids[len(base.ids) - parent.call.reply_tokens :].tolist()
            # The template gets the reply as it was sampled, however the client has rewritten it.
            restored = [*messages[:at], _with_client_ids(parent.reply, messages[at]), *messages[at + 1 :]]
            extend = partial(codec.extend, restored, request.tools, appended=parent.appended, limit=limit)
            heavy = offload.larger_than(offload.CHARACTERS_TO_TOKENIZE, restored[at:])
            new = await offload.run(partial(extend, reply_at=at, reply_ids=reply_ids), heavy=heavy)
            if new is not None:
                return base.extended(new), len(base.ids)

        def encode() -> tuple[Tokens, int]:
            _check_depth(request.tools)
            ids = codec.encode(messages, request.tools, limit=limit)
            return NO_TOKENS.extended(ids), common_length(base.ids, ids)

        # Reasoning that was put back is not counted in the history, but it is in the base.
        characters = placement.history.characters + placement.history.tools_characters + len(base.ids)
        return await offload.run(encode, heavy=characters > offload.CHARACTERS_TO_TOKENIZE)

    async def _load(self, call_id: str) -> Tokens:
        if cached := self._tokens.get(call_id):
            return cached
        return await asyncio.to_thread(NO_TOKENS.extended, await self._pool.calls.tokens(call_id))

    async def _with_reasoning(self, placement: Placement) -> list[Message]:
        """Put back the reasoning that the client dropped, because the chat template decides which of it stays."""
        history = placement.history
        if placement.parent is None:
            return history.request.messages
        calls = await self._pool.calls.with_histories(placement.episode_id, history.digests[:-1])
        return await asyncio.to_thread(_with_reasoning_of, calls, history.request.messages)


def _check_depth(schema: object) -> None:
    if limits.too_deep(schema):
        raise Refusal(400, "too_deep", f"a schema is nested more than {limits.NESTING} levels deep; flatten it")


def _with_reasoning_of(calls: list[EarlierCall], sent: list[Message]) -> list[Message]:
    messages = list(sent)
    for call in calls:
        message, reply = messages[call.num_messages], Message.from_chat(jsontext.loads(call.reply))
        if not message.reasoning and echo.appended_text(message, reply) is not None:
            messages[call.num_messages] = replace(message, reasoning=reply.reasoning)
    return messages


def _with_client_ids(reply: Message, echoed: Message) -> Message:
    """The tool results that follow carry the ids that the client gave the calls."""
    if len(reply.tool_calls) != len(echoed.tool_calls):
        return reply
    calls = zip(reply.tool_calls, echoed.tool_calls, strict=True)
    return replace(reply, tool_calls=tuple(replace(ours, id=theirs.id) for ours, theirs in calls))
