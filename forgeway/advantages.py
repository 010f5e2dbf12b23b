"""From a group's rewards to each call's advantage. Pure. Private.

A call's advantage is its return (the discounted reward-to-go) less the group's baseline.

Invariants:
- Every episode weighs the same in the baseline, however many calls or branches it has.
- The gateway drops groups without a learning signal by the same returns that the trainer trains on.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from .settings import RewardSettings
from .types import Call, Episode, Group

_NOT_ACTIONS = ("undelivered", "late", "engine_error", "pinned", "other_model", "upstream")
"""Calls that are excluded for these reasons are no steps of the episode: they earn nothing and discount nothing."""
_ROUNDING = 1e-12
"""A difference below this share of the returns' size is rounding noise."""


class _EpisodeReturns(NamedTuple):
    by_call: dict[str, float]
    """The return of each call that is trained on."""
    mean: float
    """The episode's term in the baseline."""


def batch_advantages(groups: Sequence[Group], settings: RewardSettings) -> dict[str, float]:
    """What the trainer uses: each group's `advantages`, scaled as `reward.normalize` says."""
    normalized = {}
    for together in [groups] if settings.normalize == "batch" else [[group] for group in groups]:
        spread = 1.0 if settings.normalize == "none" else _spread(together, settings)
        for group in together:
            normalized |= {call_id: value / spread for call_id, value in advantages(group, settings).items()}
    return normalized


def advantages(group: Group, settings: RewardSettings) -> dict[str, float]:
    """The advantage of each call that is trained on, by the call's id, before any normalization."""
    returns = _group_returns(group, settings)
    baseline = statistics.fmean(episode.mean for episode in returns) if returns else 0.0
    return {call_id: value - baseline for episode in returns for call_id, value in episode.by_call.items()}


def drop_reason(group: Group, settings: RewardSettings) -> str | None:
    """Why nothing can be learned from the group, or None if something can."""
    returns = _group_returns(group, settings)
    values = [value for episode in returns for value in episode.by_call.values()]
    if len(returns) < 2 or not values:
        return "too_few"
    # Compare the returns and the baseline, not the advantages: their rounding noise around 0 would pass for a signal.
    values.append(statistics.fmean(episode.mean for episode in returns))
    return "no_signal" if math.isclose(min(values), max(values), rel_tol=_ROUNDING) else None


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
    # An episode may have nothing to train on, as when it timed out in its first call. Its outcome still counts.
    return _EpisodeReturns(returns, statistics.fmean(returns.values()) if returns else final_reward)
