"""Reading a provider's reply in each protocol, whole or event by event. Pure.

Invariants:
- A stream is put together into the body that the unstreamed call would have had, so both are read in one way.
- The message is read by the protocol's own request reader, so it equals what the client sends back in its next request.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from msgspec import Struct, convert

from ..conversation import Delta, FinishReason, Message
from ..protocols import chat, messages, responses
from .provider import DONE, Json

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
"""What a reader raises, besides `Refusal`, for JSON that is not of its protocol."""

_QUESTION = {"role": "user", "content": "?"}
"""The request readers refuse a history with nothing in it, and a reply may be empty."""


class Answer(Struct, frozen=True, kw_only=True):
    """What a provider replied."""

    message: Message
    cut_off: bool
    id: str | None
    """The provider's own id for the reply."""
    prompt_tokens: int
    """By the provider's count, as are the others. They are 0 if it gave none."""
    completion_tokens: int
    cached_tokens: int

    @property
    def finish_reason(self) -> FinishReason:
        if self.cut_off:
            return "length"
        return "tool_calls" if self.message.tool_calls else "stop"


class ReplyReader(ABC):
    """Reads one reply."""

    def __init__(self) -> None:
        self.is_decisive = False
        """Whether the stream has come to a tool call or to the reply's end, on which a client acts at once."""
        self.has_ended = False

    @abstractmethod
    def feed(self, event: Json) -> list[Delta]:
        """Take the next event. Only chat's reader returns the text in it, as only chat is translated."""

    @abstractmethod
    def body(self) -> Json | None:
        """The events as one unstreamed reply, or None if the stream was cut short."""

    @abstractmethod
    def read(self, body: Json) -> Answer: ...

    @abstractmethod
    def envelope(self, event: Json) -> Json | None:
        """The object in the event that has the reply's id and model."""


class ChatReader(ReplyReader):
    def __init__(self) -> None:
        super().__init__()
        self._fields: Json = {}
        self._finish_reason: str | None = None
        self._texts: dict[str, list[str]] = {"reasoning": [], "text": []}
        self._calls: list[Json] = []
        self._call_at: dict[int | None, Json] = {}

    def feed(self, event: Json) -> list[Delta]:
        if event is DONE:
            self.is_decisive = self.has_ended = True
            return []
        self._fields |= {name: event[name] for name in ("id", "usage") if event.get(name)}
        choice = (event.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
        self.is_decisive = bool(self._calls or self._finish_reason)
        texts = [
            Delta("reasoning", convert(delta.get("reasoning_content") or delta.get("reasoning") or "", str)),
            Delta("text", convert(delta.get("content") or delta.get("refusal") or "", str)),
        ]
        for one in texts:
            self._texts[one.kind].append(one.text)
        return [one for one in texts if one.text]

    def _add_to_call(self, piece: Json) -> None:
        call = self._call_at.get(piece.get("index"))
        # Some providers give every call the same index, or none, so a new id starts a new call too.
        if call is None or (call["id"] and piece.get("id") and piece["id"] != call["id"]):
            call = self._call_at[piece.get("index")] = {"id": None, "name": "", "arguments": []}
            self._calls.append(call)
        function = piece.get("function") or {}
        call["id"] = piece.get("id") or call["id"]
        call["name"] = function.get("name") or call["name"]
        call["arguments"].append(function.get("arguments") or "")

    def body(self) -> Json | None:
        if not (self._finish_reason or self.has_ended):
            return None
        calls = [
            {"id": call["id"], "function": {"name": call["name"], "arguments": "".join(call["arguments"])}}
            for call in self._calls
        ]
        reasoning, text = "".join(self._texts["reasoning"]), "".join(self._texts["text"])
        message = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
        return self._fields | {"choices": [{"message": message, "finish_reason": self._finish_reason}]}

    def read(self, body: Json) -> Answer:
        choice, usage = body["choices"][0], body.get("usage") or {}
        if choice.get("finish_reason") in ("error", "abort"):
            raise ValueError("the reply was aborted")
        written = choice["message"]
        message = written | {"role": "assistant", "content": written.get("content") or written.get("refusal")}
        return Answer(
            message=chat.read({"model": "upstream", "messages": [message]}).request.messages[0],
            cut_off=choice.get("finish_reason") in ("length", "content_filter"),
            id=convert(body.get("id"), str | None),
            prompt_tokens=_count(usage, "prompt_tokens"),
            completion_tokens=_count(usage, "completion_tokens"),
            cached_tokens=_count(usage.get("prompt_tokens_details") or {}, "cached_tokens"),
        )

    def envelope(self, event: Json) -> Json | None:
        return event


class MessagesReader(ReplyReader):
    _TEXT_FIELDS = ("text", "thinking", "partial_json")

    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)

    def feed(self, event: Json) -> list[Delta]:
        match event["type"]:
            case "message_start":
                self._message = dict(event["message"])
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                self.is_decisive |= event["content_block"]["type"] == "tool_use"
            case "content_block_delta":
                for field in event["delta"].keys() & self._TEXT_FIELDS:
                    self._pieces[event["index"], field].append(event["delta"][field])
            case "message_delta":
                counted = {name: count for name, count in (event.get("usage") or {}).items() if count}
                self._message |= event["delta"] | {"usage": (self._message.get("usage") or {}) | counted}
                self.is_decisive = True
            case "message_stop":
                self.is_decisive = self.has_ended = True
        return []

    def body(self) -> Json | None:
        if not self.has_ended:
            return None
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, field), pieces in self._pieces.items():
            if field == "partial_json":
                blocks[index]["input"] = "".join(pieces)
            else:
                blocks[index][field] = blocks[index].get(field, "") + "".join(pieces)
        return self._message | {"content": list(blocks.values())}

    def read(self, body: Json) -> Answer:
        history, usage = [{"role": "assistant", "content": body["content"]}], body.get("usage") or {}
        cached = _count(usage, "cache_read_input_tokens")
        return Answer(
            message=messages.read({"model": "upstream", "messages": history}).request.messages[0],
            cut_off=body.get("stop_reason") not in ("end_turn", "stop_sequence", "tool_use"),
            id=convert(body.get("id"), str | None),
            prompt_tokens=_count(usage, "input_tokens") + _count(usage, "cache_creation_input_tokens") + cached,
            completion_tokens=_count(usage, "output_tokens"),
            cached_tokens=cached,
        )

    def envelope(self, event: Json) -> Json | None:
        return event.get("message")


class ResponsesReader(ReplyReader):
    def __init__(self) -> None:
        super().__init__()
        self._response: Json | None = None

    def feed(self, event: Json) -> list[Delta]:
        if event["type"] == "response.output_item.added":
            self.is_decisive |= event["item"]["type"] not in ("message", "reasoning")
        elif event["type"] in ("response.completed", "response.incomplete"):
            self._response = dict(event["response"])
            self.is_decisive = self.has_ended = True
        return []

    def body(self) -> Json | None:
        return self._response

    def read(self, body: Json) -> Answer:
        if body.get("status") not in (None, "completed", "incomplete"):
            raise ValueError(f"its status is {body['status']}")
        parts = responses.read({"model": "upstream", "input": [_QUESTION, *body["output"]]}).request.messages[1:]
        text, reasoning = "".join(part.content for part in parts), "".join(part.reasoning for part in parts)
        usage = body.get("usage") or {}
        return Answer(
            message=Message("assistant", text, reasoning, tuple(call for part in parts for call in part.tool_calls)),
            cut_off=body.get("status") == "incomplete",
            id=convert(body.get("id"), str | None),
            prompt_tokens=_count(usage, "input_tokens"),
            completion_tokens=_count(usage, "output_tokens"),
            cached_tokens=_count(usage.get("input_tokens_details") or {}, "cached_tokens"),
        )

    def envelope(self, event: Json) -> Json | None:
        return event.get("response")


READERS: dict[str, type[ReplyReader]] = {"chat": ChatReader, "messages": MessagesReader, "responses": ResponsesReader}


def _count(usage: dict[str, Any], name: str) -> int:
    return int(usage.get(name) or 0)
