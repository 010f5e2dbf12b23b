"""The wire protocols. Each turns a request into the neutral conversation, and the reply into its own shape. Private."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..conversation import Delta, Head, Refusal, Reply, Request
from . import chat, errors, messages, responses


class Exchange(Protocol):
    """One request and its answer: either `body`, or `open`, any `delta`s and `heartbeat`s, then `close` or `fail`."""

    request: Request

    def body(self, reply: Reply) -> dict[str, Any]:
        """The unstreamed answer."""

    def open(self, head: Head) -> bytes:
        """The events that start the stream."""

    def delta(self, delta: Delta) -> bytes:
        """The events for one piece of reasoning or text. The two kinds may alternate."""

    def heartbeat(self) -> bytes:
        """What keeps this protocol's clients waiting."""

    def close(self, reply: Reply) -> bytes:
        """Tool calls, usage and the terminal events. Clients act on them at once, so the call must be stored first."""

    def fail(self, refusal: Refusal) -> bytes:
        """A stream error that the protocol's official SDK raises."""


class WireProtocol(NamedTuple):
    name: str
    path: str
    read: Callable[[dict[str, Any]], Exchange]
    """Takes the parsed body. Raises `Refusal` and nothing else, whatever the JSON."""
    error_body: Callable[[Refusal], dict[str, Any]]


PROTOCOLS: tuple[WireProtocol, ...] = (
    WireProtocol("chat", "chat/completions", chat.read, errors.openai_error),
    WireProtocol("responses", "responses", responses.read, errors.openai_error),
    WireProtocol("messages", "messages", messages.read, errors.anthropic_error),
)
