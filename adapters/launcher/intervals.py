"""Student's t intervals over tasks. Pure.

The task is the unit: samples of one task are not independent, and pairing by task removes the differences between
tasks, which are usually far larger than those between versions.
"""

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """With fewer than two tasks there is no interval, and with none no mean."""

    tasks: int
    mean: float | None = None
    low: float | None = None
    high: float | None = None

    def format(self, sign: str = "") -> str:
        if self.mean is None:
            return "-"
        return f"{self.mean:{sign}.3f}" + (
            "" if self.low is None else f" [{self.low:{sign}.3f}, {self.high:{sign}.3f}]"
        )


def estimate(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(len(values), values[0] if values else None)
    mean = statistics.fmean(values)
    margin = t_quantile(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(len(values), mean, mean - margin, mean + margin)


def paired(before: Mapping[K, float], after: Mapping[K, float]) -> Estimate:
    """The change, over the tasks that both have."""
    return estimate([after[task] - before[task] for task in before if task in after])


def t_quantile(freedom: int) -> float:
    """The t for which P(|T| < t) is `CONFIDENCE`. Past 2,000 degrees of freedom it changes by under 0.1%."""
    freedom = min(freedom, 2000)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _central_mass(middle, freedom) < CONFIDENCE else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _central_mass(angle: float, freedom: int) -> float:
    """P(|T| < √freedom · tan(angle)), by the finite series that whole degrees of freedom allow."""
    odd = freedom % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
