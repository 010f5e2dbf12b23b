"""From a group's rewards to each call's advantage. Private, and pure unless the user's own rule is not.

A call's return is its discounted reward-to-go. A rule, `return_less_baseline` unless `reward.advantage` names another,
turns a group's returns into advantages.

Invariants:
- Every episode weighs the same in the baseline, however many calls or branches it has.
- The gateway drops groups without a learning signal by the same advantages that the trainer trains on.
- A group is never dropped because the user's rule failed on it.
"""

import logging
import math
import reprlib
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .settings import RewardSettings
from .types import Call, Episode, Group
from .up.imports import FunctionFailed, describe_raised, load_function

log = logging.getLogger(__name__)

_NOT_ACTIONS = ("undelivered", "late", "engine_error", "pinned", "other_model", "upstream")
"""Calls that are excluded for these reasons are no steps of the episode: they earn nothing and discount nothing."""
_ROUNDING = 1e-12
"""A difference below this share of the returns' size is rounding noise."""
_LARGEST_ADVANTAGE = 1e15
"""The gradient's norm is summed from squares in FP32, which a much larger one would overflow."""


class _EpisodeReturns(NamedTuple):
    by_call: dict[str, float]
    """The return of each call that is trained on, in the order in which they started."""
    mean: float
    """The episode's term in the baseline."""


@dataclass(frozen=True, kw_only=True)
class ScoredGroup:
    """What an advantage rule gets. Each list has an entry for each episode, and there are at least two."""

    task: str
    domain: str
    rewards: list[float]
    """The outcomes."""
    returns: list[float]
    """The mean of the episode's `call_returns`, or its final reward if it has no call to train on."""
    call_returns: list[list[float]]
    """The return of each of the episode's calls that is trained on, in the order in which they started."""
    seconds: list[float]


def return_less_baseline(group: ScoredGroup) -> list[list[float]]:
    """The built-in rule."""
    baseline = statistics.fmean(group.returns)
    return [[value - baseline for value in calls] for calls in group.call_returns]


def batch_advantages(groups: Sequence[Group], settings: RewardSettings) -> dict[str, float]:
    """What the trainer uses: each group's `advantages`, scaled as `reward.normalize` says."""
    normalized: dict[str, float] = {}
    for together in [groups] if settings.normalize == "batch" else [[group] for group in groups]:
        spread = 1.0 if settings.normalize == "none" else _spread(together, settings)
        for group in together:
            normalized |= {call_id: value / spread for call_id, value in advantages(group, settings).items()}
    return normalized


def advantages(group: Group, settings: RewardSettings) -> dict[str, float]:
    """The advantage of each call that is trained on, by the call's id, before any normalization."""
    returns = _group_returns(group, settings)
    episodes = _policy_episodes(group)
    scored = ScoredGroup(
        task=group.task,
        domain=group.domain,
        rewards=[episode.reward for episode in episodes],
        returns=[episode.mean for episode in returns],
        call_returns=[list(episode.by_call.values()) for episode in returns],
        seconds=[episode.seconds for episode in episodes],
    )
    if settings.advantage and len(episodes) > 1:
        by_episode = _apply_own_rule(settings.advantage, scored, group.id)
    else:
        by_episode = return_less_baseline(scored) if episodes else []
    call_ids = [call_id for episode in returns for call_id in episode.by_call]
    return dict(zip(call_ids, (value for values in by_episode for value in values), strict=True))


def drop_reason(group: Group, settings: RewardSettings, *, distills: bool = False) -> str | None:
    """Why nothing can be learned from the group, or None if something can."""
    returns = _group_returns(group, settings)
    values = [value for episode in returns for value in episode.by_call.values()]
    if distills and values:
        return None
    if len(returns) < 2 or not values:
        return "too_few"
    try:
        largest = max(map(abs, advantages(group, settings).values()))
    except FunctionFailed as failure:
        log.error("%s", failure)  # the group is kept, and the trainer stops when it gets there
        return None
    return "no_signal" if largest <= _ROUNDING * max(map(abs, values)) else None


def speeds(group: Group, settings: RewardSettings) -> dict[str, float]:
    """Each episode's speed reward: 1 if instant, 1/2 at the median time of the group's successes, then toward 0.

    An episode that did not succeed gets 0. Otherwise giving up at once would be rewarded.
    """
    episodes = _policy_episodes(group)
    success = settings.of_domain(group.domain).success
    seconds = {episode.id: episode.seconds for episode in episodes if episode.reward >= success}
    median = max(statistics.median(seconds.values()), 1e-9) if seconds else 1.0
    of_successes = {episode_id: median / (median + taken) for episode_id, taken in seconds.items()}
    return {episode.id: of_successes.get(episode.id, 0.0) for episode in episodes}


def _apply_own_rule(name: str, group: ScoredGroup, group_id: str) -> list[list[float]]:
    """Each episode's advantages by call. The rule may give one number for all the calls of an episode."""

    def failure(problem: str) -> FunctionFailed:
        return FunctionFailed("reward.advantage", name, f"{problem}, on {group_id}")

    call_counts = [len(calls) for calls in group.call_returns]
    try:
        result = _as_lists(load_function(name)(group))
    except (Exception, SystemExit) as error:
        raise failure(describe_raised(error)) from error
    if not isinstance(result, list) or len(result) != len(call_counts):
        raise failure(
            f"returned {reprlib.repr(result)}, not a list with an entry for each of {len(call_counts)} episodes"
        )
    by_episode = []
    for entry, count in zip(result, call_counts, strict=True):
        values = entry if isinstance(entry, list) else [entry] * count
        if len(values) != count:
            raise failure(f"returned {len(values)} advantages for an episode with {count} calls to train on")
        if not all(isinstance(value, int | float) and abs(value) <= _LARGEST_ADVANTAGE for value in values):
            raise failure(f"returned {reprlib.repr(entry)}, not a finite number of at most {_LARGEST_ADVANTAGE:g}")
        by_episode.append([float(value) for value in values])
    return by_episode


def _as_lists(result: Any) -> Any:
    """Arrays, tensors, tuples and generators as nested lists of Python's own values."""
    if hasattr(result, "tolist"):
        return result.tolist()
    if isinstance(result, Iterable) and not isinstance(result, str | bytes | dict | set):
        return [_as_lists(entry) for entry in result]
    return result


def _spread(groups: Sequence[Group], settings: RewardSettings) -> float:
    """The population standard deviation of the episodes' returns, or 1 if they are equal."""
    returns = [episode.mean for group in groups for episode in _group_returns(group, settings)]
    # The calls of equal episodes may still differ, and must not be divided by rounding noise.
    if not returns or math.isclose(min(returns), max(returns), rel_tol=_ROUNDING):
        return 1.0
    return statistics.pstdev(returns)


def _policy_episodes(group: Group) -> list[Episode]:
    """Leaves out episodes that called only pinned versions and upstreams, since they say nothing about the policy."""
    others = ("pinned", "upstream")
    return [episode for episode in group.episodes if any(call.excluded not in others for call in episode.calls)]


def _group_returns(group: Group, settings: RewardSettings) -> list[_EpisodeReturns]:
    weights, speed = settings.of_domain(group.domain), speeds(group, settings)
    return [
        _episode_returns(episode.calls, episode.reward + weights.speed_weight * speed[episode.id], weights)
        for episode in _policy_episodes(group)
    ]


def _episode_returns(calls: Sequence[Call], final_reward: float, settings: RewardSettings) -> _EpisodeReturns:
    returns = {}
    future = final_reward
    for call in reversed([call for call in calls if call.excluded not in _NOT_ACTIONS]):
        process_reward = math.fsum(settings.checks.get(name, 1.0) * reward for name, reward in call.rewards.items())
        reward_to_go = settings.process_weight * process_reward + future
        if call.excluded is None:
            returns[call.id] = reward_to_go
        future = settings.discount * reward_to_go
    returns = dict(reversed(returns.items()))
    # An episode may have nothing to train on, as when it timed out in its first call. Its outcome still counts.
    return _EpisodeReturns(returns, statistics.fmean(returns.values()) if returns else final_reward)
