"""Merging token sequences by their prefixes, in time that follows the tokens given and not the prompts they extend."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .shape import NO_INTS, Ints


@dataclass(slots=True, eq=False)
class _Run:
    """The tokens that one insertion added. Runs are never split, so a `Prefix` stays valid."""

    ids: Ints
    depth: int
    parent: "_Run | None"
    children: dict[tuple[int, int], "_Run"] = field(default_factory=dict)
    """By the child's depth and first id."""
    offset: int = 0
    """Where `Trie.flatten` put its first token."""


class Prefix(NamedTuple):
    """A sequence in the trie: its length and the run that holds its last token."""

    run: _Run
    length: int

    def first(self, length: int) -> "Prefix":
        run = self.run
        while run.parent is not None and run.depth >= length:
            run = run.parent
        return Prefix(run, length)

    def extend(self, ids: Ints) -> "Prefix":
        run, length = self
        while len(ids):
            known = run.ids[length - run.depth :][: len(ids)]
            differing = np.flatnonzero(known != ids[: len(known)])
            same = int(differing[0]) if len(differing) else len(known)
            ids, length = ids[same:], length + same
            if len(ids):
                key = (length, int(ids[0]))
                if key not in run.children:
                    run.children[key] = _Run(ids.copy(), length, run)  # a view would keep the whole prompt alive
                run = run.children[key]
        return Prefix(run, length)

    def last_token(self) -> int:
        """Its index in the arrays that `Trie.flatten` has returned."""
        return self.run.offset + self.length - self.run.depth - 1


class Trie:
    def __init__(self) -> None:
        self.root = Prefix(_Run(NO_INTS, 0, None), 0)

    def flatten(self) -> tuple[Ints, Ints]:
        """The ids and positions of all tokens, depth first."""
        ids, positions, offset = [], [], 0
        waiting = [self.root.run]
        while waiting:
            run = waiting.pop()
            run.offset = offset
            offset += len(run.ids)
            ids.append(run.ids)
            positions.append(np.arange(run.depth, run.depth + len(run.ids)))
            # The deepest child comes off the stack first, and among equals the oldest.
            waiting.extend(sorted(run.children.values(), key=lambda child: -child.depth)[::-1])
        return np.concatenate(ids), np.concatenate(positions)
