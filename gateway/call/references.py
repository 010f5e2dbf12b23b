"""Filling in the parts of earlier replies that a request names by id, as Responses' `item_reference` does.

A caller can refer only to replies that it could also continue: those of its episode or, on the bare `/v1`, of its key.
"""

import asyncio

from msgspec.structs import replace

from forgeway import jsontext
from forgeway.pool import Pool

from ..conversation import Message, Reference, Refusal, Request


async def resolved_messages(pool: Pool, request: Request, episode_id: str | None, owner: bytes) -> list[Message]:
    """The request's messages, whole. Only a request that has references makes a query."""
    if not request.references:
        return request.messages
    stored = await pool.calls.replies({reference.call_id for reference in request.references}, episode_id, owner)
    return await asyncio.to_thread(_with_references, request, stored)


def _with_references(request: Request, stored: dict[str, str]) -> list[Message]:
    replies = {call_id: Message.from_chat(jsontext.loads(reply)) for call_id, reply in stored.items()}
    messages = list(request.messages)
    for reference in request.references:
        if reference.call_id not in replies:
            raise _not_found(reference)
        messages[reference.at] = _filled(messages[reference.at], reference, replies[reference.call_id])
    return messages


def _filled(message: Message, reference: Reference, reply: Message) -> Message:
    if reference.part == "content":
        return replace(message, content=reply.content)
    if reference.part == "reasoning":
        return replace(message, reasoning=reply.reasoning)
    sampled = next((call for call in reply.tool_calls if call.id == reference.tool_call_id), None)
    if sampled is None:
        raise _not_found(reference)
    return replace(message, tool_calls=tuple(sampled if call.id == sampled.id else call for call in message.tool_calls))


def _not_found(reference: Reference) -> Refusal:
    why = f"there is no such item of the response {reference.call_id!r} under this base URL and key; send it whole"
    return Refusal(404, "item_not_found", why, param="input")
