"""Checks one record, and reads it as a conversation with a reward.

Invariants:
- The messages are read by the chat protocol's own reader, so they mean what they would in a request.
- The id is a digest of what was read. Changing what goes into it would import known episodes a second time.
- The id does not depend on where the reward is taken from, so importing a file again can correct its rewards.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from forgeway import jsontext, textfiles

from ..conversation import Message, Refusal, Request, Tool
from ..protocols import chat
from .files import BadRecord, parse_if_json
from .formats import as_chat
from .formats.protocols import chat_tools
from .notes import Notes
from .rewards import RewardFlags, as_number, read_reward

_FIELDS = {"messages", "traj", "tools", "reward", "task", "task_id", "domain", "user", "safety_identifier", "metadata"}


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    id: str
    """The same record has the same id in any file."""
    id_in_0_1: str | None
    """The id that release 0.1 gave the record, if it could read it."""
    messages: list[Message]
    masked: frozenset[int]
    """The indexes of the messages that have `weight: 0`. They are context, and are not trained on."""
    tools: list[Tool]
    reward: float | None
    task: str
    domain: str | None
    subject: str | None
    metadata: dict[str, Any]
    notes: Notes


def read_trajectory(written: Any, default_tools: Any, reward_flags: RewardFlags | None = None) -> Trajectory:
    if isinstance(written, textfiles.BadLine):
        raise BadRecord(written.problem)
    notes = Notes()
    try:
        record = as_chat(written, notes)
        request = _read_request(record, default_tools)
    except Refusal as refusal:
        hint = "; use system, developer, user, assistant or tool" if str(refusal.param).endswith(".role") else ""
        raise BadRecord(refusal.message.rstrip(".") + hint) from None
    if request.dropped_tools:
        notes.add("tools that the provider hosts, such as its web search, are left out")
    if not request.tools and any(message.tool_calls for message in request.messages):
        notes.add("tools are called but none is listed, so the prompts describe none; list them with --tools")
    fields = _fields(record, request, notes)
    return Trajectory(
        id=_id(record, request, fields),
        id_in_0_1=_id_in_0_1(written, default_tools),
        messages=request.messages,
        masked=frozenset(_masked(record)),
        reward=read_reward(record, reward_flags or RewardFlags(), notes),
        notes=notes,
        **fields,
    )


def _fields(record: dict[str, Any], request: Request, notes: Notes) -> dict[str, Any]:
    return {
        "tools": request.tools,
        "task": _name(record.get("task")) or _name(record.get("task_id")) or _digest(_opening(record, request))[:16],
        "domain": _name(record.get("domain")),
        "subject": request.subject,
        "metadata": _metadata(record, notes),
    }


def _masked(record: dict[str, Any]) -> list[int]:
    return [index for index, message in enumerate(record["messages"]) if message.get("weight") == 0]


def _id(record: dict[str, Any], request: Request, fields: dict[str, Any]) -> str:
    messages = [message.to_chat() for message in request.messages]
    return f"imported_{_digest([messages, _masked(record), fields | {'reward': as_number(record.get('reward'))}])}"


def _id_in_0_1(record: Any, default_tools: Any) -> str | None:
    """Release 0.1 read a record as plain chat messages, and passed over fields such as `thinking` and `system`."""
    record = {"messages": record} if isinstance(record, list) else record
    body = {key: record.get(key) for key in ("user", "safety_identifier")}
    body["messages"] = parse_if_json(record.get("messages") or record.get("traj"))
    body["tools"] = parse_if_json(record.get("tools")) or default_tools
    try:
        request = chat.read(body | {"model": "imported"}).request
    except Refusal:
        return None
    record = record | {"messages": [message | {"is_demo": False} for message in body["messages"]]}
    return _id(record, request, _fields(record, request, Notes()))


def _read_request(record: dict[str, Any], default_tools: Any) -> Request:
    body = {key: record.get(key) for key in ("messages", "user", "safety_identifier", "functions")}
    tools = chat_tools(record.get("tools")) or chat_tools(default_tools)
    request = chat.read(body | {"model": "imported", "tools": tools}).request
    for index, message in enumerate(record["messages"]):
        if message["role"] != "assistant" and message.get("content") is None and _has_other_text(message):
            raise BadRecord(f"messages[{index}] has no content; put its text there, or an empty string")
        if message.get("weight") not in (None, 0, 1):
            raise BadRecord(f"messages[{index}].weight must be 0 or 1")
    return request


def _has_other_text(message: dict[str, Any]) -> bool:
    """Whether its text may be under a wrong name. If not, it is empty: Parquet cannot tell a null from no field."""
    return any(value for name, value in message.items() if name not in ("role", "name", "tool_call_id", "weight"))


def _opening(record: dict[str, Any], request: Request) -> list[dict[str, Any]]:
    """The messages up to the user's first. A demonstration does not count, because many tasks share it."""
    pairs = zip(request.messages, record["messages"], strict=True)
    own = [message.to_chat() for message, raw in pairs if not raw.get("is_demo")]
    first_user = next((index for index, message in enumerate(own) if message["role"] == "user"), 0)
    return own[: first_user + 1]


def _name(value: Any) -> str | None:
    """A task or a domain as text. A table may have turned the id 7 into 7.0."""
    if not isinstance(value, str | int | float):
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return jsontext.storable(str(value)) or None


def _metadata(record: dict[str, Any], notes: Notes) -> dict[str, Any]:
    """The record's `metadata`, and its other strings and numbers. Nested fields may be large, or hold the answer."""
    extra = {key: value for key, value in record.items() if key not in _FIELDS and isinstance(value, str | int | float)}
    notes.unread_fields.update(
        key for key, value in record.items() if value and key not in _FIELDS and key not in extra
    )
    given = parse_if_json(record.get("metadata"))
    metadata = extra | given if isinstance(given, dict) else extra
    metadata.pop("sft_version", None)  # it names a version of the experiment that exported the episode
    return metadata


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
