"""Decides which of an environment's tasks are held out.

Invariant: the choice depends on the task alone, so no task changes sides when others are added or reordered.
"""

import hashlib

from ..launcher.tasks.environments import Split

GENERATED_HELD_OUT = 0.2
"""The share that is held out of tasks that are generated. A fixed set is split only on request."""
GENERATED_TASKS: dict[Split, int] = {"train": 500, "eval": 50}
MAX_MISSES_IN_A_ROW = 500
"""After this many tasks that are of no use to a split, a generator is taken to have no more."""


def is_in_split(key: str, split: Split, held_out: float | None) -> bool:
    """With no share held out, a task is in whichever split is asked for, as the rows of a file are."""
    if held_out is None:
        return True
    position = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) / 2**64
    return (position < held_out) == (split == "eval")
