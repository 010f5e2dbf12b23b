"""The policy's adapter: PEFT's LoRA on the linear layers, and our own on the experts of a mixture.

Invariants:
- A new adapter adds zero, and `train.seed` alone decides its weights. Making it reads no base weight's values.
- The experts' factors are parameters of the experts module itself, so whatever shards that module shards them too.
- Without the experts, it is the adapter of release 0.1, so that release's checkpoints still fit.
"""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from forgeway.lora.families import load_family
from forgeway.modeling.expert_lora import FACTORS, adapted_forward, factor_shapes, find_experts
from forgeway.modeling.reading import unread_parameter
from forgeway.settings import TrainSettings

from ..checkpoint.pieces import local

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_IMPLEMENTATION = "forgeway_lora"
_NOT_APPLIED_BY_VLLM = re.compile(r"\.kv_b_proj$|\.indexer\.")
"""Parts of latent attention. vLLM decodes with the base weight of the first, and the second gets no gradient."""


def adapts_experts(source: str, train: TrainSettings) -> bool:
    return bool(train.lora_rank and train.lora_experts and load_family(source).experts)


def with_adapter(decoder: PreTrainedModel, source: str, train: TrainSettings, *, lazy: bool = False) -> Any:
    """With `lazy`, the experts' factors are left unread, as the decoder's weights are: they take gigabytes."""
    on_experts = adapts_experts(source, train)
    if not on_experts:
        _say_why_experts_are_left_alone(decoder, train)
    # PEFT's "all-linear" would also adapt routers, and would build each expert's whole weight in every forward.
    head = decoder.get_output_embeddings()
    linear = {name: layer for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    targets = [name for name, layer in linear.items() if layer is not head]
    if on_experts:
        targets = [name for name in targets if not _NOT_APPLIED_BY_VLLM.search(name)]
    config = LoraConfig(
        r=train.lora_rank,
        lora_alpha=train.adapter_alpha,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear.values()),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(train.seed)
        adapted = get_peft_model(decoder, config)
        if on_experts:
            _adapt_experts(decoder, train, lazy)
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            # PEFT would copy each input to the adapter's FP32, only for autocast to round it back.
            layer.cast_input_dtype_enabled = False
    return adapted


@contextmanager
def nonzero_adapter(model: nn.Module) -> Iterator[None]:
    """A new adapter adds zero, so a check could not see a fault in it. Inside, it has random weights."""

    def second_matrices() -> list[Tensor]:
        return [local(weight) for name, weight in model.named_parameters() if "lora_B" in name]

    for weight in second_matrices():
        weight.normal_(std=0.01, generator=torch.Generator(weight.device).manual_seed(0))
    yield
    for weight in second_matrices():
        weight.zero_()


@contextmanager
def without_adapter(model: nn.Module) -> Iterator[None]:
    """PEFT's own switch also toggles `requires_grad`, which FSDP reads. A scale of 0 touches no weight."""
    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    scales = {experts: experts.lora_scale for experts in find_experts(model).values() if hasattr(experts, "lora_scale")}
    for layer in layers:
        layer.set_scale("default", 0)
    for experts in scales:
        experts.lora_scale = 0.0
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)
        for experts, scale in scales.items():
            experts.lora_scale = scale


def _say_why_experts_are_left_alone(decoder: PreTrainedModel, train: TrainSettings) -> None:
    if not any(weight.ndim == 3 and "expert" in name for name, weight in decoder.named_parameters()):
        return
    if train.lora_experts:
        log.warning(
            "the experts are left alone, as Forgeway knows no form in which vLLM loads an adapter for those of %s; "
            "to train them, train the full weights with train.lora_rank = 0",
            decoder.config.model_type,
        )
    else:
        log.info("the experts are left alone, as train.lora_experts is false or this experiment began without them")


def _adapt_experts(decoder: PreTrainedModel, train: TrainSettings, lazy: bool) -> None:
    for experts in find_experts(decoder).values():
        experts.lora_scale = train.adapter_alpha / train.lora_rank
        for name, shape in factor_shapes(experts, train.lora_rank).items():
            read = partial(_new_factor, name, shape, int(torch.randint(2**32, ())))
            factor = unread_parameter(shape, torch.float32, read) if lazy else nn.Parameter(read(0, shape[0], _CPU))
            experts.register_parameter(name, factor)
    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _experts_forward)
    decoder.set_experts_implementation(_IMPLEMENTATION)


def _new_factor(name: str, shape: tuple[int, ...], seed: int, start: int, stop: int, device: torch.device) -> Tensor:
    """That of the experts from `start` up to `stop`. It is drawn for all, so that it does not depend on the shards."""
    factor = torch.zeros(shape)
    if name.endswith("lora_A"):
        bound = 1 / math.sqrt(shape[-1])  # as PEFT starts a linear layer's
        factor.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
    return factor[start:stop].to(device)


def _experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    # FSDP and expert parallelism swap the parameters around each call, so they are looked up each time.
    factors = {name: getattr(experts, name) for name in FACTORS}
    return adapted_forward(experts, factors, experts.lora_scale, hidden_states, top_k_index, top_k_weights)
