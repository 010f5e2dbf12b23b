"""From a group's rewards to each call's advantage. Pure. Private.

It is common ground because the gateway drops groups that carry no signal by the rule that the trainer trains by.
"""

import math
import statistics
from collections.abc import Sequence

from .settings import RewardSettings
from .types import Call, Episode, Group

_NOT_ACTIONS = ("undelivered", "late", "engine_error")


def advantages(group: Group, settings: RewardSettings) -> dict[str, float]:
    """`G_t − B` for each trained call. B has one vote per episode, however many calls or branches it has."""
    returns = _returns(group, settings)
    if not returns:
        return {}
    baseline = statistics.fmean(statistics.fmean(episode.values()) for episode in returns)
    return {call_id: to_go - baseline for episode in returns for call_id, to_go in episode.items()}


def drop_reason(group: Group, settings: RewardSettings) -> str | None:
    """Why nothing can be learned from the group, if so."""
    returns = _returns(group, settings)
    if len(returns) < 2:
        return "too_few"
    # On the returns themselves: centred, equal values leave rounding noise that would pass for a signal.
    values = [to_go for episode in returns for to_go in episode.values()]
    return "no_signal" if math.isclose(min(values), max(values), rel_tol=1e-12) else None


def _returns(group: Group, settings: RewardSettings) -> list[dict[str, float]]:
    """The reward-to-go of each trained call, for each episode that has one."""
    episodes = [episode for episode in group.episodes if any(call.excluded is None for call in episode.calls)]
    return [
        _to_go(episode.calls, episode.reward + settings.speed_weight * speed, settings)
        for episode, speed in zip(episodes, _speeds(episodes), strict=True)
    ]


def _to_go(calls: Sequence[Call], final: float, settings: RewardSettings) -> dict[str, float]:
    returns = {}
    later = final
    for call in reversed([call for call in calls if call.excluded not in _NOT_ACTIONS]):
        to_go = settings.process_weight * math.fsum(call.rewards.values()) + later
        if call.excluded is None:
            returns[call.id] = to_go
        later = settings.discount * to_go
    return returns


def _speeds(episodes: Sequence[Episode]) -> list[float]:
    """From 1 (instant) through 1/2 (the median success) toward 0. Only successes get it, or giving up would win."""
    successes = [episode.seconds for episode in episodes if episode.reward > 0]
    median = max(statistics.median(successes), 1e-9) if successes else 1.0
    return [median / (median + episode.seconds) if episode.reward > 0 else 0.0 for episode in episodes]
