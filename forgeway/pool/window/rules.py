"""The rules of the windowed FIFO, as pure functions of the queue. They are applied under the window's lock.

The queue holds groups in the order of their admission, and its head is the oldest that is open or finished. It has room
for N groups from the head on (`window.capacity`). The trainer may claim any finished group among the first W of them, so
a slow group is overtaken only so far.

This bounds staleness. When a group is admitted, at most N − 1 groups are ahead of it, and at most W − 1 behind it can
overtake it. So at most N + W − 2 groups are claimed between its admission and its own claim. With B groups in a batch,
and counting the batch that was then filling or running, that makes 1 + ⌊(N + W − 2) / B⌋ steps. The live version may
already have been behind by the number of unpublished versions, which adds to that.

During a slow save, the trainer claims its next batch ahead of time. Those groups keep their room in the queue until the
step is committed. Otherwise a group could be admitted with two batches claimed before it, and be one step staler.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

MAX_UNPUBLISHED = 1
"""The trainer starts no step while more versions than this are committed but not yet live."""


@dataclass(frozen=True, slots=True)
class Queue:
    """The positions of the groups that are open or finished, and the next one to be given out."""

    open: Sequence[int]
    finished: Sequence[int]
    next_position: int
    claimed_ahead: Sequence[int] = ()

    @property
    def head(self) -> int:
        # Never stored: a crash returns claimed groups to finished, and the head moves back with them.
        return min((*self.open, *self.finished), default=self.next_position)


def width(capacity: int, fraction: float) -> int:
    """The window's width, W. The fraction is read as a decimal, because in binary 0.29 × 100 falls short of 29."""
    return max(1, math.floor(Fraction(str(fraction)) * capacity))


def may_admit(queue: Queue, capacity: int) -> bool:
    return queue.next_position < min((queue.head, *queue.claimed_ahead)) + capacity


def next_claim(queue: Queue, width: int) -> int | None:
    """The position that the trainer takes next, if any."""
    oldest = min(queue.finished, default=None)
    return oldest if oldest is not None and oldest < queue.head + width else None


def may_flush(queue: Queue) -> bool:
    """A short batch is trained only when no group is on its way."""
    return not queue.open and not queue.finished


def may_step(unpublished: int) -> bool:
    return unpublished <= MAX_UNPUBLISHED
