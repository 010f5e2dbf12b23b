"""Finding a model's routers, and stepping in where one chooses its experts.

Families weigh their experts in many ways: by a softmax before or after the choice, by a sigmoid, with a bias that only
steers the choice, or within groups. But each makes the choice by one top-k over all its experts. Only that call is
replaced, so the weights still come from the family's own code, and so do their gradients.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from forgeway.mixture.config import Mixture

Choose = Callable[[Tensor], Tensor]
"""Takes the router's own choice, as (tokens, k), and returns the one to go on with."""

_ROUTER_CLASSES = ("Router", "Gate", "Gating")


def find_routers(model: nn.Module) -> dict[int, nn.Module]:
    """By the number of their layer. Empty unless each sparse layer has exactly one."""
    found = []
    for name, module in model.named_modules():
        numbers = [int(part) for part in name.split(".") if part.isdecimal()]
        if numbers and type(module).__name__.endswith(_ROUTER_CLASSES):
            found.append((numbers[0], module))
    routers = dict(found)
    return routers if len(routers) == len(found) else {}


def run_router(router: nn.Module, mixture: Mixture, choose: Choose, /, *args: Any, **kwargs: Any) -> Any:
    """The router's forward, with the experts that `choose` returns."""
    with _Choosing(mixture, choose):
        return type(router).forward(router, *args, **kwargs)


class _Choosing(TorchFunctionMode):
    def __init__(self, mixture: Mixture, choose: Choose) -> None:
        super().__init__()
        self._mixture = mixture
        self._choose = choose
        self._before_masking: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.masked_fill:
            self._before_masking[result] = args[0]
        elif func in (torch.topk, Tensor.topk) and self._is_the_choice(args[0], result.indices):
            # A router that keeps to its best groups masks the others' scores, but a given expert may be in any group.
            scores = self._before_masking.get(args[0], args[0])
            chosen = self._choose(result.indices)
            return torch.return_types.topk((scores.gather(-1, chosen), chosen))
        return result

    def _is_the_choice(self, scores: Tensor, indices: Tensor) -> bool:
        """The top-k of groups, or within a group, has other sizes."""
        return scores.shape[1:] == (self._mixture.experts,) and indices.shape[1:] == (self._mixture.top_k,)
