"""The base class of the pool's parts, and the decorators that give their methods transactions and retries.

A lost connection leaves it unknown whether a commit happened, so only a method that is safe to repeat may be retried.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from ...settings import Settings
from ..errors import Unavailable
from .database import Database, Transaction

log = logging.getLogger(__name__)

_WARN_AT_PAUSE = 0.4
"""An outage is logged once, when the pause between attempts has grown to this many seconds."""


@dataclass(frozen=True)
class Context:
    """What all parts of one pool share."""

    database: Database
    settings: Settings
    process_id: str
    retry_seconds: float = 0
    trainer_epoch: int | None = None
    """Set only for the parts of a `TrainerLock`."""


class Part:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._database = context.database
        self._settings = context.settings


Self = TypeVar("Self", bound=Part)
Args = ParamSpec("Args")
Result = TypeVar("Result")


async def with_retries(attempt: Callable[[], Awaitable[Result]], seconds: float) -> Result:
    """Repeat the whole attempt while Postgres is unavailable, until `seconds` have passed since the first."""
    deadline = time.monotonic() + seconds
    pause = 0.0
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            if time.monotonic() >= deadline:
                raise
            if pause == _WARN_AT_PAUSE:
                log.warning("waiting: %s", error)
        await asyncio.sleep(pause)
        pause = min(2 * pause or 0.05, 1.0)


def retried(
    method: Callable[Concatenate[Self, Args], Awaitable[Result]],
) -> Callable[Concatenate[Self, Args], Coroutine[Any, Any, Result]]:
    """Repeat the method while Postgres is unavailable, for as long as its pool allows."""

    @wraps(method)
    async def retrying(self: Self, /, *args: Args.args, **kwargs: Args.kwargs) -> Result:
        return await with_retries(lambda: method(self, *args, **kwargs), self._context.retry_seconds)

    return retrying


def transactional(
    method: Callable[Concatenate[Self, Transaction, Args], Awaitable[Result]],
) -> Callable[Concatenate[Self, Args], Coroutine[Any, Any, Result]]:
    """Run the method in one transaction, and retry it as a whole. Callers leave out its `tx` argument."""

    @wraps(method)
    async def in_transaction(self: Self, /, *args: Args.args, **kwargs: Args.kwargs) -> Result:
        async with self._database.transaction() as tx:
            return await method(self, tx, *args, **kwargs)

    return retried(in_transaction)


def long_transactional(
    method: Callable[Concatenate[Self, Transaction, Args], Awaitable[Result]],
) -> Callable[Concatenate[Self, Args], Coroutine[Any, Any, Result]]:
    """Like `transactional`, for a method that may take any time. It must not take the window's lock."""

    @wraps(method)
    async def in_transaction(self: Self, /, *args: Args.args, **kwargs: Args.kwargs) -> Result:
        async with self._database.long_transaction() as tx:
            return await method(self, tx, *args, **kwargs)

    return retried(in_transaction)
