"""Finding an episode's processes. On Linux they are read from /proc; elsewhere only process groups are known."""

import ctypes
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

LINUX = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Descendants that lose their parent become our children, even those that have left their session."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children_of(wanted: int) -> frozenset[int]:
    return frozenset(pid for pid, parent, _ in _processes() if parent == wanted)


def groups_under(roots: frozenset[int]) -> set[int]:
    """The process groups of `roots` and their descendants. A signal to a group also reaches a child just forked."""
    if not LINUX:
        return set(roots)
    children, group_of = defaultdict(list), {}
    for pid, parent, group in _processes():
        children[parent].append(pid)
        group_of[pid] = group
    found = list(roots)
    for pid in found:
        found += children.pop(pid, [])
    # A group of 0 is one that this PID namespace cannot see, and `killpg` would take it for our own.
    return {group_of.get(pid, 0) for pid in found} - {0, os.getpgrp()}


def with_variable(assignment: str) -> frozenset[int]:
    """The other processes that were started with this `NAME=value` in their environment."""
    found = set()
    for pid, _, _ in _processes():
        with suppress(OSError):
            if os.fsencode(assignment) in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                found.add(pid)
    return frozenset(found - {os.getpid()})


def living_groups(groups: Iterable[int]) -> frozenset[int]:
    living = set()
    for group in groups:
        with suppress(OSError):
            os.killpg(group, 0)
            living.add(group)
    return frozenset(living)


def _processes() -> Iterator[tuple[int, int, int]]:
    """The id, parent and group of every process."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            _state, parent, group, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            yield int(folder.name), int(parent), int(group)
