"""Executes an episode by calling a rollout function in this process.

Invariants:
- Whatever the function raises fails its episode, and nothing else.
- Each call gets its own copy of the task, so it may change it.
"""

import asyncio
import copy
import functools
import hashlib
import inspect
import traceback
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from forgeway import ForgewayError
from forgeway.up.threads import in_own_thread

from ...verdict import Verdict
from ..rollout import Episode, Rollout, verdict_of
from ..tasks.files import Task
from . import Executor, Outcome
from .threads import on_rollout_loop

STORED_TRACEBACK_CHARACTERS = 4000


class FunctionExecutor(Executor):
    scorer = "the rollout function"
    open_files = 2  # the function's own connections to the gateway

    def __init__(self, rollout: Rollout | None, tasks: Sequence[Task], timeout: float) -> None:
        """With no `rollout`, each task is played by the function that its environment gave it."""
        if rollout is None and (unplayed := next((task for task in tasks if task.rollout is None), None)):
            raise ForgewayError(f"{unplayed.where} comes from no environment, so it needs a rollout function")
        self.rollout = rollout
        self.timeout = timeout
        self._source_digest: dict[str, str] = {}
        # Without the module, which is `__main__` in a script and the file's name under --rollout.
        self.identity = ["rollout", rollout and _name(rollout)]
        if rollout is not None:
            _check_signature(rollout)
            with suppress(OSError, TypeError):  # it was typed at a prompt, or is no plain function
                source = inspect.getsource(rollout).encode()
                self._source_digest[_name(rollout)] = hashlib.sha256(source).hexdigest()[:16]

    def fingerprint(self) -> dict[str, str]:
        return self._source_digest

    @asynccontextmanager
    async def execute(self, task: Task, episode: Episode) -> AsyncIterator[Outcome]:
        rollout = self.rollout or task.rollout
        assert rollout is not None
        verdict = await self.call(rollout, copy.deepcopy(dict(task.original or task.row)), episode)
        if verdict.error and (trace := verdict.metadata.get("traceback")):
            # Its last line is left out of the kind, because a message often differs from task to task.
            frames = "".join(line for line in str(trace).splitlines() if line.startswith('  File "'))
            self.context.display.say_once(f"shown once, from {task.where}:\n{trace}", kind=f"traceback {frames}")
        yield Outcome(verdict)

    async def call(self, rollout: Rollout, task: dict[str, Any], episode: Episode) -> Verdict:
        return await call_rollout(rollout, task, episode, self.timeout)


async def call_rollout(rollout: Rollout, task: dict[str, Any], episode: Episode, timeout: float) -> Verdict:
    """At the timeout an async function is cancelled. A plain one runs on, but the gateway refuses its further calls."""
    try:
        async with asyncio.timeout(timeout):
            return await on_rollout_loop(_call(rollout, task, episode))
    except TimeoutError:
        return Verdict(error=f"the rollout function ran out of time after {timeout:g} s; --timeout sets the limit")


async def _call(rollout: Rollout, task: dict[str, Any], episode: Episode) -> Verdict:
    try:
        if inspect.iscoroutinefunction(rollout):
            return verdict_of(await rollout(task, episode))
        thread = in_own_thread(functools.partial(_call_plain, rollout, task, episode))
        returned = await asyncio.wrap_future(thread)
        if isinstance(returned, Verdict):
            return returned
        # A lambda around an async function is plain, but returns a coroutine.
        return verdict_of(await returned if inspect.isawaitable(returned) else returned)
    except BaseException as error:  # `sys.exit` too
        return _failure(error)


def _call_plain(rollout: Rollout, task: dict[str, Any], episode: Episode) -> object:
    try:
        return rollout(task, episode)
    except BaseException as error:  # caught in its thread, because a future cannot carry StopIteration
        return _failure(error)


def _failure(error: BaseException) -> Verdict:
    users_frames = error.__traceback__ and error.__traceback__.tb_next
    trace = "".join(traceback.format_exception(type(error), error, users_frames)).rstrip()
    summary = "".join(traceback.format_exception_only(error)).strip()[:1000]
    return Verdict(
        error=f"the rollout function raised {summary}", metadata={"traceback": trace[-STORED_TRACEBACK_CHARACTERS:]}
    )


def _name(rollout: Rollout) -> str:
    while isinstance(rollout, functools.partial):
        rollout = rollout.func
    return str(getattr(rollout, "__qualname__", type(rollout).__qualname__))


def _check_signature(rollout: Rollout) -> None:
    try:
        inspect.signature(rollout, follow_wrapped=False).bind("task", "episode")
    except (TypeError, ValueError) as problem:
        raise ForgewayError(
            f"the rollout must be a function that takes (task, episode), but {_name(rollout)} is not: {problem}"
        ) from None
