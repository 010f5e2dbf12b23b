"""One call's trip to its provider: the request that is sent, and the reply that is streamed to the client meanwhile.

A client that speaks the provider's protocol has its own body forwarded and gets the provider's own reply. For any other,
the request is translated into chat completions, and the reply is written as the policy's would be.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from forgeway import jsontext
from forgeway.pool import Pool

from ..call.placement import Caller
from ..call.response import ResponseWriter
from ..conversation import Head, Refusal, Request
from ..protocols import Exchange, WireProtocol
from .provider import Json, Provider
from .relay import Relay
from .replies import MALFORMED, READERS, Answer
from .translation import as_chat_request


class Incoming(NamedTuple):
    """A client's request for an upstream."""

    path: str
    protocol: WireProtocol
    exchange: Exchange
    raw: bytes
    headers: Mapping[str, str]
    caller: Caller


class Forwarding:
    def __init__(self, incoming: Incoming, provider: Provider) -> None:
        self.incoming = incoming
        self.provider = provider
        self._reader = READERS[provider.settings.protocol]()
        self._relay = None
        if incoming.protocol.name == provider.settings.protocol:
            self._relay = Relay(incoming.exchange, self._reader)
        self.exchange: Exchange = self._relay or incoming.exchange
        """What writes the client's response."""

    def unsent_fields(self) -> dict[str, object]:
        """The client's fields that have no place in a translated request."""
        request = self.exchange.request
        hosted = {"hosted_tools": request.dropped_tools} if request.dropped_tools else {}
        return {} if self._relay else request.overridden | hosted

    async def providers_request(self, request: Request, pool: Pool) -> Json:
        """`request` has all its messages, including those that the client only referred to."""
        model, spoken = {"model": self.provider.model}, self.provider.settings.protocol
        if self._relay:
            body: Json = await asyncio.to_thread(jsontext.loads, self.incoming.raw)
            if request.previous_id is not None:
                body["previous_response_id"] = await self._providers_id(request.previous_id, pool)
            return body | model
        if spoken != "chat":
            problem = (
                f"speaks {spoken}, into which a request in {self.incoming.protocol.name} is not translated; call it "
                f'in {spoken}, or give it a URL that takes chat completions and protocol = "chat"'
            )
            raise self.provider.failure(problem, 400, "unsupported")
        return model | await asyncio.to_thread(as_chat_request, request, self.provider.settings)

    async def ask(self, body: Json, head: Head, writer: ResponseWriter) -> Answer:
        headers = self.incoming.headers if self._relay else {}
        if self.exchange.request.stream:
            reply = await self._stream(body, headers, head, writer)
        else:
            reply = await self.provider.post(body, headers)
        with self._reading():
            answer = self._reader.read(reply)
        if self._relay:
            self._relay.providers_body = reply
            return answer
        # The other protocols need an id for each tool call, and some chat servers give none.
        calls = (replace(one, id=one.id or f"{head.id}_{at}") for at, one in enumerate(answer.message.tool_calls))
        return replace(answer, message=replace(answer.message, tool_calls=tuple(calls)))

    async def _stream(self, body: Json, headers: Mapping[str, str], head: Head, writer: ResponseWriter) -> Json:
        async with aclosing(self.provider.stream(body, headers)) as events:
            async for event in events:
                with self._reading():
                    deltas = self._reader.feed(event)
                    passed = self._relay and self._relay.pass_on(event, head)
                if passed:
                    await writer.events(passed)
                elif not self._relay:
                    await writer.deltas(deltas)
                if self._reader.has_ended:
                    break
        with self._reading():
            whole = self._reader.body()
        if whole is None:
            raise self.provider.failure("ended its stream before the reply was complete; try again")
        return whole

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (Refusal, *MALFORMED) as error:
            problem = f"sent no usable reply in {self.provider.settings.protocol} ({type(error).__name__}: {error})"
            raise self.provider.failure(f"{problem}; check its url and its protocol") from None

    async def _providers_id(self, call_id: str, pool: Pool) -> str:
        if providers_id := await pool.calls.providers_id(call_id, self.provider.name):
            return providers_id
        problem = f"did not write the response {call_id!r}; send the whole history instead"
        raise self.provider.failure(problem, 404, "previous_response_not_found")
