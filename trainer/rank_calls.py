"""Calls a method of the `Learner` on every rank. Rank 0 alone talks to Postgres, and tells the others what to call.

Calls run in two threads, one that computes and one that writes. So the event loop stays free, and a save overlaps the
next step. Within a thread, every rank makes the same calls in the same order.
"""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from forgeway.errors import ForgewayError
from forgeway.settings import Settings
from forgeway.up.imports import FunctionFailed

from .learner import Learner
from .ranks import Channel, Ranks
from .step.batch import StepFailed

P = ParamSpec("P")
T = TypeVar("T")


class AllRanks:
    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self._settings = settings
        self._ranks = ranks
        self._learner: Learner | None = None
        self._compute = _CallThread(self, ranks.compute, ranks)
        self._disk = _CallThread(self, ranks.disk, ranks)

    async def leave_experts_alone(self) -> None:
        """Turn `train.lora_experts` off on every rank, before the first `load`."""
        await self._compute.call(AllRanks._leave_experts_alone)

    async def load(self, path: str | None) -> None:
        """Start from the version in this folder, or from the base model. This comes before any other call."""
        await self._compute.call(AllRanks._load, path)

    async def compute(self, method: Callable[Concatenate[Learner, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the method on every rank, and return rank 0's result."""
        return await self._compute.call(AllRanks._call_learner, method, args, kwargs)  # type: ignore[no-any-return]

    async def disk(self, method: Callable[Concatenate[Learner, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """The same in the thread that writes."""
        return await self._disk.call(AllRanks._call_learner, method, args, kwargs)  # type: ignore[no-any-return]

    async def follow(self) -> None:
        """On the other ranks: make rank 0's calls until it dismisses them."""
        await asyncio.gather(self._compute.follow(), self._disk.follow())

    async def dismiss(self) -> None:
        await asyncio.gather(self._compute.dismiss(), self._disk.dismiss())

    def _leave_experts_alone(self) -> None:
        train = self._settings.train.model_copy(update={"lora_experts": False})
        self._settings = self._settings.model_copy(update={"train": train})

    def _load(self, path: str | None) -> None:
        if self._learner is not None and path is not None:
            self._learner.restore(path)
            return
        if self._learner is not None:  # the old model must leave the device before the new one comes
            self._learner = None
            gc.collect()
        self._learner = Learner(self._settings, self._ranks, path)

    def _call_learner(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return method(self._learner, *args, **kwargs)


class _CallThread:
    """One thread on each rank, with the channel that keeps them in step."""

    def __init__(self, owner: AllRanks, channel: Channel, ranks: Ranks) -> None:
        self._owner = owner
        self._channel = channel
        self._thread = ThreadPoolExecutor(1, initializer=ranks.use_device)

    async def call(self, method: Callable[..., Any], *args: Any) -> Any:
        def announce_and_call() -> Any:
            self._channel.broadcast((method, args))
            return method(self._owner, *args)

        return await asyncio.wrap_future(self._thread.submit(announce_and_call))

    async def follow(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._follow))

    async def dismiss(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._channel.broadcast, None))

    def _follow(self) -> None:
        while announced := self._next_call():
            method, args = announced
            with suppress(StepFailed, FunctionFailed):  # every rank raises these, and rank 0 acts on them
                method(self._owner, *args)

    def _next_call(self) -> Any:
        try:
            return self._channel.broadcast(None)
        except RuntimeError:
            raise ForgewayError("another rank has stopped; its log says why") from None
