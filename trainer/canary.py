"""The canary: a random adapter on every layer that the policy adapts, saved in each version's folder.

At a low learning rate, a version differs from the base model by less than an engine's rounding. So its probe cannot show
that an engine applies it. The canary has the same tensor names, but moves the logprobs far more than rounding does.
An engine may also drop one kind of module, such as the experts, so the trainer records what each such loss would give.

Invariant: making it leaves the policy's weights as they were, bit for bit.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from forgeway.lora.families import EXPERTS, engine_module
from forgeway.modeling.expert_files import is_expert_factor

from .checkpoint.hf_files import AdapterFiles
from .ranks import Ranks

ENOUGH_EFFECT = 1.0
"""The mean change of a logprob. It is far above rounding, and a much stronger canary would amplify the rounding too."""
ENOUGH_EFFECT_OF_A_KIND = 0.25
"""The same, from leaving out one kind of module."""
_RAISES = 3
"""How many times a kind with less effect than that has its strength doubled."""
_STRENGTHS = [2.0**power for power in range(-7, 2)]
"""The size of each layer's update, as a multiple of its input's, whatever the adapter's scale."""

Strengths = dict[str, float]
"""By kind of module."""
Measure = Callable[[Strengths], list[float]]


@dataclass(frozen=True)
class Canary:
    """It has rank 1, so it adds little to a version's folder."""

    weights: Mapping[str, Tensor]
    files: AdapterFiles
    logprobs: list[float]
    """Of the probe's text."""
    logprobs_without: dict[str, list[float]]
    """The same with one kind of module left out, by vLLM's name for that kind."""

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
    unit_weights = _random_weights(parameters)

    def weights_at(strengths: Strengths) -> dict[str, Tensor]:
        return {
            name: weight * (strengths[_kind(name)] / files.scale) if "lora_B" in name else weight
            for name, weight in unit_weights.items()
        }

    def logprobs_at(strengths: Strengths) -> list[float]:
        for name, values in weights_at(strengths).items():
            _set_padded(parameters[name], values)
        return ranks.compute.broadcast(probe())  # so that all ranks choose the same strengths

    canary = None
    if even := _even_strengths(sorted(set(map(_kind, parameters))), logprobs_at, base_logprobs):
        for strengths, logprobs, without in _raising_weak_kinds(even, logprobs_at):
            canary = Canary(weights_at(strengths), files.of_rank_one(), logprobs, without)
    for name, weight in parameters.items():
        weight.detach().copy_(saved[name])
    return canary


def _even_strengths(kinds: Sequence[str], logprobs_at: Measure, base_logprobs: Sequence[float]) -> Strengths | None:
    chosen = None
    for strength in _STRENGTHS:
        strengths = dict.fromkeys(kinds, strength)
        effect = _effect(logprobs_at(strengths), base_logprobs)
        if not math.isfinite(effect):
            break
        chosen = strengths
        if effect >= ENOUGH_EFFECT:
            break
    return chosen


def _raising_weak_kinds(
    strengths: Strengths, logprobs_at: Measure
) -> Iterator[tuple[Strengths, list[float], dict[str, list[float]]]]:
    """Each is better than the last: strengths, their logprobs, and the logprobs without each kind."""
    for _ in range(_RAISES + 1):
        logprobs = logprobs_at(strengths)
        without = {kind: logprobs_at(strengths | {kind: 0.0}) for kind in strengths}
        effects = {kind: _effect(logprobs, without[kind]) for kind in strengths}
        if not math.isfinite(sum(effects.values())):
            return
        yield strengths, logprobs, without
        weak = [kind for kind in strengths if effects[kind] < ENOUGH_EFFECT_OF_A_KIND]
        if not weak:
            return
        strengths = strengths | {kind: 2 * strengths[kind] for kind in weak}


def _effect(logprobs: Sequence[float], others: Sequence[float]) -> float:
    return fmean(abs(ours - other) for ours, other in zip(logprobs, others, strict=True))


def _kind(name: str) -> str:
    return EXPERTS if is_expert_factor(name) else engine_module(name.partition(".lora_")[0])


def _random_weights(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each layer's update is about as large as its input, before the adapter's scale."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, weight in parameters.items():
        *experts, rows, columns = weight.shape
        if "lora_A" in name:
            weights[name] = torch.randn(*experts, 1, columns, generator=generator) / math.sqrt(columns)
        else:
            weights[name] = torch.randn(*experts, rows, 1, generator=generator)
    return weights


def _set_padded(weight: Tensor, values: Tensor) -> None:
    """The zeros in the adapter's other ranks add nothing."""
    whole = torch.zeros(weight.shape, device=weight.device)
    whole[..., : values.shape[-2], : values.shape[-1]] = values
    if isinstance(weight, DTensor):
        whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
    weight.detach().copy_(whole)
