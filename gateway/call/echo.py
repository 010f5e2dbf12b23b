"""Recognising an echo: one of our own replies, as a client sends it back in its next request. Pure.

Clients trim text, drop reasoning or move it into the text, and reformat arguments, wrap them or fill in defaults. None
of that changes what was said. A tool-call id only suggests which reply it is: the content has to match too.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from forgeway import jsontext
from forgeway.pool import EarlierCall

from ..conversation import Message, Tool, ToolCall

DIGEST_BYTES = 12

_CALL_OVERHEAD = 400
"""The characters allowed around the arguments of a tool call that a client has written into the text."""
_WHOLE_FLOAT = re.compile(rb"\d(?:\.0\b|e)")
_INLINE_REASONING = re.compile(r"<(think|thinking)>(.*?)</\1>\s*", re.DOTALL)


class Echo(NamedTuple):
    call: EarlierCall
    reply: Message
    appended: str
    """Text that the client added to the reply."""


def digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(b"%d:%b" % (len(part), part) for part in parts)).digest()[:DIGEST_BYTES]


def tools_digest(tools: Sequence[Tool]) -> bytes:
    return digest(normal_tools(tools))


def normal_tools(tools: Sequence[Tool]) -> bytes:
    return jsontext.dumps(tools, sort_keys=True)


def histories(messages: Sequence[Message]) -> list[bytes]:
    """Item n is the digest of the first n messages."""
    start = hashlib.sha256()
    return [start.digest()[:DIGEST_BYTES], *continue_digests(start, messages)[1]]


def continue_digests(earlier: "hashlib._Hash", messages: Sequence[Message]) -> tuple["hashlib._Hash", list[bytes]]:
    """The hash of a history that goes on with these messages, and its digest after each of them."""
    running, digests = earlier.copy(), []
    for message in messages:
        text = normal_form(message).encode("utf-8", "surrogatepass")
        running.update(b"%d:" % len(text))
        running.update(text)
        digests.append(running.digest()[:DIGEST_BYTES])
    return running, digests


def message_digest(message: Message) -> bytes:
    return histories([message])[1]


def normal_form(message: Message) -> str:
    """A text that is equal for messages that differ only in reasoning, outer whitespace, ids or JSON formatting."""
    calls = "".join(f"{call.name!r}({_normal_arguments(call.arguments)})" for call in message.tool_calls)
    return f"{message.role}[{len(message.tool_calls)}]{calls}: {message.content.strip()}"


def with_tool_call_ids(reply: Message, call_id: str) -> Message:
    """Give a reply's tool calls ids that start with the call's, so that an echo can name its call."""
    if not reply.tool_calls:
        return reply
    named = (replace(call, id=f"{call_id}_{index}") for index, call in enumerate(reply.tool_calls))
    return replace(reply, tool_calls=tuple(named))


def call_named_by(message: Message) -> str | None:
    """The call whose tool-call ids the message carries, if we made them."""
    call_id = message.tool_calls[0].id.rpartition("_")[0] if message.tool_calls else ""
    return call_id if call_id.startswith("call_") and len(call_id) == 32 and call_id.isascii() else None


def find_echoes(
    message: Message, candidates: Sequence[EarlierCall], preferred: str | None = None, *, tools: Sequence[Tool]
) -> list[Echo]:
    """The replies among the candidates that the message echoes equally well, the likeliest first."""
    echoes = []
    for call in candidates:
        reply = Message.from_chat(jsontext.loads(call.reply))
        has_reply = call.reply_tokens or call.is_upstream  # an upstream's may be stored as text alone
        if has_reply and (appended := appended_text(message, reply, call.overhang or "", tools)) is not None:
            echoes.append(Echo(call, reply, appended))
    preferred = preferred or call_named_by(message)
    if named := [echo for echo in echoes if echo.call.id == preferred or echo.call.id in message.content]:
        return named
    fewest = min((len(echo.appended) for echo in echoes), default=0)
    closest = [echo for echo in echoes if len(echo.appended) == fewest]
    return sorted(closest, key=lambda echo: (echo.call.delivered, not echo.call.child_id, echo.call.id), reverse=True)


def appended_text(message: Message, reply: Message, overhang: str = "", tools: Sequence[Tool] = ()) -> str | None:
    """What the message adds to the reply's sampled text; None if it is no echo of that reply."""
    if message.role != "assistant":
        return None
    sampled_text, text = reply.content.strip(), message.content.lstrip()
    if reply.reasoning and (inline := _INLINE_REASONING.match(text)) and inline[2].strip() == reply.reasoning.strip():
        text = text[inline.end() :]
    if not text.startswith(sampled_text):
        return None
    rest = text[len(sampled_text) :]
    if message.tool_calls:
        if rest.strip() or len(message.tool_calls) != len(reply.tool_calls):
            return None
        pairs = zip(message.tool_calls, reply.tool_calls, strict=True)
        return "" if all(_same_call(echoed, sampled, tools) for echoed, sampled in pairs) else None
    if reply.tool_calls:
        # The client has written the tool calls into the text. The prompt keeps the sampled tokens in place of that text,
        # so it must be too short to hold much else.
        room = sum(2 * len(json.dumps(call.arguments)) + _CALL_OVERHEAD for call in reply.tool_calls)
        return "" if len(rest) <= room and all(_written_in(call, rest) for call in reply.tool_calls) else None
    if not rest.strip():
        return ""
    if not sampled_text:
        return None
    # The trailing whitespace, and what was sampled past a stop string, are in the stored tokens already.
    for sampled in (reply.content[len(reply.content.rstrip()) :], overhang):
        rest = rest[len(os.path.commonprefix([rest, sampled])) :]
    return rest


def _same_call(echoed: ToolCall, sampled: ToolCall, tools: Sequence[Tool]) -> bool:
    if echoed.name != sampled.name:
        return False
    if echoed.arguments == sampled.arguments:
        return True
    if _normal_arguments(echoed.arguments) == _normal_arguments(sampled.arguments):
        return True
    echoed_args, sampled_args = _parsed(echoed.arguments), _parsed(sampled.arguments)
    if not isinstance(echoed_args, dict):
        return False
    # A client that cannot parse the arguments may send them back as a string, the only value of an object.
    if list(echoed_args.values()) == [sampled.arguments]:
        return True
    if not isinstance(sampled_args, dict):
        return False
    # Claude Code writes the schema's defaults into its history, which would otherwise fork at every edit of a file.
    defaults = {name: value for name, value in _defaults(sampled.name, tools) if name in echoed_args}
    return _normal_arguments(jsontext.dumps(defaults | sampled_args).decode()) == _normal_arguments(echoed.arguments)


def _defaults(name: str, tools: Sequence[Tool]) -> Iterator[tuple[str, Any]]:
    for tool in tools:
        properties = tool["function"].get("parameters", {}).get("properties")
        if tool["function"]["name"] == name and isinstance(properties, dict):
            for key, schema in properties.items():
                if isinstance(schema, dict) and "default" in schema:
                    yield key, schema["default"]


def _written_in(call: ToolCall, text: str) -> bool:
    """Some clients write a call into the text, in a form of their own. Its id, name and values must all be there."""
    if call.id not in text or call.name not in text:
        return False
    pending = [_parsed(call.arguments)]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += [*value, *value.values()] if isinstance(value, dict) else value
        elif not any(spelling in text for spelling in _spellings(value)):
            return False
    return True


def _spellings(value: object) -> tuple[str, ...]:
    """The value as plain text, as Python writes it, and as JSON does."""
    if isinstance(value, str):
        return value, repr(value), json.dumps(value), json.dumps(value, ensure_ascii=False)
    return repr(_normal_number(value)), repr(value), json.dumps(value)


def _parsed(arguments: str) -> Any:
    """The arguments as a JSON value, or the text itself if it is not JSON."""
    try:
        return jsontext.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments.strip()


def _normal_arguments(arguments: str) -> str:
    try:
        value = jsontext.loads(arguments.strip() or "{}")
        text = jsontext.dumps(value, sort_keys=True)
        # This runs on every call of the history at every request, and few have a number that needs the slow walk.
        if _WHOLE_FLOAT.search(text):
            text = jsontext.dumps(jsontext.map_leaves(value, _normal_number), sort_keys=True)
        return text.decode()
    except (ValueError, RecursionError):
        return arguments.strip()


def _normal_number(value: object) -> object:
    """JavaScript writes 1.0 back as 1. Compared as JSON text, false still differs from 0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
