"""Passing a provider's own reply to a client that speaks the same protocol.

Providers put things in a reply that they need back unchanged, such as the signature of a thinking block. So only the
reply's id and model are replaced, with those by which the client knows the call.

Invariant: from the first tool call or the reply's end on, events are held back until `close`, when the call is stored.
"""

from ..conversation import Delta, Head, Refusal, Reply
from ..protocols import Exchange, sse
from .provider import DONE, Json
from .replies import ReplyReader


class Relay:
    """An `Exchange` that writes what the provider sent."""

    def __init__(self, exchange: Exchange, reader: ReplyReader) -> None:
        self.request = exchange.request
        self.providers_body: Json = {}
        self._exchange = exchange
        self._reader = reader
        self._held: list[bytes] = []
        self._has_passed = False
        self._own_opening = b""

    def pass_on(self, event: Json, head: Head) -> bytes:
        """What to send now, for an event that the reader has just been fed."""
        if event is DONE:
            written = b"data: [DONE]\n\n"
        else:
            if envelope := self._reader.envelope(event):
                self._rename(envelope, head)
            written = sse.data(event) if envelope is event else sse.event(event)
        if self._reader.is_decisive:
            self._held.append(written)
            return b""
        self._has_passed = True
        return written

    def body(self, reply: Reply) -> Json:
        self._rename(self.providers_body, reply.head)
        return self.providers_body

    def open(self, head: Head) -> bytes:
        self._own_opening = self._exchange.open(head)
        return b""

    def delta(self, delta: Delta) -> bytes:
        return b""  # the text is in the provider's events

    def heartbeat(self) -> bytes:
        return sse.COMMENT

    def close(self, reply: Reply) -> bytes:
        return b"".join(self._held)

    def fail(self, refusal: Refusal) -> bytes:
        # The Responses SDK does not take an error for the first event of a stream.
        opening = b"" if self._has_passed else self._own_opening
        return opening + self._exchange.fail(refusal)

    def _rename(self, envelope: Json, head: Head) -> None:
        envelope |= {"id": head.id, "model": head.model}
        if self.request.previous_id is not None:
            envelope["previous_response_id"] = self.request.previous_id
