"""LoRA on the experts of a mixture, which transformers holds as two stacked weights in each layer.

Invariants:
- The adapter stays factored: a forward never builds an expert's adapted weight.
- Nothing here reads a value back from the device, and no loop goes over the experts.
- A factor has the expert as dimension 0: A is (experts, rank, inputs) and B is (experts, outputs, rank). B's rows are
  in the order of the base weight's outputs, so an expert's gate and up projections share one A.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

PROJECTIONS = ("gate_up_proj", "down_proj")
FACTORS = tuple(f"{projection}_lora_{side}" for projection in PROJECTIONS for side in "AB")
_RANK_MULTIPLE = 8
"""torch's grouped product needs rows of a multiple of 16 bytes."""

Factors = Mapping[str, Tensor]
"""One layer's adapter, under the names in `FACTORS`."""


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The modules of transformers' experts interface that compute what `adapted_forward` does, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", True)
    }


def factor_shapes(experts: Any, rank: int) -> dict[str, tuple[int, int, int]]:
    shapes = {}
    for projection in PROJECTIONS:
        count, outputs, inputs = getattr(experts, projection).shape
        if experts.is_transposed:
            outputs, inputs = inputs, outputs
        shapes[f"{projection}_lora_A"] = (count, rank, inputs)
        shapes[f"{projection}_lora_B"] = (count, outputs, rank)
    return shapes


def adapted_forward(
    experts: Any, factors: Factors, scale: float, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The experts' output for `hidden`, which is (tokens, width). Every index must name an expert that is here."""
    tokens, top_k = top_k_index.shape
    expert_of_row, order = top_k_index.flatten().sort()
    every_expert = torch.arange(len(experts.down_proj), device=hidden.device)
    ends = torch.searchsorted(expert_of_row, every_expert, right=True, out_int32=True)

    def project(projection: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, projection)
        bias = getattr(experts, f"{projection}_bias")[expert_of_row] if experts.has_bias else None
        lora_a, lora_b = _for_grouped_product(factors, projection, weight.dtype)
        base: Tensor = moe._grouped_linear(rows, weight, ends, bias, experts.is_transposed)
        return base + moe._grouped_linear(moe._grouped_linear(rows, lora_a, ends) * scale, lora_b, ends)

    inner = experts._apply_gate(project("gate_up_proj", hidden[order // top_k]))
    outputs = moe._unsort(project("down_proj", inner), order)
    return moe._weighted_sum(outputs.unflatten(0, (tokens, top_k)), top_k_weights).to(hidden.dtype)


def weight_update(experts: Any, factors: Factors, scale: float, projection: str) -> Tensor:
    """What merging the adapter adds to one of the experts' two weights."""
    update = (factors[f"{projection}_lora_B"] * scale) @ factors[f"{projection}_lora_A"]
    return update.mT if experts.is_transposed else update


def _for_grouped_product(factors: Factors, projection: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Autocast does not reach grouped products, so the factors are cast here. Ranks of zeros add nothing."""
    lora_a, lora_b = (factors[f"{projection}_lora_{side}"].to(dtype) for side in "AB")
    if missing := -lora_a.shape[1] % _RANK_MULTIPLE:
        return nn.functional.pad(lora_a, (0, 0, 0, missing)), nn.functional.pad(lora_b, (0, missing))
    return lora_a, lora_b
