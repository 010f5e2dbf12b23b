"""AdamW on this rank's shard of the trained weights, and the checkpoint files that hold the weights and the moments.

Each rank writes one file. A tensor is its rows from all the files in turn, so any number of ranks can read them.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from .ranks import Ranks


@dataclass(frozen=True)
class Snapshot:
    """A copy in host memory, which later steps do not change."""

    tensors: dict[str, Tensor]
    updates: int

    def write(self, folder: Path, ranks: Ranks) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"rank-{ranks.rank:05}.safetensors"
        save_file(self.tensors, path, metadata={"format": "pt", "updates": str(self.updates)})
        return path


class Optimizer:
    def __init__(
        self, parameters: Mapping[str, Tensor], ranks: Ranks, *, max_grad_norm: float = 1.0, weight_decay: float = 0.0
    ) -> None:
        self._parameters = parameters
        self._max_grad_norm = max_grad_norm
        self._weight_decay = weight_decay
        self._ranks = ranks
        self._means = {name: torch.zeros_like(_local(weight)) for name, weight in parameters.items()}
        self._squares = {name: torch.zeros_like(mean) for name, mean in self._means.items()}
        self._updates = 0

    def zero_grad(self) -> None:
        for weight in self._parameters.values():
            weight.grad = None

    def grad_norm(self) -> float:
        gradients = [_local(weight.grad) for weight in self._parameters.values() if weight.grad is not None]
        return math.hypot(*self._ranks.compute.gather(torch.nn.utils.get_total_norm(gradients).item()))

    def step(self, learning_rate: float, grad_norm: float) -> None:
        rows = [
            (_local(weight), torch.zeros_like(mean) if weight.grad is None else _local(weight.grad), mean, square)
            for weight, mean, square in zip(
                self._parameters.values(), self._means.values(), self._squares.values(), strict=True
            )
            if mean.numel()
        ]
        weights, gradients, means, squares = ([row[column] for row in rows] for column in range(4))
        device = self._ranks.device
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            [torch.full((), float(self._updates), device=device) for _ in rows],
            fused=True,
            grad_scale=torch.tensor(max(1.0, grad_norm / self._max_grad_norm), device=device),
            amsgrad=False,
            beta1=0.9,
            beta2=0.95,
            lr=learning_rate,
            weight_decay=self._weight_decay,
            eps=1e-15,
            maximize=False,
        )
        self._updates += 1
        self.zero_grad()

    def forget(self) -> None:
        """Reset AdamW's moments. Those of one loss would otherwise set the size of the first steps on another."""
        for moment in (*self._means.values(), *self._squares.values()):
            moment.zero_()
        self._updates = 0

    def snapshot(self) -> Snapshot:
        return Snapshot({key: rows.to("cpu", copy=True) for key, rows in self._state().items()}, self._updates)

    def read(self, folder: Path) -> None:
        """Raises `ValueError`, and changes nothing, if the files are of another shape of model."""
        state = self._state()
        with _opened(folder) as files:
            if not files:
                raise ValueError("it has no optimizer")
            if odd := set(files[0].keys()) ^ set(state):
                raise ValueError(f"only one of them has {min(odd)}")
            shapes = {name: list(weight.shape) or [1] for name, weight in self._parameters.items()}
            for name, shape in shapes.items():
                pieces = [file.get_slice(f"weight:{name}").get_shape() for file in files]
                if [sum(piece[0] for piece in pieces), *pieces[0][1:]] != shape:
                    raise ValueError(f"{name} has another shape")
            self._updates = int(files[0].metadata()["updates"])
            for key, rows in state.items():
                total = shapes[key.partition(":")[2]][0]
                start = self._ranks.rank * math.ceil(total / self._ranks.size)  # as FSDP divides rows
                rows.copy_(_rows(files, key, start, start + len(rows)))

    def _state(self) -> dict[str, Tensor]:
        weights = {name: _local(weight) for name, weight in self._parameters.items()}
        kinds = {"weight": weights, "mean": self._means, "square": self._squares}
        return {f"{kind}:{name}": rows for kind, tensors in kinds.items() for name, rows in tensors.items()}


def read_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Whole weights, one at a time."""
    with _opened(folder) as files:
        for key in files[0].keys():  # noqa: SIM118 (it is no dict)
            if key.startswith("weight:"):
                yield key.removeprefix("weight:"), torch.cat([file.get_tensor(key) for file in files])


@contextmanager
def _opened(folder: Path) -> Iterator[list[Any]]:
    with ExitStack() as stack:
        yield [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("rank-*.safetensors"))]


def _rows(files: list[Any], key: str, start: int, stop: int) -> Tensor:
    pieces = [torch.empty(0, *files[0].get_slice(key).get_shape()[1:])]
    for file in files:
        piece = file.get_slice(key)
        count = piece.get_shape()[0]
        if max(start, 0) < min(stop, count):
            pieces.append(piece[max(start, 0) : min(stop, count)])
        start, stop = start - count, stop - count
    return torch.cat(pieces)


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return torch.atleast_1d(tensor.to_local() if isinstance(tensor, DTensor) else tensor)  # type: ignore[no-any-return]
