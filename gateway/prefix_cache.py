"""Remembering what was computed from the start of a history, because an agent sends all of it again with each call.

Invariant: a value is returned only if every item of its prefix compares equal to the new history's. The key is just a
hint where to look, so a collision costs time and never gives a wrong result.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

Item = TypeVar("Item")
Value = TypeVar("Value")

SHORTEST_PREFIX = 32
"""A shorter history is about as quick to go through again."""
_KEY_ITEMS = slice(SHORTEST_PREFIX - 4, SHORTEST_PREFIX)
"""Conversations often open alike, so these tell them apart better than their first items do."""
_CACHE_BYTES = 128 << 20


class _Entry(NamedTuple, Generic[Item, Value]):
    prefix: list[Item]
    value: Value
    size: int


class PrefixCache(Generic[Item, Value]):
    """It holds one prefix for each conversation of a scope, and may be used from any thread."""

    def __init__(self, hashable: Callable[[Item], Hashable]) -> None:
        self._hashable = hashable
        self._entries: LRUCache[Hashable, _Entry[Item, Value]] = LRUCache(_CACHE_BYTES, lambda entry: entry.size)
        self._lock = threading.Lock()

    def get(self, scope: Hashable, items: list[Item]) -> Value | None:
        if len(items) < SHORTEST_PREFIX:
            return None
        with self._lock:
            entry = self._entries.get(self._key(scope, items))
        return entry.value if entry and entry.prefix == items[: len(entry.prefix)] else None

    def put(self, scope: Hashable, prefix: list[Item], value: Value, *, size: int) -> None:
        """`size` is an estimate of the bytes that the prefix and the value keep alive."""
        if len(prefix) >= SHORTEST_PREFIX and size <= _CACHE_BYTES:
            with self._lock:
                self._entries[self._key(scope, prefix)] = _Entry(prefix, value, size)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _key(self, scope: Hashable, items: list[Item]) -> Hashable:
        return scope, hash(tuple(map(self._hashable, items[_KEY_ITEMS])))
