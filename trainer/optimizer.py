"""AdamW on this rank's pieces of the trained weights. The moments are placed on the ranks as their weights are."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from .checkpoint.pieces import box, copies, local
from .checkpoint.state import UPDATES, load_state
from .ranks import Ranks


class Snapshot(NamedTuple):
    """A copy in host memory, which later steps do not change."""

    weights: dict[str, Tensor]
    state: dict[str, Tensor] | None
    """All that a checkpoint holds, the weights included. None if only the weights were copied."""


class Optimizer:
    def __init__(self, parameters: Mapping[str, Tensor], ranks: Ranks) -> None:
        self.max_grad_norm = 1.0
        self.weight_decay = 0.0
        self._parameters = parameters
        self._ranks = ranks
        self._means = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
        self._squares = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
        self._updates = torch.zeros(1, dtype=torch.int64)

    def zero_grad(self) -> None:
        for weight in self._parameters.values():
            weight.grad = None

    def grad_norm(self) -> float:
        """A piece that several ranks hold counts once."""
        by_copies = defaultdict(list)
        for weight in self._parameters.values():
            if weight.grad is not None:
                by_copies[copies(weight, self._ranks)].append(local(weight.grad))
        own = [torch.nn.utils.get_total_norm(some).item() / math.sqrt(count) for count, some in by_copies.items()]
        return math.hypot(*self._ranks.compute.gather(math.hypot(*own)))

    def step(self, learning_rate: float, grad_norm: float) -> None:
        held = {name: weight for name, weight in self._parameters.items() if local(weight).numel()}
        device = self._ranks.device
        adamw(
            [local(weight) for weight in held.values()],
            [
                torch.zeros_like(local(weight)) if weight.grad is None else local(weight.grad)
                for weight in held.values()
            ],
            [local(self._means[name]) for name in held],
            [local(self._squares[name]) for name in held],
            [],
            [torch.full((), float(self._updates), device=device) for _ in held],
            fused=True,
            grad_scale=torch.tensor(max(1.0, grad_norm / self.max_grad_norm), device=device),
            amsgrad=False,
            beta1=0.9,
            beta2=0.95,
            lr=learning_rate,
            weight_decay=self.weight_decay,
            eps=1e-15,
            maximize=False,
        )
        self._updates += 1
        self.zero_grad()

    def forget(self) -> None:
        """Reset AdamW's moments. Those of one loss would otherwise set the size of the first steps on another."""
        for moment in (*self._means.values(), *self._squares.values(), self._updates):
            local(moment).zero_()

    def snapshot(self, *, checkpoint: bool = True) -> Snapshot:
        if not checkpoint:
            return Snapshot(_on_host(self._parameters), None)
        state = _on_host(self._state())
        return Snapshot({name: state[f"weight:{name}"] for name in self._parameters}, state)

    def read(self, folder: Path) -> None:
        """Raises `ValueError`, and changes nothing, if the files are of another shape of model."""
        load_state(folder, self._state(), self._ranks)

    def align(self, stored: Iterable[tuple[str, Tensor]]) -> float:
        """Move each weight as little as makes it round to the stored one, and return the largest move.

        The stored tensors are whole. Those in FP32 are taken as they are. With a narrower type, the digits that it lacks
        are kept where they can be, since they hold the last updates. Raises `ValueError` for another shape of model.
        """
        missing, largest = set(self._parameters), 0.0
        for name, whole in stored:
            if name not in missing:
                raise ValueError(f"only one of them has {name}")
            missing.remove(name)
            weight = self._parameters[name]
            if whole.shape != weight.shape:
                raise ValueError(f"{name} has another shape")
            if (own := local(weight)).numel():
                aligned = _nearest_that_rounds_to(box(weight).of(whole).to(own.device), own)
                largest = max(largest, (aligned - own).abs().max().item())
                own.copy_(aligned)
        if missing:
            raise ValueError(f"only one of them has {min(missing)}")
        return max(self._ranks.compute.gather(largest))

    def _state(self) -> dict[str, Tensor]:
        kinds = {"weight": self._parameters, "mean": self._means, "square": self._squares}
        state = {f"{kind}:{name}": each.detach() for kind, tensors in kinds.items() for name, each in tensors.items()}
        return state | {UPDATES: self._updates}


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A DTensor keeps its mesh and its placements."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _nearest_that_rounds_to(stored: Tensor, own: Tensor) -> Tensor:
    def edge(toward: float) -> Tensor:
        neighbour = stored.nextafter(torch.full_like(stored, toward))
        return stored.float().lerp(neighbour.float(), 0.49)  # halfway might round to the neighbour

    moved = own.nan_to_num().clamp(edge(-math.inf), edge(math.inf))
    return torch.where(own.to(stored.dtype) == stored, own, moved)
