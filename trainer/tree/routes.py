"""The routes of the tokens that a forward is computing, for the routers that replay them.

Invariant: they are laid out as the hidden states are. Code that runs a layer again later, or on a part of its tokens,
enters `routed` with the same routes, or with the same part of them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .forest import NO_ROUTE, Forest
from .shape import Ints


class RowRoutes(NamedTuple):
    experts: Tensor
    """(rows, length, layers, k)."""
    tokens: Tensor
    """(rows, length): the index of each token in the forest, and -1 for padding."""

    @classmethod
    def of(cls, forest: Forest, tokens: Ints, device: torch.device) -> "RowRoutes | None":
        if forest.routes is None or not forest.tokens:
            return None
        experts = forest.routes[tokens]
        experts[tokens < 0] = NO_ROUTE
        return cls(torch.from_numpy(experts).to(device), torch.from_numpy(tokens).to(device))


_current: ContextVar[RowRoutes | None] = ContextVar("routes", default=None)


def current_routes() -> RowRoutes | None:
    return _current.get()


def current_routes_by_tile(sizes: list[int]) -> Sequence[RowRoutes | None]:
    """For tiles of the rows that have these lengths. Whatever they add to the rows' own length is padding."""
    routes = _current.get()
    if routes is None:
        return [None] * len(sizes)
    padding = sum(sizes) - routes.tokens.shape[1]
    experts = pad(routes.experts, (0, 0, 0, 0, 0, padding), value=NO_ROUTE) if padding else routes.experts
    tokens = pad(routes.tokens, (0, padding), value=-1)
    return list(map(RowRoutes, experts.split(sizes, dim=1), tokens.split(sizes, dim=1)))


@contextmanager
def routed(routes: RowRoutes | None) -> Iterator[None]:
    token = _current.set(routes)
    try:
        yield
    finally:
        _current.reset(token)
