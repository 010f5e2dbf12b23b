"""Which token's keys and values lie in which slot: a prefix tree with one node, and one slot, per token."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class PrefixCache:
    """A *path* is the slots of a request's tokens so far. It pins them until it is released.

    Paths are released last token first, so a node always falls idle after its children. The longest idle node is
    therefore a leaf, and evicting it never orphans another.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[tuple[Hashable, int], int] = {}  # (the parent's slot or the scope, token) -> slot
        self._keys: dict[int, tuple[Hashable, int]] = {}
        self._users = [0] * capacity
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def room(self) -> int:
        """How many slots no path pins."""
        return self.capacity - len(self._keys) + len(self._idle)

    def match(self, path: list[int], scope: Hashable, tokens: Sequence[int]) -> None:
        """Extend `path` over as many of `tokens` as the tree holds."""
        while len(path) < len(tokens):
            slot = self._slots.get((path[-1] if path else (scope,), tokens[len(path)]))
            if slot is None:
                return
            self._idle.pop(slot, None)
            self._users[slot] += 1
            path.append(slot)

    def grow(self, path: list[int], scope: Hashable, tokens: Sequence[int], count: int) -> None:
        """After `match`, give the next `count` tokens new slots, which the caller must fill."""
        for token in tokens[len(path) : len(path) + count]:
            slot = len(self._keys)
            if slot == self.capacity:
                slot, _ = self._idle.popitem(last=False)
                del self._slots[self._keys[slot]]
            self._keys[slot] = key = (path[-1] if path else (scope,), token)
            self._slots[key] = slot
            self._users[slot] = 1
            path.append(slot)

    def release(self, path: Sequence[int]) -> None:
        for slot in reversed(path):
            self._users[slot] -= 1
            if not self._users[slot]:
                self._idle[slot] = None
