"""Recording which experts a mixture's routers choose, in the layout that vLLM returns."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from forgeway.mixture.config import Mixture
from forgeway.mixture.npy import ExpertIds, id_type
from forgeway.modeling.routers import find_routers, run_router


class RouteRecorder:
    def __init__(self, model: PreTrainedModel, mixture: Mixture) -> None:
        self._mixture = mixture
        self._chosen: dict[int, Tensor] = {}
        self._routers = find_routers(model)
        for layer, router in self._routers.items():
            vars(router)["forward"] = partial(run_router, router, mixture, partial(self._record, layer))

    @classmethod
    def of(cls, model: PreTrainedModel) -> "RouteRecorder | None":
        """None for a dense model, and for one whose routers do not each choose by one top-k."""
        mixture = Mixture.of(model.config.get_text_config())
        if mixture is None:
            return None
        recorder = cls(model, mixture)
        model(torch.tensor([[5, 6, 7]], device=model.device), use_cache=False)
        tokens = [len(recorder._chosen.get(layer, ())) for layer in recorder._routers]
        return recorder if set(tokens) == {3} else None

    def zeros(self, tokens: int) -> ExpertIds:
        return np.zeros((tokens, self._mixture.layers, self._mixture.top_k), id_type(self._mixture.experts))

    def last_forward(self) -> ExpertIds:
        """The routes of its tokens."""
        chosen = torch.stack(list(self._chosen.values()), dim=1).cpu().numpy()
        routes = self.zeros(len(chosen))
        routes[:, list(self._chosen)] = chosen
        return routes

    def _record(self, layer: int, experts: Tensor) -> Tensor:
        self._chosen[layer] = experts
        return experts
