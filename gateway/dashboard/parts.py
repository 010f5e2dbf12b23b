"""A stored message as the parts that a person reads: its reasoning, its content, and each argument of its tool calls.

Invariant: previews, whole messages and the search all use these parts, so whatever is shown can be found. Pure.
"""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from forgeway.pool import Record

MAX_PREVIEW_PARTS = 24
_MAX_NESTING = 8


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "tool", "string", "json"]
    """A `tool` part holds a tool's name. The `string` and `json` parts that follow it are that call's arguments."""
    text: str
    name: str = ""


def message_parts(message: Record) -> list[Part]:
    parts = []
    if reasoning := message.get("reasoning_content"):
        parts.append(Part("reasoning", reasoning))
    if content := message.get("content"):
        parts.append(Part("content", content))
    for call in message.get("tool_calls") or ():
        parts += call_parts(call)
    return parts


def call_parts(call: Record) -> list[Part]:
    name, written = call["function"]["name"], call["function"]["arguments"]
    try:
        # The standard library keeps every digit of a long integer, which orjson does not.
        arguments = json.loads(written)
        if isinstance(arguments, dict):
            return [Part("tool", name), *(part for item in arguments.items() for part in _argument_parts(*item))]
    except (ValueError, RecursionError):
        pass
    return [Part("tool", name), Part("json", written)]


def offered_tool_parts(tools: list[Record]) -> list[Part]:
    return [Part("json", json.dumps(tool, indent=2, ensure_ascii=False)) for tool in tools]


def preview(parts: list[Part], *, lines: int, characters: int) -> Record:
    """The first parts, each cut to about this size. `hidden` counts the characters that are not there."""
    shown = [_shortened(part, lines, characters) for part in parts[:MAX_PREVIEW_PARTS]]
    hidden = sum(len(part.text) for part in parts) - sum(len(one["text"]) + len(one.get("end", "")) for one in shown)
    return {"parts": shown, "hidden": hidden}


def _argument_parts(name: str, value: Any, depth: int = 0) -> Iterator[Part]:
    if isinstance(value, str):
        yield Part("string", value, name)
        return
    text = json.dumps(value, ensure_ascii=False)
    # An escape means that some string inside, such as the code of one edit in a list, would be hard to read as JSON.
    if "\\" not in text or depth == _MAX_NESTING:
        yield Part("json", text, name)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _argument_parts(f"{name}.{key}", item, depth + 1)
    else:
        for at, item in enumerate(value):
            yield from _argument_parts(f"{name}[{at}]", item, depth + 1)


def _shortened(part: Part, lines: int, characters: int) -> Record:
    """A long text keeps its start and its `end`, where a command's output has its verdict."""
    text = part.text
    if len(text) <= 2 * characters and text.count("\n") <= 2 * lines:
        return part._asdict()
    start = "\n".join(text[:characters].split("\n")[:lines])
    end = "\n".join(text[-characters // 2 :].split("\n")[-lines // 2 :])
    return part._asdict() | {"text": start, "end": end}
