"""The neutral form of a request and its reply. Protocol modules translate to and from it; nothing else knows them."""

from typing import Any, Literal

from msgspec import Struct, field

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "length", "tool_calls"]
Tool = dict[str, Any]
"""As in chat completions: `{"type": "function", "function": {"name", "description"?, "parameters"?}}`."""


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """JSON text, or whatever the model or the client wrote in its place."""


class Message(Struct, frozen=True):
    """Text is as the client sent it: parts are joined, but nothing is trimmed, and NUL and lone surrogates stay."""

    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None

    def to_chat(self) -> dict[str, Any]:
        """The message in chat format, as the pool stores it."""
        chat: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning:
            chat["reasoning_content"] = self.reasoning
        if self.tool_calls:
            chat["content"] = self.content or None
            chat["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        if self.tool_call_id is not None:
            chat["tool_call_id"] = self.tool_call_id
        return chat

    @classmethod
    def from_chat(cls, chat: dict[str, Any]) -> "Message":
        """The inverse of `to_chat`."""
        calls = tuple(ToolCall(id=call["id"], **call["function"]) for call in chat.get("tool_calls", ()))
        reasoning = chat.get("reasoning_content", "")
        return cls(chat["role"], chat["content"] or "", reasoning, calls, chat.get("tool_call_id"))


class Sampling(Struct, frozen=True, kw_only=True):
    """None is a value that the client did not give."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    json_schema: dict[str, Any] | None = None
    """A grammar for the reply. Such a call is served but not trained."""


class Request(Struct, frozen=True, kw_only=True):
    model: str
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    """With `required`: the one tool that must be called."""
    sampling: Sampling = Sampling()
    stream: bool = False
    subject: str | None = None
    previous_id: str | None = None
    """A call whose messages and reply come before `messages`; the gateway puts them there."""
    instructions: str | None = None
    """With `previous_id` too: a system turn that leads this call's messages and is not handed on to the next."""
    dropped_tools: tuple[str, ...] = ()
    """Hosted tools that the client offered and that we cannot serve."""


class Delta(Struct, frozen=True):
    """A piece of a reply that may go out before the call is stored. Tool calls never do."""

    kind: Literal["reasoning", "text"]
    text: str


class Head(Struct, frozen=True, kw_only=True):
    """What is known of a reply before its first token."""

    id: str
    model: str
    created: int
    prompt_tokens: int


class Reply(Struct, frozen=True, kw_only=True):
    """A stored call. The deltas of each kind join to exactly `message.reasoning` and `message.content`."""

    head: Head
    message: Message
    finish_reason: FinishReason
    stop_sequence: str | None = None
    completion_tokens: int
    cached_tokens: int = 0


class Refusal(Exception):
    """A request that is not served. Each protocol gives it its own shape."""

    def __init__(self, status: int, code: str, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
