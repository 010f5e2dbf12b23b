"""Joining a stream's tokens, by leaving them unread in the socket for a moment.

The gateway's cost is per chunk, not per token, and most of it is waking up and making system calls. So after a read, a
connection is paused until the next tick of a clock that its engine's streams share, and one wake-up serves them all.

Invariants:
- No token waits longer than `JOIN_SECONDS`.
- A token that arrives on a connection that has been quiet for that long does not wait at all.
"""

import asyncio

JOIN_SECONDS = 0.1
UNJOINED_TOKENS = 8
"""A reply's first tokens are never held back. It takes more than one, since markers such as `<think>` show no text."""


class Joiner:
    def __init__(self) -> None:
        self._paused: list[asyncio.Transport] = []

    def pause_until_tick(self, transport: asyncio.Transport) -> None:
        if not self._paused:
            asyncio.get_running_loop().call_later(JOIN_SECONDS, self._tick)
        self._paused.append(transport)
        transport.pause_reading()

    def _tick(self) -> None:
        paused, self._paused = self._paused, []
        for transport in paused:
            if not transport.is_closing():
                transport.resume_reading()
