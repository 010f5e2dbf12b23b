"""The wire protocols. Each translates a request into the types of `conversation`, and a reply back. Private.

Invariants:
- Nothing here does I/O or sees a token.
- Reading a request raises only `Refusal`, whatever the JSON is.
- A reply that a client sends back, streamed or not, is read as the message that was sent to it.
- A field that would change the reply is honoured, refused or recorded as overridden (see `flags`), never ignored.

docs/contributing.md has the steps to add one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..conversation import Delta, Head, Refusal, Reply, Request
from . import chat, errors, messages, responses
from .reading import NOTHING_EARLIER, Earlier, Images


class Exchange(Protocol):
    """One request and the writing of its response.

    An unstreamed response is one call of `body`. A stream is `open`, then any number of `delta` and `heartbeat` calls,
    then `close` or `fail`.
    """

    request: Request

    def body(self, reply: Reply) -> dict[str, Any]:
        """The unstreamed response."""

    def open(self, head: Head) -> bytes:
        """The events that start the stream."""

    def delta(self, delta: Delta) -> bytes:
        """The events for one piece of reasoning or text. The two kinds may alternate."""

    def heartbeat(self) -> bytes:
        """Something to send while there is no text, so that the client does not time out."""

    def close(self, reply: Reply) -> bytes:
        """Tool calls, usage and the terminal events. Clients act on them at once, so the call must be stored first."""

    def fail(self, refusal: Refusal) -> bytes:
        """An error in mid-stream, in a form that makes the protocol's official SDK raise."""


class Reader(Protocol):
    def __call__(self, raw: dict[str, Any], images: Images = "refuse", earlier: Earlier = NOTHING_EARLIER) -> Exchange:
        """Takes the parsed body and `gateway.images`. Raises `Refusal` and nothing else, whatever the JSON."""


class WireProtocol(NamedTuple):
    name: str
    """Stored with each call, as `calls.protocol`."""
    path: str
    """Relative to the base URL."""
    read: Reader
    history_field: str
    """The field of the body that lists the history's items."""
    read_earlier: Callable[[list[Any], Images, Earlier], Earlier]
    """Reads on through these items, as far as no later item could change the result."""
    error_body: Callable[[Refusal], dict[str, Any]]


PROTOCOLS: tuple[WireProtocol, ...] = (
    WireProtocol("chat", "chat/completions", chat.read, "messages", chat.read_earlier, errors.openai_error),
    WireProtocol("responses", "responses", responses.read, "input", responses.read_earlier, errors.openai_error),
    WireProtocol("messages", "messages", messages.read, "messages", messages.read_earlier, errors.anthropic_error),
)
