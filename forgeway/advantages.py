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


class _EpisodeReturns(NamedTuple):
    by_call: dict[str, float]
    """The return of each call that is trained on."""
    mean: float
    """The episode's term in the baseline."""


def advantages(group: Group, settings: RewardSettings) -> dict[str, float]:
    """The advantage of each call that is trained on, by the call's id."""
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
    return "no_signal" if math.isclose(min(values), max(values), rel_tol=1e-12) else None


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
