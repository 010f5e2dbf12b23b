"""Rank 0 alone talks to Postgres. It tells the other ranks which method of their `Learner` to run with it.

Work runs in two threads, one that computes and one that writes, so the event loop stays free and a save overlaps the
next step.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from forgeway.errors import ForgewayError

from .learner import Learner
from .lesson import StepFailed
from .ranks import Channel, Ranks

P = ParamSpec("P")
T = TypeVar("T")


class Lane:
    def __init__(self, learner: Learner, channel: Channel, ranks: Ranks) -> None:
        self._learner = learner
        self._channel = channel
        self._thread = ThreadPoolExecutor(1, initializer=ranks.use_device)

    async def __call__(self, method: Callable[Concatenate[Learner, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run the method on every rank, and return rank 0's result."""

        def lead() -> T:
            self._channel.broadcast((method, args, kwargs))
            return method(self._learner, *args, **kwargs)

        return await asyncio.wrap_future(self._thread.submit(lead))

    async def follow(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._follow))

    async def dismiss(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._channel.broadcast, None))

    def _follow(self) -> None:
        while order := self._next_order():
            method, args, kwargs = order
            with suppress(StepFailed):  # every rank raises it, and rank 0 acts on it
                method(self._learner, *args, **kwargs)

    def _next_order(self) -> Any:
        try:
            return self._channel.broadcast(None)
        except RuntimeError:
            raise ForgewayError("another rank has stopped; its log says why") from None


class Team:
    def __init__(self, learner: Learner, ranks: Ranks) -> None:
        self.compute = Lane(learner, ranks.compute, ranks)
        self.disk = Lane(learner, ranks.disk, ranks)

    async def follow(self) -> None:
        await asyncio.gather(self.compute.follow(), self.disk.follow())

    async def dismiss(self) -> None:
        await asyncio.gather(self.compute.dismiss(), self.disk.dismiss())
