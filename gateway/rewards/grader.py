"""Running the configured checks on a call. A check that fails gives no reward and is reported; the call is still served."""

import asyncio
import inspect
import logging
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from forgeway import jsontext
from forgeway.settings import RewardSettings
from forgeway.up.imports import load_function

from .checks import BUILT_IN, REPEATED_TOKENS, Sampled, is_repeating

log = logging.getLogger(__name__)

Rewards = dict[str, float]
"""By the name of the check."""

CHECK_SECONDS = 30
_LARGEST_REWARD = 1e12
_CHECK_EVERY_TOKENS = REPEATED_TOKENS // 16


class Grader:
    def __init__(self, settings: RewardSettings) -> None:
        self._names = settings.all_checks
        self._custom = {name: load_function(name) for name in self._names if name not in BUILT_IN}
        # Threads of their own, so that checks which hang cannot take those that tokenizing needs.
        self._threads = ThreadPoolExecutor(8, "check")
        self._failures: Counter[str] = Counter()
        self._last_errors: dict[str, str] = {}
        self.watches_tokens = "repetition" in self._names
        """If so, the engine must stream even to a client that does not."""

    def should_stop(self, ids: list[int], new: int) -> bool:
        """Whether to cut off a reply that is repeating itself. It is asked after each chunk of `new` tokens."""
        return self.watches_tokens and len(ids) % _CHECK_EVERY_TOKENS < new and is_repeating(ids)

    async def grade(self, sampled: Sampled) -> Rewards:
        if sampled.finish_reason == "abort":
            return {}
        rewards = {}
        for name in self._names:
            try:
                if name in BUILT_IN:
                    if BUILT_IN[name](sampled):
                        rewards[name] = -1.0
                elif (reward := await self._run_custom(name, sampled)) is not None:
                    if not math.isfinite(reward) or abs(reward) > _LARGEST_REWARD:
                        raise ValueError(f"it returned {reward}; return a finite number or None")
                    rewards[name] = float(reward)
            except (Exception, SystemExit) as error:
                self._record_failure(name, error)
        return rewards

    def warnings(self) -> list[str]:
        return [
            f"the check {name} failed on {count} calls, which got no reward from it: {self._last_errors[name]}"
            for name, count in self._failures.items()
        ]

    async def _run_custom(self, name: str, sampled: Sampled) -> Any:
        call = {
            "id": sampled.call_id,
            "episode_id": sampled.episode_id,
            "messages": [message.to_chat() for message in sampled.request.messages],
            "tools": jsontext.loads(jsontext.dumps(sampled.request.tools)),  # a copy: these are yet to be stored
            "reply": sampled.reply.to_chat(),
            "finish_reason": sampled.finish_reason,
            "completion_ids": list(sampled.ids),
            "logprobs": list(sampled.logprobs),
        }
        async with asyncio.timeout(CHECK_SECONDS):
            if inspect.iscoroutinefunction(function := self._custom[name]):
                return await function(call)
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, call)

    def _record_failure(self, name: str, error: BaseException) -> None:
        if not self._failures[name]:
            log.error("the check %s failed; `forgeway status` counts further failures", name, exc_info=error)
        self._failures[name] += 1
        # Report only the type. The message may quote an agent's text, which erasing the episode would not remove.
        self._last_errors[name] = f"{type(error).__name__}; the gateway's log has the first traceback"
