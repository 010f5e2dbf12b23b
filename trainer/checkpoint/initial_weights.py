"""Puts the weights that `train.init_from` names into a policy that has just been loaded from the base model.

Invariant: each rank reads the files itself and fills its own pieces, with no collective. So a rank that fails leaves
none waiting.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from forgeway.errors import ForgewayError
from forgeway.modeling.expert_files import is_expert_factor

from .hf_files import AdapterFiles, ModelFiles
from .peft_folder import MERGE_IT, read_updates
from .pieces import box, local

Parameters = Mapping[str, Tensor]


def take_weights(parameters: Parameters, files: AdapterFiles | ModelFiles, folder: Path, *, is_adapter: bool) -> None:
    if isinstance(files, AdapterFiles):
        _take_adapter(parameters, dict(files.read(folder)))
    elif is_adapter:
        _merge_adapter(parameters, files, folder)
    else:
        _take_full_weights(parameters, files, folder)


def _take_adapter(parameters: Parameters, factors: Mapping[str, Tensor]) -> None:
    """The layers and ranks that the source lacks stay as a new adapter has them, so they add nothing and can learn."""
    rank = max(factor.shape[-2] for name, factor in factors.items() if "lora_A" in name)
    for name, factor in factors.items():
        if name not in parameters:
            if "lora_B" in name and factor.any():
                raise _not_adapted(name)
            continue
        weight = parameters[name]
        if any(theirs > ours for theirs, ours in zip(factor.shape, weight.shape, strict=True)):
            raise ForgewayError(f"it needs a larger adapter; set train.lora_rank to {rank} or more, or to 0")
        corner = tuple(slice(size) for size in factor.shape)
        whole, is_given = torch.zeros(weight.shape), torch.zeros(weight.shape, dtype=torch.bool)
        whole[corner], is_given[corner] = factor, True
        own, place = local(weight), box(weight)
        own.copy_(torch.where(place.of(is_given), place.of(whole), own.cpu()))


def _merge_adapter(parameters: Parameters, files: ModelFiles, folder: Path) -> None:
    for name, update in read_updates(folder, files.checkpoint.skeleton).items():
        if name not in parameters:
            raise ForgewayError(f"it adapts {name}, which this model ties to another weight; {MERGE_IT}")
        own = local(parameters[name])
        own += box(parameters[name]).of(update()).to(own.device)


def _take_full_weights(parameters: Parameters, files: ModelFiles, folder: Path) -> None:
    unfilled = set(parameters)
    try:
        for name, whole in files.read(folder):
            if whole.shape == parameters[name].shape:
                local(parameters[name]).copy_(box(parameters[name]).of(whole))
                unfilled.remove(name)
    except (OSError, SafetensorError) as error:
        raise ForgewayError(f"cannot read {folder} ({error}); it may just have been pruned") from None
    if unfilled:
        raise ForgewayError(
            f"it has no {min(unfilled)} of this model's shape; set `model` to the one it was trained on"
        )


def _not_adapted(name: str) -> ForgewayError:
    if is_expert_factor(name):
        fix = "set train.lora_experts = true, or train.lora_rank = 0"
        return ForgewayError(f"it adapts the experts, and this experiment does not; {fix}")
    fix = f"set train.lora_rank = 0, or {MERGE_IT}"
    return ForgewayError(f"it adapts {name.partition('.lora_')[0]}, which Forgeway's adapter leaves alone; {fix}")
