"""What a rollout function is given, and what it may return.

Invariant: a return value that holds no finite reward gives an error, never a reward of 0.
"""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..verdict import Verdict
from .tasks.values import as_json

_KEYS = ("reward", "error", "metadata")
_ADVICE = 'return a finite number, {"reward": 0.5, "metadata": {...}} or {"error": "why"}'


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One attempt at a task. Every call that is made with this `base_url` and `api_key` belongs to it."""

    id: str
    group_id: str
    """Shared by the attempts that are compared with each other."""
    base_url: str
    """For OpenAI's clients. Anthropic's take it too."""
    api_key: str = field(repr=False)
    model: str
    """The name to ask for, so that the call is trained on."""
    context_limit: int
    """The model's context length, in tokens."""


Rollout = Callable[[dict[str, Any], Episode], Any]
"""Plays one episode of a task and returns its reward. It may be async."""


def verdict_of(returned: object) -> Verdict:
    try:
        return _read(returned if isinstance(returned, Mapping) else {"reward": returned})
    except ValueError as problem:
        return Verdict(error=f"the rollout function returned {reprlib.repr(returned)}: {problem}; {_ADVICE}")


def _read(result: Mapping[str, Any]) -> Verdict:
    if unknown := [key for key in result if key not in _KEYS]:
        raise ValueError(f"{reprlib.repr(unknown[0])} is not one of its keys")
    metadata = as_json(result.get("metadata") or {})
    if not isinstance(metadata, dict):
        raise ValueError("its metadata is not a dict")
    if result.get("error") is not None:
        return Verdict(error=str(result["error"])[:2000] or "no reason was given", metadata=metadata)
    return Verdict(reward=_finite(result.get("reward")), metadata=metadata)


def _finite(reward: Any) -> float:
    """Takes any number, such as a bool or numpy's, but not text: `return reply` is a mistake even if the reply is "1"."""
    try:
        if math.isfinite(reward):
            return float(reward)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise ValueError("the reward is not a number") from None
    raise ValueError("the reward is not finite")
