"""Why a request starts a new branch of its episode, and where it first differs from the nearest earlier call. Pure."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from forgeway.pool import StoredConversation

from ..conversation import Message, Tool
from .echo import Echo, normal_form, normal_tools, tools_digest

_CONTEXT = 80
"""The characters that are shown on each side of a difference."""
_CONTEXT_TOKENS = 16
_SHOWN_MESSAGES = 4


class Fork(NamedTuple):
    reason: str
    detail: dict[str, Any]
    shared_messages: int
    """How many of the nearest call's request messages the new request keeps."""


def explain(messages: Sequence[Message], tools: Sequence[Tool], call_id: str, nearest: StoredConversation) -> Fork:
    before, now = _normal_forms(nearest, messages)
    if fork := _removal(before, now, call_id):
        return fork
    at, reply_at = common_length(before, now), len(nearest.messages)
    if at >= reply_at and tools_digest(tools) != tools_digest(nearest.tools):
        old, new = (normal_tools(offer).decode() for offer in (nearest.tools, tools))
        return Fork("tools_changed", {"call": call_id, "message": None, **_difference(old, new)}, reply_at)
    if at >= reply_at:
        reason = "reply_edited" if at < len(messages) and messages[at].role == "assistant" else "reply_dropped"
    elif at > 0 and any(message.role == "assistant" for message in messages):
        reason = "history_edited"
    else:
        reason = "new_context"
    difference = _difference("".join(before[at : at + 1]), "".join(now[at : at + 1]))
    return Fork(reason, {"call": call_id, "message": at, **difference}, min(at, reply_at))


def explain_removal(messages: Sequence[Message], call_id: str, latest: StoredConversation) -> Fork | None:
    """The fork, if the request goes on from this call's reply but has dropped or summarised messages before it."""
    return _removal(*_normal_forms(latest, messages), call_id)


def _normal_forms(stored: StoredConversation, messages: Sequence[Message]) -> tuple[list[str], list[str]]:
    before = [normal_form(Message.from_chat(message)) for message in (*stored.messages, stored.reply)]
    return before, [normal_form(message) for message in messages]


def _removal(before: list[str], now: list[str], call_id: str) -> Fork | None:
    at = common_length(before, now)
    reply_at = next((index for index in reversed(range(at, len(now))) if now[index] == before[-1]), None)
    if reply_at is None:
        return None
    old, new = before[at:], now[at : reply_at + 1]
    kept = common_length(old[::-1], new[::-1])
    dropped, inserted = old[: len(old) - kept], new[: len(new) - kept]
    # An equal reply after other messages proves little: two conversations may both hold a short answer such as "Yes".
    if len(dropped) <= len(inserted) or (inserted and kept < 2):
        return None
    was, replacement = ("\n".join(text[:_CONTEXT] for text in texts[:_SHOWN_MESSAGES]) for texts in (dropped, inserted))
    detail = {"call": call_id, "message": at, "dropped": len(dropped), "same": "", "was": was, "now": replacement}
    return Fork("history_edited", detail, at)


def explain_template(
    parent: Echo, was: Sequence[int], now: Sequence[int], at: int, decode: Callable[[Sequence[int]], str]
) -> Fork:
    """The messages extend the parent's, but were rendered anew, and differ from its tokens from `at` on."""
    parts = {"same": now[:at][-_CONTEXT_TOKENS:], "was": was[at:][:_CONTEXT_TOKENS], "now": now[at:][:_CONTEXT_TOKENS]}
    difference = {name: decode(list(ids)) for name, ids in parts.items()}
    reason = "calls_withheld" if parent.reply.withheld_calls else "template"
    return Fork(reason, {"call": parent.call.id, "token": at, **difference}, parent.call.num_messages)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _difference(old: str, new: str) -> dict[str, str]:
    at = len(os.path.commonprefix([old, new]))
    return {"same": old[max(0, at - _CONTEXT) : at], "was": old[at : at + _CONTEXT], "now": new[at : at + _CONTEXT]}
