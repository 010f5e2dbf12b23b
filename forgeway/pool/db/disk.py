"""Room on the home's disk: how many more steps fit, and the reserve with which `forgeway prune` can run.

Invariant: only `forgeway prune` gives up the reserve. A run that was restarted into it would fill that too.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

RESERVE_BYTES = 64 * 2**20
FULL_BYTES = 16 * 2**20
"""One file of Postgres' write-ahead log. Postgres crashes when it cannot make the next."""
LOW_BYTES = 2**30
MAKE_ROOM = "free some space, or run `forgeway prune` with --keep-versions, --older-than or --max-size"


def free_bytes(path: Path) -> int:
    """On the disk that holds the path, or would hold it."""
    return shutil.disk_usage(next(one for one in (path, *path.parents) if one.exists())).free


def full_disk(path: Path) -> str | None:
    """The problem and its fix, if the disk that holds the path is full."""
    return f"the disk of {path} is full; {MAKE_ROOM}" if free_bytes(path) < FULL_BYTES else None


def folder_bytes(folder: Path) -> int:
    total = 0
    with suppress(OSError):  # the folder may be pruned meanwhile
        for path in folder.rglob("*"):
            total += path.lstat().st_size
    return total


def keep_reserve(file: Path) -> None:
    """Grow the file to `RESERVE_BYTES`, but never to more than the room that it leaves."""
    block = os.urandom(2**20)  # a file system that compresses would keep no room for zeros
    with suppress(OSError), file.open("ab") as reserve:
        held = reserve.tell()
        wanted = min(RESERVE_BYTES, (held + free_bytes(file)) // 2)
        for _ in range((wanted - held) // len(block)):
            reserve.write(block)


@dataclass(frozen=True, kw_only=True)
class Growth:
    """What training adds to one disk."""

    checkpoint: int
    """The bytes of a version's folder."""
    episodes: int
    """The bytes that a step's episodes add to the database."""
    folders: int
    """How many versions have a folder now."""
    keep_versions: int | None
    keep_every: int | None

    def after(self, steps: int) -> int:
        """The most bytes that this many more steps need."""
        folders = steps
        if self.keep_versions:
            # A new folder is written before an old one is deleted.
            recent = max(self.keep_versions - self.folders, 0) + 1
            folders = min(steps, recent + (steps // self.keep_every if self.keep_every else 0))
        return folders * self.checkpoint + steps * self.episodes

    def steps_that_fit(self, free: int, horizon: int) -> int | None:
        """None if all the steps up to the horizon fit."""
        return next((steps for steps in range(horizon) if self.after(steps + 1) > free), None)
