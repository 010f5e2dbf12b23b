"""The shape of a forest, which follows from its tokens' positions alone.

Tokens are in depth-first order, so a token's descendants are the tokens from it up to its *end*, and key k is visible
to query q exactly when `k <= q < ends[k]`. A *branch* is a path from a root to a leaf. Its own tokens, which no earlier
branch holds, are contiguous. A *segment* is a run of tokens without a fork: they all have the same end.
"""

from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
NO_INTS: Ints = np.empty(0, np.int64)


class Segment(NamedTuple):
    start: int
    stop: int
    end: int


class Shape:
    def __init__(self, positions: Ints) -> None:
        self.positions = positions
        """Where each token stands in its own calls, which is its depth."""
        starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
        stops = np.append(starts, len(positions))[1:]
        self.shared: Ints = positions[starts]
        """For each branch, how many tokens it has in common with the one before it."""
        self.lengths: Ints = self.shared + stops - starts
        self.starts: list[int] = starts.tolist()
        self.stops: list[int] = stops.tolist()

    def branches_of(self, tokens: Ints) -> Ints:
        """The first branch through each of `tokens`."""
        return np.searchsorted(self.starts, tokens, side="right") - 1

    def path(self, last: int, *, most: int | None = None, after: int = -1) -> Ints:
        """The tokens from a root down to `last`: at `most` the last so many, and only those `after` that token."""
        left = len(self.positions) if most is None else most
        runs = [NO_INTS]
        while last > after and left:
            branch = bisect_right(self.starts, last) - 1
            first = max(self.starts[branch], after + 1, last + 1 - left)
            runs.append(np.arange(first, last + 1))
            left -= last + 1 - first
            last = self.forks[branch]
        return np.concatenate(runs[::-1])

    @cached_property
    def forks(self) -> list[int]:
        """For each branch, the parent of its first own token; -1 if that is a root."""
        forks: list[int] = []
        above: list[tuple[int, int]] = []
        for start, depth in zip(self.starts, self.shared.tolist(), strict=True):
            while above and above[-1][1] >= depth:
                above.pop()
            forks.append(above[-1][0] + depth - above[-1][1] - 1 if above else -1)
            above.append((start, depth))
        return forks

    @cached_property
    def segments(self) -> list[Segment]:
        """In depth-first order."""
        segments: list[Segment] = []
        unended: list[tuple[int, int]] = []
        total = len(self.positions)
        for start, stop, fork in zip([*self.starts, total], [*self.stops, total], [*self.forks, -1], strict=True):
            # A new branch ends the subtree of each token between its fork and itself.
            while unended and unended[-1][1] > fork + 1:
                first, beyond = unended.pop()
                segments.append(Segment(max(first, fork + 1), beyond, start))
                if first <= fork:
                    unended.append((first, fork + 1))
            unended.append((start, stop))
        return sorted(segments)

    @cached_property
    def ends(self) -> Ints:
        starts, stops, ends = np.array(self.segments, np.int64).reshape(-1, 3).T
        return np.repeat(ends, stops - starts)
