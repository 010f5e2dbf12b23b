"""The gateway's part in routing replay: which of a call's routes to ask the engine for, and what to store.

A call asks for the routes from the first token that its bases lack. That is usually its parent's last token, which no
forward had computed yet. After a call that brought none, the next one that does fills the gap.
"""

import base64
import logging
from functools import partial
from typing import NamedTuple

from forgeway.mixture.config import load_mixture
from forgeway.mixture.npy import read_routes, write_routes
from forgeway.pool import Pool
from forgeway.settings import Settings
from forgeway.types import Routes

from . import offload
from .engines import RouteNeed

log = logging.getLogger(__name__)

_CHARACTERS_TO_DECODE = 500_000
"""Longer routes are decoded in a thread."""


class RoutePlan(NamedTuple):
    covered: int
    """How many of the prompt's first tokens have routes already."""
    start: int | None
    """The first token whose routes the engine is asked for. None if the call will not be trained on."""


NO_PLAN = RoutePlan(0, None)


class RoutingReplay:
    def __init__(self, pool: Pool, *, from_0_1: bool) -> None:
        self.need = route_need(pool.settings, from_0_1=from_0_1)
        self._pool = pool
        self._mixture = None if self.need == "none" else load_mixture(pool.settings.model)
        self._has_warned = False

    async def plan(self, base_id: str | None, base_tokens: int, prompt_tokens: int, *, trained: bool) -> RoutePlan:
        covered = min(await self._pool.routes.covered_tokens(base_id), base_tokens) if base_id else 0
        # The prompt's last token gives the first sampled one, so its routes should be this call's own.
        return RoutePlan(covered, min(covered, prompt_tokens - 1) if trained else None)

    async def to_store(self, plan: RoutePlan, returned: str | None, tokens: int) -> Routes | None:
        """`returned` is the engine's `routed_experts`, and `tokens` the length of the stored prompt and reply."""
        if returned and plan.start is not None and plan.start < tokens - 1:
            decode = partial(self._decoded, returned, plan.start, tokens - 1)
            try:
                return await offload.run(decode, heavy=len(returned) > _CHARACTERS_TO_DECODE)
            except ValueError as error:
                if not self._has_warned:
                    log.warning("a call is stored without the routes that its engine returned: %s", error)
                self._has_warned = True
        return Routes(plan.covered, plan.covered) if plan.covered else None

    def _decoded(self, returned: str, start: int, stop: int) -> Routes:
        # There are more than were asked for if the gateway ended the reply before the engine did.
        routes = read_routes(base64.b64decode(returned))[: stop - start]
        per_token = (self._mixture.layers, self._mixture.top_k) if self._mixture else routes.shape[1:]
        if routes.shape != (expected := (stop - start, *per_token)):
            raise ValueError(f"they have the shape {list(routes.shape)}, not {list(expected)}")
        return Routes(start, stop, write_routes(routes))


def route_need(settings: Settings, *, from_0_1: bool) -> RouteNeed:
    """Release 0.1 had no replay, so its experiments get it only by asking."""
    setting = settings.train.routing_replay
    if setting is True:
        return "required"
    return "wanted" if setting == "auto" and not from_0_1 and load_mixture(settings.model) else "none"
