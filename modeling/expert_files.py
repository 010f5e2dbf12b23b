"""The experts' part of an adapter's file, in the two forms that vLLM loads.

Invariants:
- `take_experts` undoes `file_tensors` exactly, and tells the form from the keys alone.
- Modules have the decoder's names here. `forgeway.modeling.checkpoint` translates those to the checkpoint's and back.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from forgeway.lora.families import EXPERTS, ExpertForm, Fused, PerExpert

from .expert_lora import Factors, factor_shapes, find_experts

_FACTOR = re.compile(r"(?P<module>.+)\.(?P<projection>gate_up_proj|down_proj)_(?P<side>lora_[AB])")
_KEY = re.compile(r"(?:base_model\.model\.)?(?P<module>.+\.experts)\.(?P<rest>(?:.+\.)?lora_[AB])\.weight")
_FUSED_PREFIXES = {"gate_up_proj": "base_layer.", "down_proj": ""}
"""PEFT wraps the experts once for each weight, so the first weight's factors are one level down."""


def is_expert_factor(name: str) -> bool:
    """Whether the trainer's parameter of this name is a stacked factor of an expert adapter."""
    return _FACTOR.fullmatch(name) is not None


def file_tensors(name: str, stacked: Tensor, form: ExpertForm) -> Iterator[tuple[str, Tensor]]:
    """The keys and tensors under which one of the trainer's stacked factors is written. They share no memory."""
    match = _FACTOR.fullmatch(name)
    assert match is not None
    module, projection, side = match.groups()
    if isinstance(form, Fused):
        flat = stacked.flatten(0, 1) if side == "lora_A" else stacked.permute(1, 2, 0).flatten(1)
        yield f"{module}.{_FUSED_PREFIXES[projection]}{side}.weight", flat.contiguous()
        return
    gate, up, down = form.projections
    if projection == "down_proj":
        parts = {down: stacked}
    elif side == "lora_A":
        parts = {gate: stacked, up: stacked}
    else:
        parts = dict(zip((gate, up), stacked.chunk(2, dim=1), strict=True))
    for part, of_all_experts in parts.items():
        for expert, matrix in enumerate(of_all_experts):
            yield f"{module}.{expert}.{part}.{side}.weight", matrix.clone(memory_format=torch.contiguous_format)


def naming_experts(config: Any, form: ExpertForm) -> Any:
    """A copy of a `LoraConfig` that names the experts too. Where PEFT cannot read their form, it warns of missing keys."""
    config = copy.copy(config)
    if isinstance(form, PerExpert) and form.loads_in_peft:
        config.target_modules = {*config.target_modules, *(f"{EXPERTS}.{part}" for part in form.projections)}
    else:
        config.target_parameters = [f"{EXPERTS}.{projection}" for projection in _FUSED_PREFIXES]
    return config


def take_experts(tensors: Mapping[str, Tensor], model: nn.Module) -> tuple[dict[str, Factors], dict[str, Tensor]]:
    """Split a file's tensors into the factors of each experts module, by its name in `model`, and all the others.

    Raises `ValueError` if a layer's experts are adapted only in part, or do not fit the model.
    """
    modules = find_experts(model)
    by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
    others = {}
    for key, tensor in tensors.items():
        if (match := _KEY.fullmatch(key)) and match["module"] in modules:
            by_module[match["module"]][match["rest"]] = tensor
        else:
            others[key] = tensor
    return {name: _stack(name, found, modules[name]) for name, found in by_module.items()}, others


def _stack(name: str, found: dict[str, Tensor], experts: Any) -> Factors:
    misfit = ValueError(f"its tensors for {name} do not fit this model's experts")
    try:
        factors = _stack_fused(found, experts) if "lora_A" in found else _stack_per_expert(found, experts)
    except KeyError as missing:
        raise ValueError(f"it adapts {name} only in part, as it lacks {missing.args[0]}") from None
    except (RuntimeError, IndexError):  # the shapes do not even agree with each other
        raise misfit from None
    if found or not _fits(factors, experts):
        raise misfit
    return factors


def _stack_fused(found: dict[str, Tensor], experts: Any) -> Factors:
    """Removes from `found` what it uses, as does `_stack_per_expert`."""
    count = len(experts.down_proj)
    factors = {}
    for projection, prefix in _FUSED_PREFIXES.items():
        lora_a, lora_b = found.pop(f"{prefix}lora_A"), found.pop(f"{prefix}lora_B")
        factors[f"{projection}_lora_A"] = lora_a.unflatten(0, (count, -1))
        factors[f"{projection}_lora_B"] = lora_b.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()
    return factors


def _stack_per_expert(found: dict[str, Tensor], experts: Any) -> Factors:
    def stacked(part: str) -> list[Tensor]:
        every_expert = range(len(experts.down_proj))
        return [torch.stack([found.pop(f"{expert}.{part}.lora_{side}") for expert in every_expert]) for side in "AB"]

    parts = ("w1", "w3", "w2") if "0.w1.lora_A" in found else PerExpert().projections
    (gate_a, gate_b), (up_a, up_b), (down_a, down_b) = map(stacked, parts)
    if not torch.equal(gate_a, up_a):
        # Other trainers give each its own A. That is one adapter of twice the rank, whose B has two blocks.
        gate_b, up_b = nn.functional.pad(gate_b, (0, up_a.shape[1])), nn.functional.pad(up_b, (gate_a.shape[1], 0))
        gate_a = torch.cat([gate_a, up_a], dim=1)
    gate_up_b = torch.stack([gate_b, up_b], dim=1 if experts.is_concatenated else 2).flatten(1, 2)
    return {
        "gate_up_proj_lora_A": gate_a,
        "gate_up_proj_lora_B": gate_up_b,
        "down_proj_lora_A": down_a,
        "down_proj_lora_B": down_b,
    }


def _fits(factors: Factors, experts: Any) -> bool:
    for name, factor in factors.items():
        rank = factors[f"{name[:-1]}A"].shape[1]
        if factor.shape != factor_shapes(experts, rank)[name]:
            return False
    return True
