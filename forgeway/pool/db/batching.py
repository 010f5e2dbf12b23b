"""Group commit: running one statement for many calls in one round trip and one transaction.

Requests that arrive while a batch is in flight go into the next. So an idle gateway sends each request at once, and a
busy one waits for the disk once for many.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import asyncpg

Rows = list[tuple[Any, ...]]

_MAX_BATCH = 256
_SLOW_BATCH_SECONDS = 0.1
"""A batch that takes longer, perhaps on a row's lock, does not hold up the next."""
_GATHER_SECONDS = 0.02
"""A busy gateway waits this long between batches. A batch costs both sides far more than one more request in it."""


class _Request(NamedTuple):
    values: Sequence[object]
    answer: "asyncio.Future[Rows]"


class StatementBatcher:
    """The statement's last parameter is the request's index in the batch. It must return that as its first column."""

    def __init__(self, fetch_many: Callable[[list[list[object]]], Awaitable[list[asyncpg.Record]]]) -> None:
        self._fetch_many = fetch_many
        self._waiting: list[_Request] = []
        self._sender: asyncio.Task[None] | None = None
        self._batches: set[asyncio.Task[None]] = set()

    async def fetch(self, values: Sequence[object]) -> Rows:
        request = _Request(values, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())
        return await request.answer

    async def _send_all(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:_MAX_BATCH], self._waiting[_MAX_BATCH:]
            sending = asyncio.create_task(self._send(batch))
            self._batches.add(sending)
            sending.add_done_callback(self._batches.discard)
            await asyncio.wait([sending], timeout=_SLOW_BATCH_SECONDS)
            if 1 < len(batch) + len(self._waiting) < _MAX_BATCH:
                await asyncio.sleep(_GATHER_SECONDS)

    async def _send(self, batch: list[_Request]) -> None:
        answers: list[Rows] = [[] for _ in batch]
        try:
            for row in await self._fetch_many([[*one.values, index] for index, one in enumerate(batch)]):
                answers[row[0]].append(row[1:])
        except Exception as error:
            if len(batch) > 1 and isinstance(error, asyncpg.PostgresError | ValueError):
                # The whole batch was rolled back. Send each request alone, so that only the faulty one fails.
                await asyncio.gather(*(self._send([one]) for one in batch))
                return
            for one in batch:
                if not one.answer.done():
                    one.answer.set_exception(error)
            return
        for one, rows in zip(batch, answers, strict=True):
            if not one.answer.done():
                one.answer.set_result(rows)
