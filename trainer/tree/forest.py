"""Calls merged into prefix trees. Only tokens that some loss needs are kept."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forgeway.mixture.npy import read_routes
from forgeway.types import Call

from .shape import NO_INTS, Ints, Shape
from .trie import Prefix, Trie

Pair = tuple[Sequence[int], Sequence[int]]
NO_ROUTE = -1


class Entry(NamedTuple):
    """A trained call. Loss belongs to entries, not to tokens: two that sampled the same ids stay two."""

    key: str
    targets: Ints
    temperature: float
    last: int
    """The token that predicts the last target. The last target itself predicts nothing, so it need not be computed."""
    json_schema: str | None = None


@dataclass(frozen=True, eq=False)
class Forest:
    ids: Ints
    shape: Shape
    entries: tuple[Entry, ...]
    """Ordered by `last`. Every leaf is the `last` of some entry."""
    routes: NDArray[np.int16] | None = None
    """The experts that an engine chose, as (tokens, layers, k). A token for which none are known has `NO_ROUTE`."""

    @classmethod
    def from_calls(cls, calls: Iterable[Call]) -> "Forest":
        """Merge calls of any episodes, each after its base. Excluded calls get no entry."""
        trie = Trie()
        seen: dict[str, Prefix] = {}
        trained, sequences = [], []
        for call in calls:
            name = f"call {call.id}"
            if call.id in seen:
                raise ValueError(f"{name} is given twice")
            base = trie.root if call.base_id is None else seen.get(call.base_id)
            if base is None:
                raise ValueError(f"{name} extends call {call.base_id}, which does not come before it")
            if not 0 <= call.base_tokens <= base.length:
                raise ValueError(f"{name} extends {call.base_tokens} tokens of a base that has {base.length}")
            completion = _ids(call.completion_ids, f"the completion of {name}")
            new_ids = _ids(call.new_ids, f"the prompt of {name}")
            seen[call.id] = base.first(call.base_tokens).extend(np.concatenate([new_ids, completion]))
            sequences.append((call, seen[call.id]))
            if call.excluded is None and len(completion):
                entry = _entry(call.id, name, seen[call.id], completion, call.temperature)
                trained.append((entry._replace(json_schema=call.json_schema), seen[call.id]))
        return cls._from_trie(trie, trained, sequences)

    @classmethod
    def from_pairs(cls, pairs: Iterable[Pair], temperatures: Sequence[float] | None = None) -> "Forest":
        """Merge (prompt, completion) pairs. A pair's key is its index; one with an empty completion gets no entry."""
        pairs = list(pairs)
        if temperatures is None:
            temperatures = [1.0] * len(pairs)
        if len(temperatures) != len(pairs):
            raise ValueError(f"{len(pairs)} pairs need as many temperatures, not {len(temperatures)}")
        trie = Trie()
        trained = []
        for index, (pair, temperature) in enumerate(zip(pairs, temperatures, strict=True)):
            name = f"pair {index}"
            try:
                prompt_ids, completion_ids = pair
            except (TypeError, ValueError):
                raise ValueError(f"{name} must be (prompt_ids, completion_ids)") from None
            prompt = _ids(prompt_ids, f"the prompt of {name}")
            completion = _ids(completion_ids, f"the completion of {name}")
            if len(completion):
                whole = trie.root.extend(np.concatenate([prompt, completion]))
                trained.append((_entry(str(index), name, whole, completion, temperature), whole))
        return cls._from_trie(trie, trained)

    @classmethod
    def _from_trie(
        cls, trie: Trie, trained: list[tuple[Entry, Prefix]], calls: Sequence[tuple[Call, Prefix]] = ()
    ) -> "Forest":
        ids, positions = trie.flatten()
        entries = [entry._replace(last=whole.first(whole.length - 1).last_token()) for entry, whole in trained]
        shape = Shape(positions)
        return cls(ids, shape, (), _merged_routes(shape, calls)).only(entries)

    def only(self, entries: Iterable[Entry]) -> "Forest":
        """The forest of just these entries."""
        paths, kept = [NO_INTS], []
        previous, count = -1, 0
        for entry in sorted(entries, key=lambda entry: entry.last):
            paths.append(self.shape.path(entry.last, after=previous))
            previous, count = entry.last, count + len(paths[-1])
            kept.append(entry._replace(last=count - 1))
        tokens = np.concatenate(paths)
        routes = None if self.routes is None else self.routes[tokens]
        return Forest(self.ids[tokens], Shape(self.shape.positions[tokens]), tuple(kept), routes)

    def parts(self, branch_sets: Iterable[Iterable[int]]) -> list["Forest"]:
        """A forest for each set of branches. An entry goes with the first branch that holds it."""
        entries: list[list[Entry]] = [[] for _ in self.shape.starts]
        for entry, branch in zip(self.entries, self.shape.branches_of(self._lasts()).tolist(), strict=True):
            entries[branch].append(entry)
        return [self.only(entry for branch in branches for entry in entries[branch]) for branches in branch_sets]

    def owned_by(self, part: "Forest") -> Ints:
        """The part's tokens that its entries are the first in this forest to need. In a split, each has one owner."""
        added = dict(zip(self.keys, np.diff(self._lasts(), prepend=-1).tolist(), strict=True))
        return np.concatenate([NO_INTS, *(part.shape.path(e.last, most=added[e.key]) for e in part.entries)])

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(entry.key for entry in self.entries)

    @property
    def lengths(self) -> list[int]:
        """The sampled tokens of each entry."""
        return [len(entry.targets) for entry in self.entries]

    @property
    def tokens(self) -> int:
        return len(self.ids)

    @cached_property
    def routed_tokens(self) -> int:
        return 0 if self.routes is None else int(np.count_nonzero(self.routes[:, 0, 0] != NO_ROUTE))

    @property
    def row_tokens(self) -> int:
        """The tokens that one row per call would compute."""
        return int(self.shape.positions[self._lasts()].sum()) + len(self.entries)

    @property
    def longest(self) -> int:
        """The tokens of the longest branch, which no split can shorten."""
        return int(self.shape.lengths.max(initial=0))

    def sources(self) -> Ints:
        """For each sampled token, the token that predicts it."""
        return np.concatenate([NO_INTS, *(self.shape.path(e.last, most=len(e.targets)) for e in self.entries)])

    def targets(self) -> Ints:
        return np.concatenate([NO_INTS, *(entry.targets for entry in self.entries)])

    def _lasts(self) -> Ints:
        return np.array([entry.last for entry in self.entries], np.int64)


def _entry(key: str, name: str, whole: Prefix, completion: Ints, temperature: float) -> Entry:
    if whole.length == len(completion):
        raise ValueError(f"{name} has an empty prompt, so nothing predicts its first token; start it with a BOS id")
    if not (math.isfinite(temperature) and temperature > 0):
        raise ValueError(f"{name} has temperature {temperature}; it must be above 0")
    return Entry(key, completion, temperature, last=-1)


def _merged_routes(shape: Shape, calls: Sequence[tuple[Call, Prefix]]) -> NDArray[np.int16] | None:
    """Calls may have other routes for a token that they share, since they ran on other engines or versions.

    The trained call that sampled the token comes first, then one whose prompt ends in it, and then the earliest call.
    """
    merged = None
    claims = np.zeros(len(shape.positions), np.int8)
    for call, whole in calls:
        if call.routes is None or call.routes.npy is None:
            continue
        start, stop, experts = call.routes.start, call.routes.stop, read_routes(call.routes.npy)
        if merged is None:
            merged = np.full((len(claims), *experts.shape[1:]), NO_ROUTE, np.int16)
        if not 0 <= start < stop <= whole.length or experts.shape != (stop - start, *merged.shape[1:]):
            raise ValueError(f"the routes of call {call.id} do not fit its tokens, or the other calls' routes")
        tokens = shape.path(whole.first(stop).last_token(), most=stop - start)
        claim = np.ones(len(tokens), np.int8)
        if call.excluded is None:
            positions, prompt_length = shape.positions[tokens], whole.length - len(call.completion_ids)
            claim[positions == prompt_length - 1] = 2
            claim[positions >= prompt_length] = 3
        wins = claim > claims[tokens]
        merged[tokens[wins]], claims[tokens[wins]] = experts[wins], claim[wins]
    return merged


def _ids(given: Any, name: str) -> Ints:
    try:
        ids = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    except (TypeError, ValueError, RuntimeError):
        ids = None
    if ids is None or ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a flat sequence of integer token ids, not {given!r:.60}")
    ids = ids.astype(np.int64)
    if ids.min(initial=0) < 0:
        raise ValueError(f"{name} holds the id {ids.min()}; token ids are never negative, so leave padding out")
    return ids
