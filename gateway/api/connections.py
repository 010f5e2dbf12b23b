"""The server's side of an HTTP connection, with a limit on how long a write may wait.

A client that stops reading would hold its call open for ever, and with it an engine that is being drained for a weight
swap. Its connection is cut instead, which the call sees as any other disconnect.
"""

import asyncio
import logging

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .. import limits

log = logging.getLogger(__name__)


class WriteTimeoutProtocol(HttpToolsProtocol):
    """The timer runs only while the socket's buffers are full, so an ordinary write pays nothing for it."""

    _write_timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_write_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_write_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_write_timer()

    def _start_write_timer(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._write_timer = self.loop.call_later(limits.WRITE_SECONDS, self._cut_if_stalled, unsent)

    def _stop_write_timer(self) -> None:
        if self._write_timer is not None:
            self._write_timer.cancel()

    def _cut_if_stalled(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._start_write_timer()
            return
        log.warning("a client has not read its response for %g s, so its connection is cut", limits.WRITE_SECONDS)
        self.transport.abort()  # `close` would wait for the unsent bytes
