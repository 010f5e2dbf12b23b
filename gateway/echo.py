"""Recognising our own replies in what a client sends back. Pure.

Clients trim text, drop reasoning and write arguments anew, and none of that changes what was said. Ids only nominate.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from forgeway import jsontext
from forgeway.pool.calls import Earlier

from .conversation import Message, Tool

DIGEST_BYTES = 12


class Echo(NamedTuple):
    call: Earlier
    reply: Message
    appended: str
    """Text that the client added to the reply."""


def digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(b"%d:%b" % (len(part), part) for part in parts)).digest()[:DIGEST_BYTES]


def tools_digest(tools: Sequence[Tool]) -> bytes:
    return digest(jsontext.dumps(tools, sort_keys=True))


def histories(messages: Sequence[Message]) -> list[bytes]:
    """Item n is the digest of the first n messages."""
    running = hashlib.sha256()
    digests = [running.digest()[:DIGEST_BYTES]]
    for message in messages:
        text = normal(message).encode("utf-8", "surrogatepass")
        running.update(b"%d:" % len(text))
        running.update(text)
        digests.append(running.digest()[:DIGEST_BYTES])
    return digests


def normal(message: Message) -> str:
    """Equal for messages that say the same."""
    calls = "".join(f"{call.name!r}({_normal_arguments(call.arguments)})" for call in message.tool_calls)
    return f"{message.role}[{len(message.tool_calls)}]{calls}: {message.content.strip()}"


def tool_call_id(call_id: str, index: int) -> str:
    return f"{call_id}_{index}"


def nominated(message: Message) -> str | None:
    """The call whose tool-call ids the message carries, if they are ours."""
    call_id = message.tool_calls[0].id.rpartition("_")[0] if message.tool_calls else ""
    return call_id if call_id.startswith("call_") and len(call_id) == 32 and call_id.isascii() else None


def find_echoes(message: Message, candidates: Sequence[Earlier], preferred: str | None = None) -> list[Echo]:
    """The replies among the candidates that the message echoes equally well, the likeliest first."""
    echoes = []
    for call in candidates:
        reply = Message.from_chat(jsontext.loads(call.reply))
        if call.reply_tokens and (appended := appended_text(message, reply, call.overhang or "")) is not None:
            echoes.append(Echo(call, reply, appended))
    preferred = preferred or nominated(message)
    if named := [echo for echo in echoes if echo.call.id == preferred or echo.call.id in message.content]:
        return named
    fewest = min((len(echo.appended) for echo in echoes), default=0)
    closest = [echo for echo in echoes if len(echo.appended) == fewest]
    return sorted(closest, key=lambda echo: (echo.call.delivered, not echo.call.child_id, echo.call.id), reverse=True)


def appended_text(message: Message, reply: Message, overhang: str = "") -> str | None:
    """What the message adds to the reply's sampled text; None if it is no echo of that reply."""
    if message.role != "assistant":
        return None
    if normal(message) == normal(reply):
        return ""
    said, text = reply.content.strip(), message.content.lstrip()
    if message.tool_calls or not text.startswith(said):
        return None
    if reply.tool_calls:
        # Some clients write the calls into the text, in a form of their own.
        return "" if all(call.id in text and call.name in text for call in reply.tool_calls) else None
    if not said:
        return None
    rest = text[len(said) :]
    for sampled in (reply.content[len(reply.content.rstrip()) :], overhang):
        rest = rest[len(os.path.commonprefix([rest, sampled])) :]
    return rest


def _normal_arguments(arguments: str) -> str:
    try:
        return jsontext.dumps(_normal_numbers(jsontext.loads(arguments.strip() or "{}")), sort_keys=True).decode()
    except (ValueError, RecursionError):
        return arguments.strip()


def _normal_numbers(value: object) -> object:
    """JavaScript writes 1.0 back as 1. Compared as JSON text, false still differs from 0."""
    if isinstance(value, dict):
        return {key: _normal_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normal_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
