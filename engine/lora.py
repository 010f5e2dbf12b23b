"""LoRA adapters, read from PEFT folders and added to the output of linear layers and experts. Base weights never change."""

import itertools
import json
import math
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from forgeway.errors import ForgewayError
from forgeway.modeling.checkpoint import adapter_names
from forgeway.modeling.expert_files import take_experts
from forgeway.modeling.expert_lora import Factors, adapted_forward, find_experts

_KEY = re.compile(r"(?:base_model\.model\.)?(?P<layer>.+)\.lora_[AB]\.weight")


@dataclass(frozen=True, eq=False)
class Adapter:
    path: Path
    layers: dict[str, tuple[Tensor, Tensor]]
    """By layer name: A as (inputs, rank), and B as (rank, outputs) with the LoRA scale multiplied in."""
    experts: dict[str, Factors]
    """By the name of a layer's experts, with the LoRA scale multiplied into B."""
    serial: int = field(default_factory=itertools.count().__next__)
    """Identifies the adapter in the prefix cache. Its name would not do, as it can be reused for other weights."""


_active_adapter: ContextVar[Adapter | None] = ContextVar("adapter", default=None)


def make_adaptable(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | Conv1D):
            layer.register_forward_hook(partial(_add_update, name))
    for name, experts in find_experts(model).items():
        # A strong reference would be a cycle, which keeps the old weights on the device after a reload.
        experts.forward = partial(_run_experts, name, weakref.proxy(experts), type(experts).forward)


@contextmanager
def use_adapter(adapter: Adapter | None) -> Iterator[None]:
    token = _active_adapter.set(adapter)
    try:
        yield
    finally:
        _active_adapter.reset(token)


def read_adapter(path: Path, model: PreTrainedModel) -> Adapter:
    """Every tensor must match a layer: a partly applied adapter would be a policy that was never trained."""
    try:
        config = json.loads((path / "adapter_config.json").read_bytes())
        tensors = load_file(path / "adapter_model.safetensors")
        scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError, SafetensorError) as error:
        raise ForgewayError(
            f"cannot read the adapter in {path} ({type(error).__name__}: {error}); "
            "it needs PEFT's adapter_config.json and adapter_model.safetensors"
        ) from None
    for option in ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save"):
        if config.get(option):
            raise ForgewayError(f"the adapter in {path} uses {option}; the built-in engine serves plain LoRA only")

    tensors = {name: tensors[key] for key, name in adapter_names(model, tensors).items()}
    try:
        stacked, tensors = take_experts(tensors, model)
    except ValueError as error:
        raise ForgewayError(
            f"cannot use the adapter in {path}: {error}; serve the model that it was trained on"
        ) from None
    modules = dict(model.named_modules())
    experts = {name: _ready_to_serve(factors, scale, modules[name].down_proj) for name, factors in stacked.items()}
    layers = {}
    for key in tensors:
        name = match["layer"] if (match := _KEY.fullmatch(key)) else ""
        layer = modules.get(name)
        lora_a, lora_b = (tensors.get(re.sub(r"lora_[AB]\.weight$", f"lora_{side}.weight", key)) for side in "AB")
        if (
            not isinstance(layer, nn.Linear | Conv1D)
            or lora_a is None
            or lora_b is None
            or not _fits(layer, lora_a, lora_b)
        ):
            raise ForgewayError(
                f"the adapter in {path} has a tensor, {key}, that fits no linear layer of this model; "
                "serve the model that it was trained on"
            )
        layers[name] = (
            lora_a.T.to(layer.weight).contiguous(),
            (lora_b.T.float() * scale).to(layer.weight).contiguous(),
        )
    if not (layers or experts):
        raise ForgewayError(f"the adapter in {path} holds no tensors; save it again")
    return Adapter(path, layers, experts)


def _ready_to_serve(factors: Factors, scale: float, like: Any) -> Factors:
    return {name: (each.float() * scale if "lora_B" in name else each).to(like) for name, each in factors.items()}


def _fits(layer: nn.Linear | Conv1D, lora_a: Tensor, lora_b: Tensor) -> bool:
    outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.T.shape
    return lora_a.shape[1:] == (inputs,) and lora_b.shape == (outputs, len(lora_a))


def _add_update(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    adapter = _active_adapter.get()
    if adapter is None or name not in adapter.layers:
        return output
    lora_a, lora_b = adapter.layers[name]
    return torch.addmm(output.flatten(0, -2), inputs[0].flatten(0, -2) @ lora_a, lora_b).view(output.shape)


def _run_experts(
    name: str, experts: Any, plain: Callable[..., Tensor], hidden: Tensor, *routes: Tensor, **options: Any
) -> Tensor:
    adapter = _active_adapter.get()
    if adapter is None or name not in adapter.experts:
        return plain(experts, hidden, *routes, **options)
    return adapted_forward(experts, adapter.experts[name], 1.0, hidden, *routes, **options)
