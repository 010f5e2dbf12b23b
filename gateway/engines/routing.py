"""Routing by cost: a call goes where its wait, plus the prefix that is missing there, costs least. No I/O.

Costs are in prefilled tokens, so one set of weights serves fast and slow hardware alike; how fast each engine is
against the others is learned from its calls.
"""

import itertools
import math
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from .completions import Generation

DECODE_COST = 1000.0
"""The cost of decoding a typical reply on an idle engine."""
NEIGHBOUR_COST = 100.0
"""What each other call on the engine adds to that."""
STALL_SHARE = 0.25
"""The share of a prefill that each running call waits for."""
FETCH_COST = 0.1
"""The cost of fetching one token from the shared cache."""
HOME_DISCOUNT = 0.9
"""A call leaves its group's home only for a real gain. Otherwise noise would draw all of a light load to one engine."""
_DECODED_TOKEN_COST = 10.0
_PREFIX_LENGTHS = (256, 1024, 2048, 4096, 16384)
_PACE_CALLS = 20
"""An engine's pace is an average over about this many calls, and counts in full only after as many."""


@dataclass(slots=True)
class Load:
    calls: int = 0
    """This gateway's calls on the engine."""
    other_gateways: int = 0
    """The other gateways' calls on it."""
    backlog: float = 0.0
    """The prefill cost of the calls that have no token yet."""
    log_pace: float = 0.0
    """The logarithm of its seconds per unit of cost."""
    paced_calls: int = 0
    """How many calls that is known from, up to `_PACE_CALLS`."""

    def slowness(self, mean_pace: float) -> float:
        # One slow call, as an engine's first often is, must not keep from it the calls that would correct its pace.
        return math.exp((self.log_pace - mean_pace) * self.paced_calls / _PACE_CALLS)


@dataclass(slots=True)
class Route:
    """The engine that was chosen for a call, and what the router expected there."""

    url: str
    uncached_tokens: int = 0
    """The prompt's tokens that are not in the engine's own cache."""
    prefill: float = 0.0
    """The cost of computing or fetching them."""
    backlog: float = 0.0
    neighbours: int = 0
    keys: Sequence[tuple[Hashable, int]] = ()
    started: bool = False
    """Whether the first token has come."""


def cost(*, prefill: float, backlog: float, calls: int, slowness: float) -> float:
    decoding = DECODE_COST + NEIGHBOUR_COST * calls
    return slowness * (decoding + backlog * STALL_SHARE + prefill * (1 + STALL_SHARE * calls))


class Router:
    """Remembers, within a bound, where prefixes were last sent. Forgetting one costs only time."""

    def __init__(self, *, shared_cache: bool = False) -> None:
        self._shared_cache = shared_cache
        self._seen: LRUCache[Hashable, dict[str, int]] = LRUCache(16_384)

    def choose(self, generation: Generation, version: int, loads: Mapping[str, Load]) -> Route:
        prompt_tokens = len(generation.prompt_ids)
        keys = _prefix_keys(generation, version)
        # Every gateway computes the same home for a group.
        home = max(loads, key=lambda url: _rendezvous_hash(url, generation.group_id or generation.episode_id))
        cached, cached_anywhere = dict.fromkeys(loads, 0), 0
        for key, most in keys:
            for url, tokens in self._seen.get(key, {}).items():
                cached_anywhere = max(cached_anywhere, min(tokens, most))
                if url in cached:
                    cached[url] = max(cached[url], min(tokens, most))
        # If another gateway served the episode's last call, it most likely sent it to the home engine.
        if generation.episode_id not in self._seen:
            cached[home] = max(cached[home], generation.shared_tokens)
        paced_calls = sum(load.paced_calls for load in loads.values())
        mean_pace = sum(load.log_pace * load.paced_calls for load in loads.values()) / max(paced_calls, 1)

        def prefill(url: str) -> float:
            fetched = max(cached_anywhere - cached[url], 0) if self._shared_cache else 0
            return prompt_tokens - cached[url] - fetched * (1 - FETCH_COST)

        def total(url: str) -> float:
            load = loads[url]
            calls = load.calls + load.other_gateways
            full = cost(prefill=prefill(url), backlog=load.backlog, calls=calls, slowness=load.slowness(mean_pace))
            return full * HOME_DISCOUNT if url == home else full

        url = min(loads, key=total)
        self._seen[generation.episode_id] = {}
        neighbours = loads[url].calls + loads[url].other_gateways
        return Route(url, prompt_tokens - cached[url], prefill(url), loads[url].backlog, neighbours, keys)

    def begin(self, route: Route, load: Load, prompt_tokens: int) -> None:
        load.calls += 1
        load.backlog += route.prefill
        self._remember(route, prompt_tokens)

    def first_token(self, route: Route, load: Load) -> None:
        if not route.started:
            route.started = True
            load.backlog = max(load.backlog - route.prefill, 0.0)

    def end(self, route: Route, load: Load) -> None:
        self.first_token(route, load)
        load.calls -= 1

    def learn(self, route: Route, load: Load, *, prompt_tokens: int, tokens: int, seconds: float) -> None:
        """Update the engine's pace and its cached prefixes from a call that ran to its end."""
        self._remember(route, prompt_tokens + tokens)
        decoding = tokens * _DECODED_TOKEN_COST * (1 + route.neighbours * NEIGHBOUR_COST / DECODE_COST)
        pace = math.log(max(seconds, 1e-6) / (1 + route.backlog * STALL_SHARE + route.prefill + decoding))
        load.paced_calls = min(load.paced_calls + 1, _PACE_CALLS)
        load.log_pace += (pace - load.log_pace) / load.paced_calls

    def _remember(self, route: Route, tokens: int) -> None:
        for key, _ in route.keys:
            self._seen.setdefault(key, {})[route.url] = tokens


def _prefix_keys(generation: Generation, version: int) -> list[tuple[Hashable, int]]:
    """Keys for the prompt's prefixes, each with the most tokens that it stands for. No key is shared between versions."""
    ids = generation.prompt_ids
    keys: list[tuple[Hashable, int]] = [((version, generation.episode_id), generation.shared_tokens)]
    lengths = [length for length in _PREFIX_LENGTHS if length < len(ids)]
    # Unrelated episodes may share the system prompt and the tools. Those of one group share their whole first prompt.
    if not generation.shared_tokens:
        lengths.append(len(ids))
    # Every token is hashed, because one that differs ends the shared prefix. The CRC reads them in place, once each.
    tokens, checksum = np.asarray(ids, dtype=np.int32), 0
    for start, end in itertools.pairwise([0, *lengths]):
        checksum = zlib.crc32(tokens[start:end].data, checksum)
        keys.append(((version, end, checksum), end))
    return keys


def _rendezvous_hash(url: str, name: str) -> int:
    """A hash that is the same in every process. CRC alone is linear, and would favour one engine."""
    return zlib.crc32(f"{name} {url}".encode()) * 2654435761 % 2**32
