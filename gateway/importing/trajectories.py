"""One record as a conversation with a reward. Its messages are read as the chat route reads a request's."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forgeway import jsontext

from ..conversation import Message, Refusal, Tool
from ..protocols import chat
from .files import BadRecord

_READ = {"messages", "traj", "tools", "reward", "task", "task_id", "domain", "user", "safety_identifier", "metadata"}


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    id: str
    """A digest of what was read, so that the same record is the same episode in any file."""
    messages: list[Message]
    context: frozenset[int]
    """The assistant's messages that have `weight: 0`."""
    tools: list[Tool]
    reward: float | None
    task: str
    domain: str | None
    subject: str | None
    metadata: dict[str, Any]


def read_trajectory(record: Any, default_tools: Any) -> Trajectory:
    if isinstance(record, BadRecord):
        raise record
    if isinstance(record, list):
        record = {"messages": record}
    raw = _unquoted(record.get("messages") or record.get("traj")) if isinstance(record, dict) else None
    if not raw:
        raise BadRecord('it has no messages; write an episode as {"messages": [{"role": …, "content": …}, …]}')
    body = {key: record.get(key) for key in ("user", "safety_identifier", "functions")}
    try:
        tools = _unquoted(record.get("tools")) or default_tools
        request = chat.read(body | {"model": "imported", "messages": raw, "tools": tools}).request
    except Refusal as refusal:
        roles = "; use system, developer, user, assistant or tool" if str(refusal.param).endswith(".role") else ""
        raise BadRecord(refusal.message.rstrip(".") + roles) from None
    for index, message in enumerate(raw):
        if message.get("function_call"):
            raise BadRecord(f"messages[{index}] has the deprecated function_call; write it as tool_calls")
        if message["role"] != "assistant" and "content" not in message:
            raise BadRecord(f"messages[{index}] has no content; put its text there, or an empty string")
        if message.get("weight") not in (None, 0, 1):
            raise BadRecord(f"messages[{index}].weight must be 0 or 1")
    messages = [message.to_chat() for message in request.messages]
    context = sorted(index for index, message in enumerate(raw) if message.get("weight") == 0)
    opening = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    fields = {
        "tools": request.tools,
        "reward": _reward(record.get("reward")),
        "task": _name(record.get("task")) or _name(record.get("task_id")) or _digest(messages[: opening + 1])[:16],
        "domain": _name(record.get("domain")),
        "subject": request.subject,
        "metadata": _metadata(record),
    }
    identity = _digest([messages, context, fields])
    return Trajectory(id=f"imported_{identity}", messages=request.messages, context=frozenset(context), **fields)  # type: ignore[arg-type]


def _unquoted(value: Any) -> Any:
    """Data sets that were once tables hold their nested columns as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _reward(value: Any) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(reward := float(value)):
            return reward
    raise BadRecord(f"its reward is {value!r:.40}; it must be a finite number")


def _name(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return jsontext.storable(str(value)) or None if isinstance(value, str | int | float) else None


def _metadata(record: dict[str, Any]) -> dict[str, Any]:
    """Nested fields of the record's own may be large, or hold the task's answer."""
    own = {key: value for key, value in record.items() if key not in _READ and isinstance(value, str | int | float)}
    given = _unquoted(record.get("metadata"))
    metadata = own | (given if isinstance(given, dict) else {})
    metadata.pop("sft_version", None)  # it names a version of the experiment that exported the episode
    return metadata


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
