"""Loading a model and making it ready to serve."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forgeway.modeling.decoder import load_decoder
from forgeway.up.gpus import check_no_gpu_is_named

from .lora import make_adaptable

# Packing keeps a second copy of each weight, which only a small model can afford.
_PACK_BELOW_BYTES = 2 << 30


def load_model(source: str) -> PreTrainedModel:
    """On a GPU in the checkpoint's own type; on a CPU in fp32, which is exact and there also the fastest."""
    cuda = torch.cuda.is_available()
    if not cuda:
        check_no_gpu_is_named(torch.version.cuda)
    model = load_decoder(source, "auto" if cuda else torch.float32)
    model.requires_grad_(False)
    if cuda:
        nn.Module.cuda(model)
        _use_fp32_head(model)
    elif torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        _use_onednn(model)
    make_adaptable(model)
    return model


def _use_fp32_head(model: PreTrainedModel) -> None:
    """The trainer computes logits in fp32; rounding them to bf16 here would widen the gap between the two."""
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.float(), requires_grad=False)  # a copy, as the embeddings may share it
    head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())


def _use_onednn(model: PreTrainedModel) -> None:
    """torch sends fp32 products to MKL, which on AMD's processors takes twice as long as oneDNN does."""
    pack = model.get_memory_footprint() < _PACK_BELOW_BYTES
    for layer in model.modules():
        if type(layer) is nn.Linear:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 32) if pack else layer.weight
            layer.forward = partial(_linear, weight, layer.bias)  # type: ignore[method-assign]


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs
