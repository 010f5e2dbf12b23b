"""LoRA adapters, read from PEFT folders and added to the output of linear layers. Base weights never change."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from forgeway.errors import ForgewayError

_KEY = re.compile(r"(?:base_model\.model\.)?(?P<layer>.+)\.lora_[AB]\.weight")


@dataclass(frozen=True, eq=False)
class Adapter:
    path: Path
    layers: dict[str, tuple[Tensor, Tensor]]
    """By layer name: `down` (inputs, rank) and `up` (rank, outputs), the latter already scaled."""
    serial: int = field(default_factory=itertools.count().__next__)
    """Keys the prefix cache, so that a name that is used again never meets the old weights' entries."""


_applied: ContextVar[Adapter | None] = ContextVar("adapter", default=None)


def make_adaptable(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | Conv1D):
            layer.register_forward_hook(partial(_add_update, name))


@contextmanager
def applied(adapter: Adapter | None) -> Iterator[None]:
    token = _applied.set(adapter)
    try:
        yield
    finally:
        _applied.reset(token)


def read_adapter(path: Path, model: nn.Module) -> Adapter:
    """Every tensor must find its layer: an adapter that half applies would serve a policy that nobody trained."""
    try:
        config = json.loads((path / "adapter_config.json").read_bytes())
        tensors = load_file(path / "adapter_model.safetensors")
        scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError, SafetensorError) as error:
        raise ForgewayError(
            f"cannot read the adapter in {path} ({type(error).__name__}: {error}); "
            "it needs PEFT's adapter_config.json and adapter_model.safetensors"
        ) from None
    for option in ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters"):
        if config.get(option):
            raise ForgewayError(f"the adapter in {path} uses {option}; the built-in engine serves plain LoRA only")

    modules = dict(model.named_modules())
    layers = {}
    for key in tensors:
        name = match["layer"] if (match := _KEY.fullmatch(key)) else ""
        layer = modules.get(name)
        down, up = (tensors.get(re.sub(r"lora_[AB]\.weight$", f"lora_{side}.weight", key)) for side in "AB")
        if not isinstance(layer, nn.Linear | Conv1D) or down is None or up is None or not _fits(layer, down, up):
            raise ForgewayError(
                f"the adapter in {path} has a tensor, {key}, that fits no linear layer of this model; "
                "serve the model that it was trained on"
            )
        layers[name] = (down.T.to(layer.weight).contiguous(), (up.T.float() * scale).to(layer.weight).contiguous())
    if not layers:
        raise ForgewayError(f"the adapter in {path} holds no tensors; save it again")
    return Adapter(path, layers)


def _fits(layer: nn.Linear | Conv1D, down: Tensor, up: Tensor) -> bool:
    outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.T.shape
    return down.shape[1:] == (inputs,) and up.shape == (outputs, len(down))


def _add_update(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    adapter = _applied.get()
    if adapter is None or name not in adapter.layers:
        return output
    down, up = adapter.layers[name]
    return torch.addmm(output.flatten(0, -2), inputs[0].flatten(0, -2) @ down, up).view(output.shape)
