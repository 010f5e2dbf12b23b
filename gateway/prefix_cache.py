"""Remembering what was computed from the start of a history, because an agent sends all of it again with each call.

Invariant: a value is returned only if every item of its prefix compares equal to the new history's. The key is just a
hint where to look, so a collision costs time and never gives a wrong result.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

Item = TypeVar("Item")
Value = TypeVar("Value")

_KEY_ITEMS = (slice(28, 32), slice(2, 4))
"""A prefix is filed under the first of these that it has: conversations often open alike, and differ later."""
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
        for key in self._keys(scope, items):
            with self._lock:
                entry = self._entries.get(key)
            if entry and entry.prefix == items[: len(entry.prefix)]:
                return entry.value
        return None

    def put(self, scope: Hashable, prefix: list[Item], value: Value, *, size: int) -> None:
        """`size` is an estimate of the bytes that the prefix and the value keep alive."""
        if (key := next(self._keys(scope, prefix), None)) and size <= _CACHE_BYTES:
            with self._lock:
                self._entries[key] = _Entry(prefix, value, size)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _keys(self, scope: Hashable, items: list[Item]) -> Iterator[Hashable]:
        for part in _KEY_ITEMS:
            if len(items) >= part.stop:
                yield scope, hash(tuple(map(self._hashable, items[part])))
