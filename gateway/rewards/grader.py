"""Running the configured checks on a call. One that fails gives no reward, is reported, and stops nothing."""

import asyncio
import importlib
import inspect
import logging
import math
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from forgeway import jsontext
from forgeway.errors import ForgewayError
from forgeway.settings import RewardSettings

from .checks import BUILT_IN, REPEATED_TOKENS, Sampled, runs_away

log = logging.getLogger(__name__)

CHECK_SECONDS = 30
_LARGEST = 1e12
_LOOK_EVERY = REPEATED_TOKENS // 16


class Grader:
    def __init__(self, settings: RewardSettings) -> None:
        self._names = settings.all_checks
        self._own = {name: _load(name) for name in self._names if name not in BUILT_IN}
        # Threads of their own, so that checks which hang cannot take those that tokenizing needs.
        self._threads = ThreadPoolExecutor(8, "check")
        self._failures: Counter[str] = Counter()
        self._last_errors: dict[str, str] = {}
        self.watches_tokens = "repetition" in self._names
        """If so, the engine must stream even to a client that does not."""

    def should_stop(self, ids: list[int], new: int) -> bool:
        """Asked after each chunk of `new` tokens."""
        return self.watches_tokens and len(ids) % _LOOK_EVERY < new and runs_away(ids)

    async def grade(self, sampled: Sampled) -> dict[str, float]:
        rewards = {}
        for name in self._names:
            try:
                reward = await self._run_own(name, sampled) if name in self._own else -BUILT_IN[name](sampled) or None
                if reward is not None:
                    if not math.isfinite(reward) or abs(reward) > _LARGEST:
                        raise ValueError(f"it returned {reward}; return a finite number or None")
                    rewards[name] = float(reward)
            except (Exception, SystemExit) as error:
                self._failed(name, error)
        return rewards

    def warnings(self) -> list[str]:
        return [
            f"the check {name} failed on {count} calls, which got no reward from it: {self._last_errors[name]}"
            for name, count in self._failures.items()
        ]

    async def _run_own(self, name: str, sampled: Sampled) -> Any:
        call = {
            "id": sampled.call.id,
            "episode_id": sampled.call.episode_id,
            "messages": [message.to_chat() for message in sampled.request.messages],
            "tools": jsontext.loads(jsontext.dumps(sampled.request.tools)),  # a copy: these are yet to be stored
            "reply": sampled.reply.to_chat(),
            "finish_reason": sampled.call.finish_reason,
            "completion_ids": list(sampled.call.completion_ids),
            "logprobs": list(sampled.call.logprobs),
        }
        async with asyncio.timeout(CHECK_SECONDS):
            if inspect.iscoroutinefunction(function := self._own[name]):
                return await function(call)
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, call)

    def _failed(self, name: str, error: BaseException) -> None:
        if not self._failures[name]:
            log.error("the check %s failed; `forgeway status` counts further failures", name, exc_info=error)
        self._failures[name] += 1
        # Only the kind: the message may quote an agent's text, which an erasure would not find in a report.
        self._last_errors[name] = f"{type(error).__name__}; the gateway's log has the first traceback"


def _load(name: str) -> Callable[[dict[str, Any]], Any]:
    module, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        function: Callable[[dict[str, Any]], Any] = getattr(importlib.import_module(module), attribute)
        if not callable(function):
            raise TypeError(f"{attribute} is not a function")
    except Exception as error:
        raise ForgewayError(
            f"cannot load the check {name} ({type(error).__name__}: {error}); put its module in the gateway's "
            "folder or on PYTHONPATH, or correct reward.checks"
        ) from None
    return function
