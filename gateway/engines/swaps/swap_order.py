"""The order of weight swaps: which version goes live next and, with full weights, which engine is swapped next. Pure.

An engine with no usable weights comes first, then versions that calls wait for, then the next release. Last, an engine
whose version nobody needs goes back to the live one.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from forgeway.pool import VersionState

TURN_SECONDS = 5.0
"""When more versions are asked for than there are engines, each keeps an engine for at least this long."""
SETTLE_SECONDS = 0.3
"""Time for the calls that waited through a swap to start, before the next swap closes the engine again."""


class Release(NamedTuple):
    version: int
    state: VersionState


class Swap(NamedTuple):
    url: str
    version: int


class EngineWeights(NamedTuple):
    """The full weights that one engine holds."""

    url: str
    version: int | None
    """None if it has no usable weights."""
    seconds_held: float
    refuses: Collection[int] = ()


def next_release(unreleased: Sequence[tuple[int, VersionState]], *, automatic: bool) -> Release | None:
    """`unreleased` is newest first. A failed version is tried again only when there is nothing else to try."""
    new = (VersionState.PENDING, VersionState.READY) if automatic else (VersionState.PENDING,)
    for states in ((VersionState.PROMOTED,), new, (VersionState.FAILED,)):
        for version, state in unreleased:
            if state in states:
                return Release(version, state)
    return None


def quorum(engines: int) -> int:
    """A version goes live once half the engines hold it, so that half are serving at any time, less the one in a swap."""
    return max(1, (engines + 1) // 2)


def next_swap(
    engines: Sequence[EngineWeights],
    *,
    live: int,
    release: tuple[int, int] | None,
    pinned: Collection[int],
    waiting: Collection[int],
) -> Swap | None:
    """Choose an engine and the version to give it. `release` is the next version and how many engines it needs."""
    copies = Counter(engine.version for engine in engines)
    next_version, copies_wanted = release or (live, 0)
    needed = {live, next_version, *pinned}

    def is_spare(engine: EngineWeights) -> bool:
        return engine.version not in needed or copies[engine.version] > 1

    def choose(version: int, options: Sequence[EngineWeights]) -> Swap | None:
        """Prefer an engine whose version is not needed, then one with a spare copy, then one with the live version."""
        candidates = [engine for engine in options if engine.version != version and version not in engine.refuses]
        candidates.sort(key=lambda engine: (engine.version in needed, not is_spare(engine), engine.version != live))
        return Swap(candidates[0].url, version) if candidates else None

    settled = [engine for engine in engines if engine.seconds_held >= SETTLE_SECONDS]
    free = [engine for engine in settled if is_spare(engine) or engine.seconds_held >= TURN_SECONDS]
    swaps = [choose(live, [engine for engine in engines if engine.version is None])]
    swaps += [choose(version, free) for version in waiting if not copies[version]]
    if copies[next_version] < copies_wanted:
        swaps.append(choose(next_version, free + [engine for engine in settled if engine.version == live]))
    swaps.append(choose(live, [engine for engine in settled if engine.version not in needed]))
    return next(filter(None, swaps), None)
