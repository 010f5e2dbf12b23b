"""Student's t intervals over tasks, and the paired comparison of two evaluations. Pure. Private.

Invariant: the task is the unit. Samples of one task are not independent, and pairing by task removes the differences
between tasks, which are usually far larger than those between versions.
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
        if self.low is None:
            return f"{self.mean:{sign}.3f}"
        return f"{self.mean:{sign}.3f} [{self.low:{sign}.3f}, {self.high:{sign}.3f}]"


@dataclass(frozen=True)
class Comparison:
    """Two evaluations, over the tasks that both have."""

    tasks: int
    before: float
    after: float
    change: Estimate
    standard_error: float
    """The standard error of the change, or 0 for a single task."""

    @property
    def is_worse(self) -> bool:
        # One standard error, not two: undoing a good change costs less than keeping a bad one.
        return self.after < self.before - self.standard_error and not math.isclose(self.after, self.before)

    @property
    def is_better(self) -> bool:
        return self.after > self.before + self.standard_error and not math.isclose(self.after, self.before)


def estimate(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(len(values), values[0] if values else None)
    mean = statistics.fmean(values)
    margin = t_quantile(len(values) - 1) * _standard_error(values)
    return Estimate(len(values), mean, mean - margin, mean + margin)


def compare(before: Mapping[K, float], after: Mapping[K, float], *, min_overlap: float = 0.0) -> Comparison | None:
    """Pairs mean rewards by task. None if `after` has no task of `before`, or less than the share `min_overlap`."""
    shared = [task for task in before if task in after]
    if not shared or len(shared) < min_overlap * len(before):
        return None
    changes = [after[task] - before[task] for task in shared]
    return Comparison(
        tasks=len(shared),
        before=statistics.fmean(before[task] for task in shared),
        after=statistics.fmean(after[task] for task in shared),
        change=estimate(changes),
        standard_error=_standard_error(changes),
    )


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def t_quantile(degrees: int) -> float:
    """The t for which P(|T| < t) is `CONFIDENCE`. Past 2,000 degrees of freedom it changes by under 0.1%."""
    degrees = min(degrees, 2000)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _central_mass(middle, degrees) < CONFIDENCE else (low, middle)
    return math.sqrt(degrees) * math.tan(low)


def _central_mass(angle: float, degrees: int) -> float:
    """P(|T| < √degrees · tan(angle)), by the finite series that whole degrees of freedom allow."""
    odd = degrees % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total
