"""An episode's messages, call by call, without those that a call only repeats.

Invariants:
- Every message is shown under the first call that sent it. A fork shows only what it has changed or added.
- Agents' calls share the event loop and the connections. So the texts are read a few calls at a time and parsed in a
  thread, and all readers take turns.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from forgeway import jsontext
from forgeway.pool import CallTexts, Pool, Record

from .parts import Part, call_parts, message_parts

T = TypeVar("T")
_MESSAGES_AT_ONCE = 48
_LABEL_CHARACTERS = 80


class ShownMessage(NamedTuple):
    place: int | Literal["reply"]
    """Its index among the messages that its call stores."""
    role: str
    parts: list[Part]
    answers: str | None
    """For a tool's result: the tool's name and first argument."""
    rewritten: bool
    """Whether a fork has put it into the history, before the reply that the fork goes on from."""
    digest: str


class ShownCall(NamedTuple):
    facts: Record
    number: int
    messages: list[ShownMessage]
    """The last is the reply."""
    offered_tools: int
    """How many tools it offers, or 0 if they are its base's."""
    repeated: int
    """How many of its messages are not shown, because an earlier call has them."""
    removed: int
    """How many messages it has dropped or changed, of the call that it goes on from."""


class Transcripts:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._turn = asyncio.Lock()

    async def read(self, calls: Sequence[Record], convert: Callable[[ShownCall], T]) -> AsyncGenerator[T, None]:
        """Yield what `convert`, which runs in the thread too, makes of each of an episode's calls."""
        reader = _Reader()

        def convert_all(batch: list[Record], texts: list[CallTexts]) -> list[T]:
            return [convert(reader.add(call, own)) for call, own in zip(batch, texts, strict=True)]

        for batch in _batches(calls):
            async with self._turn:
                texts = await self._pool.dashboard.texts([call["id"] for call in batch])
                converted = await asyncio.to_thread(convert_all, batch, texts)
            for one in converted:
                yield one


def _batches(calls: Sequence[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    messages = 0
    for call in calls:
        batch.append(call)
        messages += call["num_messages"] - call["base_messages"] + 1
        if messages >= _MESSAGES_AT_ONCE:
            yield batch
            batch, messages = [], 0
    if batch:
        yield batch


class _ReadCall(NamedTuple):
    base: "_ReadCall | None"
    base_messages: int
    digests: list[str]
    """Of the messages that it stores, and then of its reply."""

    def digests_from(self, start: int) -> list[str]:
        """Those of its whole conversation, from the message at index `start` to its reply."""
        pieces = []
        end = self.base_messages + len(self.digests)
        call = self
        while end > start:
            pieces.append(call.digests[max(start - call.base_messages, 0) : max(end - call.base_messages, 0)])
            if call.base is None:
                break
            call, end = call.base, min(end, call.base_messages)
        return [digest for piece in reversed(pieces) for digest in piece]


class _Reader:
    """Takes an episode's calls in order. Of earlier messages it keeps only digests and the labels of tool calls."""

    def __init__(self) -> None:
        self._calls: dict[str, _ReadCall] = {}
        self._by_reply: dict[str, _ReadCall] = {}
        self._labels: dict[str, str] = {}

    def add(self, call: Record, texts: CallTexts) -> ShownCall:
        sent = [self._message(at, message) for at, message in enumerate(jsontext.loads(texts.new_messages))]
        reply = self._message("reply", jsontext.loads(texts.reply))
        base = self._calls.get(call["base_id"])
        if call["parent_id"] and all(message.role != "assistant" for message in sent[1:]):
            # The first message only echoes the parent's reply.
            new, removed = sent[1:], 0
        else:
            # The base is the call with the longest common start. The one that the agent goes on from may be later.
            echoed = (self._by_reply[one.digest] for one in reversed(sent) if one.digest in self._by_reply)
            source = base and next(echoed, base)
            new, removed = _changes(sent, source.digests_from(call["base_messages"]) if source else [])
        read = _ReadCall(base, call["base_messages"], [one.digest for one in (*sent, reply)])
        self._calls[call["id"]] = self._by_reply[reply.digest] = read
        offered = len(jsontext.loads(texts.tools)) if texts.tools else 0
        return ShownCall(call, len(self._calls), [*new, reply], offered, call["num_messages"] - len(new), removed)

    def _message(self, place: int | Literal["reply"], message: Record) -> ShownMessage:
        for call in message.get("tool_calls") or ():
            words = (part.text[:_LABEL_CHARACTERS].partition("\n")[0] for part in call_parts(call)[:2])
            self._labels[call["id"]] = " ".join(words)
        parts = message_parts(message)
        # Clients send a reply back without its reasoning, or with other white space around it.
        essence = [(part.name, part.text.strip()) for part in parts if part.kind != "reasoning"]
        digest = hashlib.blake2b(jsontext.dumps([message["role"], essence]), digest_size=8).hexdigest()
        answers = self._labels.get(message.get("tool_call_id", ""))
        return ShownMessage(place, message["role"], parts, answers, False, digest)


def _changes(sent: list[ShownMessage], before: list[str]) -> tuple[list[ShownMessage], int]:
    """The messages that are not among the digests `before`, and how many of those are no longer sent."""
    # What follows the earlier call's reply is new, even if an equal message, such as "Go on.", has been dropped.
    echoes = [at for at, message in enumerate(sent) if before and message.digest == before[-1]]
    history_end = echoes[-1] + 1 if echoes else len(sent)
    unmatched, new = Counter(before), []
    for message in sent[:history_end]:
        if unmatched[message.digest]:
            unmatched[message.digest] -= 1
        else:
            new.append(message._replace(rewritten=bool(echoes)))
    return [*new, *sent[history_end:]], unmatched.total()
