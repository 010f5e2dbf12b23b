"""A file in the home that names the episodes whose calls a gateway process is serving, in case it is killed.

Invariants:
- A process holds a lock on its journal for as long as it lives, and removes the journal if it ends with no call in it.
  So a journal without a lock is that of a process that died.
- The file is mapped into memory. Recording a call takes no system call, and the kernel keeps what a killed process wrote.
"""

import asyncio
import fcntl
import logging
import mmap
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forgeway.ids import new_id

from .. import limits

log = logging.getLogger(__name__)

_SUFFIX = ".calls"
_ALIVE_AT = struct.Struct("d")
# Whether the caller is known to own the episode, and the episode's id, which is empty in a free slot.
_SLOT = struct.Struct("?129p")


class DeadJournal(NamedTuple):
    path: Path
    alive_at: float
    """When the process last began or ended a call, on this process' monotonic clock."""
    calls: set[tuple[bool, str]]
    """For each call that it was serving: whether the caller owns the episode, and the episode's id."""


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = self._folder / f"{new_id('process')}{_SUFFIX}"
        self._slots = range(_ALIVE_AT.size, _ALIVE_AT.size + limits.CALLS_IN_FLIGHT * _SLOT.size, _SLOT.size)
        self._free = list(reversed(self._slots))
        try:
            self._memory = self._create(self._slots.stop)
        except OSError as error:  # With both keys and the database given, the home need not be writable.
            consequence = "if this gateway is killed, the episodes that it was serving may be scored for it"
            log.warning("cannot write to %s (%s); %s", self._folder, error.strerror, consequence)
            self._memory = mmap.mmap(-1, self._slots.stop)
        _ALIVE_AT.pack_into(self._memory, 0, time.time())

    def _create(self, size: int) -> mmap.mmap:
        self._folder.mkdir(parents=True, exist_ok=True)
        # It gets its name only once it is locked, or another process could take it for a dead one's.
        unnamed = self._path.with_suffix(".new")
        with unnamed.open("w+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(bytes(size))  # On a full disk, a store into a sparse file would kill the process.
            file.flush()
            unnamed.rename(self._path)
            return mmap.mmap(file.fileno(), size)  # It keeps the file open, and so locked.

    def begin(self, episode_id: str | None, *, authorized: bool) -> int | None:
        """Returns the call's slot, for `end`. There are as many as the calls that the gateway admits at once."""
        if episode_id is None:
            return None
        slot = self._free.pop()
        self._write(slot, authorized, episode_id.encode())
        return slot

    def end(self, slot: int | None) -> None:
        """A call that a shutdown cancels is lost like a killed process' call, so it stays in the journal."""
        if slot is not None and not ((task := asyncio.current_task()) and task.cancelling()):
            self._write(slot, False, b"")
            self._free.append(slot)

    def _write(self, slot: int, authorized: bool, episode_id: bytes) -> None:
        _ALIVE_AT.pack_into(self._memory, 0, time.time())
        _SLOT.pack_into(self._memory, slot, authorized, episode_id)

    def of_the_dead(self) -> Iterator[DeadJournal]:
        """The journals that other processes have left. Whoever has dealt with one removes it."""
        for path in self._folder.glob(f"*{_SUFFIX}"):
            # Either it is locked, or another process has just removed it. A shared lock lets several readers in at once.
            with suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                yield _read(path, file.read())

    def close(self) -> None:
        if len(self._free) == len(self._slots):
            with suppress(OSError):
                self._path.unlink()


def _read(path: Path, content: bytes) -> DeadJournal:
    """A power cut may have left the file short."""
    content = content.ljust(_ALIVE_AT.size, b"\0")
    (alive_at,), slots = _ALIVE_AT.unpack_from(content), content[_ALIVE_AT.size :]
    whole_slots = slots[: len(slots) - len(slots) % _SLOT.size]
    calls = {(authorized, name.decode(errors="replace")) for authorized, name in _SLOT.iter_unpack(whole_slots) if name}
    return DeadJournal(path, time.monotonic() - max(time.time() - alive_at, 0), calls)
