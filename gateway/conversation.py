"""Requests and replies in a form that belongs to no protocol.

The modules in `protocols` translate to and from these types. The rest of the gateway sees only these, so a conversation
gives the same tokens in every protocol.
"""

from collections.abc import Sequence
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
    withheld_calls: int = 0
    """How many further tool calls the model wrote in this reply, after the only one that the client allowed."""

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
        if self.withheld_calls:
            chat["withheld_calls"] = self.withheld_calls
        return chat

    @classmethod
    def from_chat(cls, chat: dict[str, Any]) -> "Message":
        """The inverse of `to_chat`."""
        calls = tuple(ToolCall(id=call["id"], **call["function"]) for call in chat.get("tool_calls", ()))
        reasoning, withheld = chat.get("reasoning_content", ""), chat.get("withheld_calls", 0)
        return cls(chat["role"], chat["content"] or "", reasoning, calls, chat.get("tool_call_id"), withheld)


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Put the results of parallel calls in the order of their calls.

    Clients send results as their tools finish, but most chat templates write no ids, so the model pairs them by position.
    A result whose id names none of the calls stays where it is, as do all results if the calls' ids are not unique.
    """
    ordered = list(messages)
    for at, message in enumerate(messages):
        if len(message.tool_calls) < 2:
            continue
        ranks: dict[str | None, int] = {call.id: rank for rank, call in enumerate(message.tool_calls)}
        if len(ranks) < len(message.tool_calls):
            continue
        end = next((later for later in range(at + 1, len(messages)) if messages[later].role == "assistant"), None)
        places = [place for place in range(at + 1, end or len(messages)) if messages[place].tool_call_id in ranks]
        results = sorted((messages[place] for place in places), key=lambda result: ranks[result.tool_call_id])
        for place, result in zip(places, results, strict=True):
            ordered[place] = result
    return ordered


class Reference(Struct, frozen=True):
    """A part of an earlier reply that a request names instead of sending it."""

    at: int
    """The index of the request's message that lacks the part."""
    call_id: str
    part: Literal["content", "reasoning", "tool_call"]
    """A tool call is in the message already, with nothing but its id."""
    tool_call_id: str | None = None


class Sampling(Struct, frozen=True, kw_only=True):
    """The sampling parameters. None means that the client gave no value."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    """Whether the reply keeps the stop string that ended it."""
    json_schema: dict[str, Any] | None = None
    """The client's schema for an answer. `call.sampling.reply_schema` says whether it applies to this reply."""


class Request(Struct, frozen=True, kw_only=True):
    model: str
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    """The tool that must be called, if `tool_choice` is `required` and the client named one."""
    parallel_calls: bool = True
    """If not, the client gets only the first tool call of the reply."""
    sampling: Sampling = Sampling()
    logprobs: bool = False
    """Whether the client wants the logprob of each sampled token."""
    top_logprobs: int = 0
    """How many of the likeliest tokens it wants beside each."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, over those of `gateway.chat_template_kwargs`."""
    overridden: dict[str, Any] = field(default_factory=dict)
    """Fields that the gateway cannot follow. The call records them, unless it is refused for one (see `protocols.flags`)."""
    stream: bool = False
    subject: str | None = None
    """The end user whom the call is about. Their data can be erased by this name."""
    previous_id: str | None = None
    """An earlier call that this one continues. The gateway puts its messages and its reply before `messages`."""
    references: tuple[Reference, ...] = ()
    """What the gateway has to fill into `messages` from stored replies."""
    instructions: str | None = None
    """A system message for this call only: it comes first, and a call that continues this one does not inherit it."""
    dropped_tools: tuple[str, ...] = ()
    """Hosted tools that the client offered and that we cannot serve."""


class Delta(Struct, frozen=True):
    """A piece of a reply that may be streamed before the call is stored. Tool calls are never sent that early."""

    kind: Literal["reasoning", "text"]
    text: str


class Head(Struct, frozen=True, kw_only=True):
    """What is known of a reply before its first token."""

    id: str
    model: str
    created: int
    prompt_tokens: int
    prompt_ids: Sequence[int] = ()


class TokenLogprob(Struct, frozen=True):
    text: str
    """What the token adds to the reply. A character of several tokens comes with the last of them."""
    logprob: float
    top: tuple["TokenLogprob", ...] = ()
    """The likeliest tokens at its place, best first. Each has the text that it has alone."""


class Reply(Struct, frozen=True, kw_only=True):
    """The reply of a stored call. The deltas of each kind join to exactly its message's reasoning and content."""

    head: Head
    message: Message
    finish_reason: FinishReason
    stop_sequence: str | None = None
    completion_tokens: int
    completion_ids: Sequence[int] = ()
    cached_tokens: int = 0
    logprobs: list[TokenLogprob] | None = None
    """One for each sampled token, if the client asked for them."""


class Refusal(Exception):
    """An error to send to the client. Each protocol writes it in its own format."""

    def __init__(self, status: int, code: str, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
