"""Writing one call's response, as JSON or as a stream, and noticing when the client disconnects.

A stream opens only with its first token or first heartbeat, so that an early failure still gets its HTTP status.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from starlette.types import Receive, Send

from forgeway import jsontext

from ..conversation import Delta, Head, Refusal, Reply
from ..protocols import Exchange, WireProtocol

HEARTBEAT_SECONDS = 5.0


async def send_json(send: Send, status: int, body: Any, headers: Mapping[str, str] | None = None) -> None:
    content = jsontext.dumps(body)
    fields = {"content-type": "application/json", "content-length": str(len(content)), **(headers or {})}
    await _start(send, status, fields)
    await send({"type": "http.response.body", "body": content})


async def send_refusal(send: Send, protocol: WireProtocol, refusal: Refusal) -> None:
    headers = {"retry-after": "1"} if refusal.status == 503 else {}
    await send_json(send, refusal.status, protocol.error_body(refusal), headers)


async def _start(send: Send, status: int, headers: Mapping[str, str]) -> None:
    fields = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": fields})


class ResponseWriter:
    def __init__(self, receive: Receive, send: Send, protocol: WireProtocol, exchange: Exchange) -> None:
        self.protocol = protocol
        self.version = 0
        """The version that serves the call. It can change until the first token, so the headers read it late."""
        self.replied = False
        self.on_disconnect: Callable[[], object] | None = None
        self._stream = exchange.request.stream
        self._send = send
        self._exchange = exchange
        self._head: Head | None = None
        self._episode_id = ""
        self._open = False
        self._writing = asyncio.Lock()
        self._heartbeats: asyncio.Task[None] | None = None
        # The body has been read, so the next ASGI message can only be the client's disconnect.
        self._disconnect = asyncio.ensure_future(receive())
        self._disconnect.add_done_callback(lambda _: self.on_disconnect and self.on_disconnect())

    @property
    def disconnected(self) -> bool:
        return self._disconnect.done()

    def begin(self, head: Head, episode_id: str, version: int) -> None:
        self._head, self._episode_id, self.version = head, episode_id, version
        if self._stream:
            self._heartbeats = asyncio.create_task(self._send_heartbeats())

    async def deltas(self, deltas: list[Delta]) -> None:
        if self._stream and (deltas or not self._open):
            await self._write(lambda: b"".join(map(self._exchange.delta, deltas)))

    async def events(self, events: bytes) -> None:
        """Stream events that are written already."""
        await self._write(lambda: events)

    async def reply(self, reply: Reply) -> None:
        if self._stream:
            await self._write(lambda: self._exchange.close(reply), last=True)
        else:
            await send_json(self._send, 200, self._exchange.body(reply), self._headers())
        self.replied = True

    async def refuse(self, refusal: Refusal) -> None:
        if self._open:
            await self._write(lambda: self._exchange.fail(refusal), last=True)
        else:
            self.close()
            await send_refusal(self._send, self.protocol, refusal)

    def close(self) -> None:
        self.on_disconnect = None
        self._disconnect.cancel()
        if self._heartbeats:
            self._heartbeats.cancel()

    def _headers(self) -> dict[str, str]:
        return {"x-forgeway-episode": self._episode_id, "x-forgeway-version": str(self.version)}

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._write(self._exchange.heartbeat)

    async def _write(self, events: Callable[[], bytes], *, last: bool = False) -> None:
        """Events are numbered as they are built, so they are built under the lock, in the order in which they are sent."""
        assert self._head is not None
        async with self._writing:
            opening = b""
            if not self._open:
                self._open = True
                stream = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
                await _start(self._send, 200, stream | self._headers())
                opening = self._exchange.open(self._head)
            if last and self._heartbeats:
                self._heartbeats.cancel()
            await self._send({"type": "http.response.body", "body": opening + events(), "more_body": not last})
