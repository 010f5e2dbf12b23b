"""Routing replay: each token goes to the experts that the engine chose for it.

- Only the choice is replayed. The experts' weights come from the live router, which therefore still learns.
- The live router chooses for a token without routes, and wherever the routes are not k different experts of the model.
- It takes no part in a collective, so it does not matter which rank holds a token or an expert.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from forgeway.mixture.config import Mixture
from forgeway.modeling.routers import find_routers, run_router

from ..step.batch import StepFailed
from ..tree import Forest, Scorer
from ..tree.forest import NO_ROUTE
from ..tree.forward import device_of
from ..tree.patching import swapped
from ..tree.routes import RowRoutes, current_routes

log = logging.getLogger(__name__)


class Replay:
    """From its making on, the model follows the routes of each forest that has some."""

    def __init__(self, routers: dict[int, nn.Module], mixture: Mixture, device: torch.device) -> None:
        self._routers = routers
        self._mixture = mixture
        self._device = device
        self._mismatches: Tensor | None = None
        """By token and layer, while a forward is measured."""
        for layer, router in routers.items():
            # Kept out of the compiled graphs, which would otherwise depend on the layer and on the forest.
            vars(router)["forward"] = torch.compiler.disable(partial(self._route, layer))

    @contextmanager
    def measuring(self, batch: Forest, part: Forest, shares: list[dict[str, Tensor]]) -> Iterator[None]:
        """Wrap the forward of a part of the batch, to add this rank's share of `route_mismatch` to `shares`."""
        if batch.routes is None:
            yield
            return
        if (shape := batch.routes.shape[1:]) != (self._mixture.layers, self._mixture.top_k):
            raise StepFailed(f"its routes are another model's, with {shape[0]} layers and {shape[1]} experts a token")
        # The last row takes what is written for padding.
        mismatches = torch.zeros(part.tokens + 1, self._mixture.layers, dtype=torch.bool, device=self._device)
        with swapped(self, "_mismatches", mismatches):
            yield
        owned = torch.from_numpy(batch.owned_by(part)).to(self._device)
        pairs = max(batch.routed_tokens, 1) * len(self._routers)
        shares.append({"route_mismatch": mismatches[owned].sum().double() / pairs})

    def _route(self, layer: int, /, *args: Any, **kwargs: Any) -> Any:
        router, routes = self._routers[layer], current_routes()
        if routes is None:
            return type(router).forward(router, *args, **kwargs)
        return run_router(router, self._mixture, partial(self._choose, layer, routes), *args, **kwargs)

    def _choose(self, layer: int, routes: RowRoutes, own: Tensor) -> Tensor:
        given = routes.experts[:, :, layer].flatten(0, 1).long()
        ordered = given.sort().values
        if self._mismatches is not None:
            differs = (ordered != own.sort().values).any(-1) & (ordered[:, -1] != NO_ROUTE)
            self._mismatches[routes.tokens.flatten(), layer] = differs
        is_valid = (ordered[:, 0] >= 0) & (ordered[:, -1] < self._mixture.experts) & (ordered.diff() > 0).all(-1)
        return torch.where(is_valid[:, None], given, own)


def start_replay(model: nn.Module, config: object, scorer: Scorer, setting: Literal["auto"] | bool) -> Replay | None:
    """None if the model is to route by itself. Raises `ValueError` if the setting is true and replay cannot work."""
    mixture = Mixture.of(config)
    if setting is False or (setting == "auto" and mixture is None):
        return None
    routers = find_routers(model)
    problem = _find_problem(routers, mixture, scorer) if mixture else "it is not a mixture of experts"
    if mixture and not problem:
        return Replay(routers, mixture, device_of(model))
    if setting is True:
        raise ValueError(f"its routing cannot be replayed, because {problem}; set train.routing_replay to false")
    log.warning("training goes on without routing replay, which this model cannot have, because %s", problem)
    return None


def _find_problem(routers: dict[int, nn.Module], mixture: Mixture, scorer: Scorer) -> str | None:
    """The self-check. Each router is tried on its real input, inside a forward, while FSDP has its weights gathered."""
    problems: dict[nn.Module, str | None] = {}

    def check(router: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        problems[router] = _problem_with(lambda choose: run_router(router, mixture, choose, *args, **kwargs), output)

    ids = np.arange(13) * 7 % scorer.vocabulary
    forest = Forest.from_pairs([(ids[:-1].tolist(), ids[-1:].tolist())])
    forest = replace(forest, routes=np.full((forest.tokens, mixture.layers, mixture.top_k), NO_ROUTE, np.int16))
    with torch.no_grad(), ExitStack() as hooks:
        for router in routers.values():
            hooks.enter_context(router.register_forward_hook(check, with_kwargs=True))
        scorer.score(forest)
    if not routers or len(problems) < len(routers):
        return "its layers do not each call one router"
    return next(filter(None, problems.values()), None)


def _problem_with(run: Callable[[Callable[[Tensor], Tensor]], Any], plain_output: Any) -> str | None:
    choices: list[Tensor] = []

    def keep(own: Tensor) -> Tensor:
        choices.append(own)
        return own

    output, routes = run(keep), current_routes()
    assert routes is not None
    if [len(choice) for choice in choices] != [routes.tokens.numel()]:
        return "its routers do not choose each token's experts by one top-k"
    if not _equal(output, plain_output):
        return "replaying a router's own choice changes its output"
    if _equal(run(lambda own: (own == 0).long()), plain_output):
        return "its routers do not follow a choice that is given to them"
    return None


def _equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Tensor):
        return torch.equal(ours, theirs)
    return all(map(_equal, ours, theirs))
