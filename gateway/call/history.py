"""A request's whole history, and the digests by which the calls that it continues are found.

Invariant: the digests are those of the whole history, but only the messages after a remembered prefix are hashed.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from forgeway import jsontext
from forgeway.pool import EarlierCall

from .. import offload
from ..conversation import Message, Request, in_call_order
from ..prefix_cache import PrefixCache
from . import echo
from .echo import Echo

_CONTINUED_CHARACTERS = 64 << 20


class History(Struct, frozen=True):
    request: Request
    """With all its messages, and with results in the order of their calls."""
    digests: list[bytes]
    """Item n is the digest of the first n messages."""
    tool_call_ids: list[str]
    characters: int
    """The size of the messages."""
    tools_digest: bytes
    tools_characters: int

    def last_reply_at(self) -> int | None:
        return _last_reply_at(self.request.messages)

    def is_large_at(self, at: int) -> bool:
        """Whether comparing this message with a reply is heavy work."""
        return offload.size(self.request.messages[at]) > offload.CHARACTERS_TO_READ

    def conversation_key(self, owner: bytes, length: int) -> bytes:
        """A digest of all that two clients of the bare `/v1` would have to share to be mistaken for each other."""
        later_calls = sum(len(message.tool_calls) for message in self.request.messages[length:])
        ids = self.tool_call_ids[: len(self.tool_call_ids) - later_calls]
        return echo.digest(owner, self.tools_digest, self.digests[length], jsontext.dumps([self.request.subject, ids]))

    def default_task(self) -> str:
        return "prompt-" + echo.digest(self.digests[-1], self.tools_digest).hex()

    def echoed(self, at: int, calls: Sequence[EarlierCall], preferred: str | None = None) -> Echo | None:
        """The call whose reply the message at this index most likely is."""
        peers = [call for call in calls if call.num_messages == at and call.tools_digest == self.tools_digest]
        echoes = echo.find_echoes(self.request.messages[at], peers, preferred, tools=self.request.tools)
        return echoes[0] if echoes else None

    def latest_echo(self, calls: Sequence[EarlierCall]) -> Echo | None:
        """Of these calls' replies, the latest that the history holds unchanged."""
        by_place = defaultdict(list)
        for call in calls:
            if call.num_messages < len(self.request.messages):
                by_place[call.num_messages].append(call)
        echoes = (self.echoed(at, by_place[at]) for at in sorted(by_place, reverse=True))
        return next(filter(None, echoes), None)


class _Digested(NamedTuple):
    """The start of a history. It may be extended only by an assistant's message, as results are not reordered past one."""

    messages: list[Message]
    digests: list[bytes]
    running: "hashlib._Hash"
    tool_call_ids: list[str]
    characters: int

    def extended(self, sent: list[Message]) -> "_Digested":
        messages = in_call_order(sent)
        running, digests = echo.continue_digests(self.running, messages)
        ids = [call.id for message in messages for call in message.tool_calls]
        characters = self.characters + sum(map(offload.size, messages))
        return _Digested(
            self.messages + messages, self.digests + digests, running, self.tool_call_ids + ids, characters
        )


class Continued(NamedTuple):
    """What `previous_response_id` stands for: a call's messages without its instructions, and its reply."""

    episode_id: str
    messages: list[Message]
    characters: int = 0


class Histories:
    def __init__(self, namespace: bytes = b"") -> None:
        """Equal histories have different digests in different namespaces, so their calls never find each other."""
        start = hashlib.sha256(namespace)
        self._no_messages = _Digested([], [start.digest()[: echo.DIGEST_BYTES]], start, [], 0)
        self._digested: PrefixCache[Message, _Digested] = PrefixCache(lambda message: message)
        self._continued: LRUCache[str, Continued] = LRUCache(_CONTINUED_CHARACTERS, lambda one: one.characters)

    async def of(self, request: Request, messages: list[Message], scope: Hashable) -> History:
        """`messages` are all of the request's, including those that it only refers to."""
        known = self._digested.get(scope, messages) or self._no_messages
        new = messages[len(known.messages) :]
        if new and new[0].role != "assistant":
            known, new = self._no_messages, messages
        heavy = offload.larger_than(offload.CHARACTERS_TO_READ, new)
        return await offload.run(partial(self._digest, request, messages, known, scope), heavy=heavy)

    def continued(self, call_id: str) -> Continued | None:
        return self._continued.get(call_id)

    def remember(self, history: History, call_id: str, episode_id: str, reply: Message) -> None:
        """A client that has continued one response by its id will do so with the next."""
        request, characters = history.request, history.characters + offload.size(reply)
        if request.previous_id is None or characters > _CONTINUED_CHARACTERS:
            return
        self._continued.pop(request.previous_id, None)
        messages = request.messages if request.instructions is None else request.messages[1:]
        self._continued[call_id] = Continued(episode_id, [*messages, reply], characters)

    def clear_cache(self) -> None:
        self._digested.clear()
        self._continued.clear()

    def _digest(self, request: Request, messages: list[Message], known: _Digested, scope: Hashable) -> History:
        # The last reply is not remembered, as some clients keep its reasoning only until the next.
        settled_end = max(_last_reply_at(messages) or 0, len(known.messages))
        settled = known.extended(messages[len(known.messages) : settled_end])
        self._digested.put(scope, messages[:settled_end], settled, size=settled.characters)
        whole = settled.extended(messages[settled_end:])
        tools = echo.normal_tools(request.tools)
        request = replace(request, messages=whole.messages)
        return History(request, whole.digests, whole.tool_call_ids, whole.characters, echo.digest(tools), len(tools))


def _last_reply_at(messages: Sequence[Message]) -> int | None:
    return next((at for at in reversed(range(len(messages))) if messages[at].role == "assistant"), None)
