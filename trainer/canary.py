"""The canary: a random adapter on every layer that the policy adapts, saved in each version's folder.

At a low learning rate, a version differs from the base model by less than an engine's rounding. So its probe cannot show
that an engine applies it. The canary has the same tensor names, but moves the logprobs far more than rounding does.

Invariant: making it leaves the policy's weights as they were, bit for bit.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from .checkpoint.hf_files import AdapterFiles
from .ranks import Ranks

ENOUGH_EFFECT = 1.0
"""The mean change of a logprob. It is far above rounding, and a much stronger canary would amplify the rounding too."""
_STRENGTHS = [2.0**power for power in range(-7, 2)]
"""The size of each layer's update, as a multiple of its input's, whatever the adapter's scale."""


@dataclass(frozen=True)
class Canary:
    """It has rank 1, so it adds little to a version's folder."""

    weights: Mapping[str, Tensor]
    files: AdapterFiles
    logprobs: list[float]
    """Of the probe's text."""

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.files.write(folder, self.weights.items())


def make_canary(
    parameters: Mapping[str, Tensor],
    files: AdapterFiles,
    probe: Callable[[], list[float]],
    base_logprobs: Sequence[float],
    ranks: Ranks,
) -> Canary | None:
    """The weakest canary that has enough effect, or else the strongest. None if none gives finite logprobs."""
    saved = {name: weight.detach().clone() for name, weight in parameters.items()}
    canary, rank_one = None, files.of_rank_one()
    for strength in _STRENGTHS:
        weights = _random_weights(parameters, strength / files.scale)
        for name, weight in parameters.items():
            _set_padded(weight, weights[name])
        logprobs = ranks.compute.broadcast(probe())  # so that all ranks stop at the same strength
        effect = fmean(abs(ours - base) for ours, base in zip(logprobs, base_logprobs, strict=True))
        if not math.isfinite(effect):
            break
        canary = Canary(weights, rank_one, logprobs)
        if effect >= ENOUGH_EFFECT:
            break
    for name, weight in parameters.items():
        weight.detach().copy_(saved[name])
    return canary


def _random_weights(parameters: Mapping[str, Tensor], strength: float) -> dict[str, Tensor]:
    """Each layer's update is about `strength` times as large as its input, before the adapter's scale."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, weight in parameters.items():
        rows, columns = weight.shape
        if ".lora_A." in name:
            weights[name] = torch.randn(1, columns, generator=generator) / math.sqrt(columns)
        else:
            weights[name] = torch.randn(rows, 1, generator=generator) * strength
    return weights


def _set_padded(weight: Tensor, values: Tensor) -> None:
    """The zeros in the adapter's other ranks add nothing."""
    whole = torch.zeros(weight.shape, device=weight.device)
    whole[: values.shape[0], : values.shape[1]] = values
    if isinstance(weight, DTensor):
        whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
    weight.detach().copy_(whole)
