"""How a run's figures have moved, and whether noise explains it. Pure."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from ..pool import Evidence, Record


def curve(run: Evidence, metric: str) -> list[float]:
    """The metric over the run's first steps and its recent ones."""
    steps = {step["step"]: step for step in (*run.first_steps, *run.steps)}
    return [step[metric] for step in steps.values() if step.get(metric) is not None]


def domain_curves(run: Evidence) -> dict[str, list[float]]:
    """The recent rewards of each domain that at least eight steps have seen."""
    curves: dict[str, list[float]] = {}
    for step in run.steps:
        for domain, reward in step.get("reward_by_domain", {}).items():
            curves.setdefault(domain, []).append(reward)
    return {domain: rewards for domain, rewards in curves.items() if len(rewards) >= 8}


def early_and_late(run: Evidence, metric: str) -> tuple[float, float]:
    """The metric's medians over the first and the last third of the run, of at most ten steps each.

    A run of under six steps gives NaN, for which every comparison is false.
    """
    size = min(run.status["step"] // 3, 10)
    if size < 2:
        return math.nan, math.nan
    # The first step is on-policy, so its gap says nothing about the later ones.
    first = run.first_steps[1:] if metric == "logprob_diff" else run.first_steps
    return _median(first[:size], metric), _median(run.steps[-size:], metric)


def _median(steps: Sequence[Record], metric: str) -> float:
    values = [step[metric] for step in steps if step.get(metric) is not None]
    return median(values) if values else math.nan


def progress(run: Evidence, reward: float) -> float:
    """Where this reward lies between the first steps' mean (0) and the best episode's (1). 0 if the two are close."""
    start = _median(run.first_steps[:3], "reward_mean")
    if run.best_reward is None or run.worst_reward is None:
        return 0.0
    room = run.best_reward - start
    return (reward - start) / room if room > 0.2 * (run.best_reward - run.worst_reward) else 0.0


def fall(values: Sequence[float]) -> tuple[float, float] | None:
    """The best earlier moving average and the latest one, if the drop is more than noise explains."""
    size = min(len(values) // 2, 30)
    now = fmean(values[-size:])
    best = max(fmean(values[at : at + size]) for at in range(len(values) - 2 * size + 1))
    return (best, now) if best - now > max(4 * _noise_of_change(values, size), 0.1 * abs(best)) else None


def shifted(values: Sequence[float]) -> bool:
    """Whether the last third differs from the first, by more than noise explains and by 2%."""
    size = min(len(values) // 3, 30)
    early, late = fmean(values[:size]), fmean(values[-size:])
    return abs(late - early) > max(2.5 * _noise_of_change(values, size), 0.02 * abs(early))


def _noise_of_change(values: Sequence[float], size: int) -> float:
    """The standard error of the difference between two means of `size` steps each."""
    # From one step to the next a trend adds little, so these differences measure the noise alone.
    noise = math.sqrt(fmean((later - earlier) ** 2 for earlier, later in pairwise(values)) / 2)
    return noise * math.sqrt(2 / size)
