"""Reads a LoRA adapter's folder: one of our versions, or one that PEFT or TRL saved.

Invariant: what is read changes the model's text exactly as the folder does in PEFT, or else the folder is refused.
"""

import json
import math
import pickle
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D

from forgeway.errors import ForgewayError
from forgeway.hub.wrappers import PEFT_PREFIX
from forgeway.modeling.checkpoint import adapter_names
from forgeway.modeling.expert_files import take_experts
from forgeway.modeling.expert_lora import PROJECTIONS, Factors, weight_update

Update = Callable[[], Tensor]
"""Computes what an adapter adds to one weight."""

ADAPTER_FILE = "adapter_model.safetensors"
MERGE_IT = "merge it into its base with PEFT's merge_and_unload, and name the result as `model`"

_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
"""With any of these, a layer's update is not simply B times A."""
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights`, such as PiSSA's, change the base model's weights to match the adapter."""
_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?P<side>[AB])\.weight")


def read_options(folder: Path) -> dict[str, Any]:
    """The folder's adapter_config.json, once it is known to describe plain LoRA."""
    file = folder / "adapter_config.json"
    try:
        options: dict[str, Any] = json.loads(file.read_bytes())
        kind = options.get("peft_type", "LORA")
    except (OSError, ValueError, AttributeError) as error:
        if file.with_name("config.json").exists():
            raise ForgewayError(f"{folder} holds a whole model, not an adapter; name it as `model`") from None
        raise ForgewayError(
            f"cannot read {file} ({error}); name a folder that PEFT saved, or a version as EXPERIMENT@NUMBER"
        ) from None
    if kind != "LORA":
        raise ForgewayError(f"it is an adapter of the kind {kind}, not LoRA; {MERGE_IT}")
    if variant := next((name for name in _VARIANTS if options.get(name)), None):
        raise ForgewayError(f"it uses {variant}, and only plain LoRA can be trained on; {MERGE_IT}")
    if (init := options.get("init_lora_weights", True)) not in _KEEPS_THE_BASE:
        raise ForgewayError(f"init_lora_weights = {init!r} has changed the base model under it; {MERGE_IT}")
    return options


def read_factors(folder: Path, decoder: PreTrainedModel, scale: float) -> tuple[dict[str, Factors], dict[str, Factors]]:
    """The factors of each experts module, and the `lora_A` and `lora_B` of each other layer, by the decoder's names.

    Each B is rescaled, so that a layer's update is `scale` times B times A, whatever the folder's rank and alpha.
    """
    tensors = _read_tensors(folder, decoder, scale)
    try:
        experts, others = take_experts(tensors, decoder)
    except ValueError as error:
        raise ForgewayError(f"{error}; use the model that it was trained on, or {MERGE_IT}") from None
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in others.items():
        match = _FACTOR.fullmatch(name.removeprefix(PEFT_PREFIX))
        if match is None:
            raise ForgewayError(f"it holds {name}, which is no LoRA matrix of a linear layer; {MERGE_IT}")
        layers.setdefault(match["layer"], {})[f"lora_{match['side']}"] = tensor
    modules = dict(decoder.named_modules())
    for name, factors in layers.items():
        if not _fits(modules.get(name), factors):
            raise ForgewayError(f"its matrices for {name} fit no layer; use the model that it was trained on")
    if not (experts or layers):
        raise ForgewayError(f"the adapter in {folder} holds no tensors; save it again")
    return experts, dict(layers)


def read_updates(folder: Path, decoder: PreTrainedModel) -> dict[str, Update]:
    """By the name of each weight of the decoder that the adapter changes."""
    experts, layers = read_factors(folder, decoder, 1.0)
    updates: dict[str, Update] = {}
    for name, factors in experts.items():
        for projection in PROJECTIONS:
            module = decoder.get_submodule(name)
            updates[f"{name}.{projection}"] = partial(weight_update, module, factors, 1.0, projection)
    for name, factors in layers.items():
        lora_a, lora_b = factors["lora_A"], factors["lora_B"]
        is_transposed = isinstance(decoder.get_submodule(name), Conv1D)
        updates[f"{name}.weight"] = partial(lora_a.T.mm, lora_b.T) if is_transposed else partial(lora_b.mm, lora_a)
    return updates


def _read_tensors(folder: Path, decoder: PreTrainedModel, scale: float) -> dict[str, Tensor]:
    options, file = read_options(folder), folder / ADAPTER_FILE
    if not file.exists() and file.with_suffix(".bin").exists():
        file = file.with_suffix(".bin")
    try:
        stored, tensors = load_state_dict(file), {}  # it unpickles tensors only, never code
        for key, name in adapter_names(decoder, stored).items():
            tensors[name] = stored[key].float()
            if (match := _FACTOR.fullmatch(key)) and match["side"] == "B":
                tensors[name] = tensors[name] * (_scale(options, match["layer"]) / scale)
    except (OSError, SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ForgewayError(f"cannot read {file} ({reason}); save or fetch the adapter again") from None
    except (KeyError, TypeError, AttributeError, ZeroDivisionError, ValueError, re.error) as error:
        raise ForgewayError(f"the files in {folder} are not PEFT's ({error!r}); save the adapter again") from None
    return tensors


def _scale(options: Mapping[str, Any], layer: str) -> float:
    # PEFT's patterns name the experts' two weights, and its keys name the two wrappers around them.
    layer = layer.removeprefix(PEFT_PREFIX).replace(".experts.base_layer", ".experts.gate_up_proj")
    layer = re.sub(r"\.experts$", ".experts.down_proj", layer)

    def of_layer(patterns: Mapping[str, float] | None, otherwise: float) -> float:
        return patterns.get(get_pattern_key(list(patterns), layer), otherwise) if patterns else otherwise

    rank = of_layer(options.get("rank_pattern"), options["r"])
    alpha = of_layer(options.get("alpha_pattern"), options["lora_alpha"])
    return alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


def _fits(layer: nn.Module | None, factors: Factors) -> bool:
    weight = getattr(layer, "weight", None)
    if weight is None or weight.ndim != 2 or len(factors) != 2:
        return False
    outputs, inputs = weight.T.shape if isinstance(layer, Conv1D) else weight.shape
    lora_a, lora_b = factors["lora_A"], factors["lora_B"]
    return lora_a.shape[1:] == (inputs,) and lora_b.shape == (outputs, len(lora_a))
