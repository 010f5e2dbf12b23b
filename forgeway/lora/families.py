"""How vLLM takes an adapter, for each family of models: its names for the modules, and its form for the experts.

Invariant: a family that is not listed stays correct. Its experts are left alone, and vLLM is not told of any modules,
so it adapts all that it can.
"""

from dataclasses import dataclass

from ..hub import read_config

EXPERTS = "experts"

PACKED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
"""The modules that vLLM makes by joining several of transformers' linear layers."""


@dataclass(frozen=True)
class PerExpert:
    """Each expert's three projections are written as linear layers of their own."""

    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    loads_in_peft: bool = True
    """PEFT reads this form only for the families whose checkpoints transformers converts from it."""


@dataclass(frozen=True)
class Fused:
    """All experts of a layer are written in four matrices, as PEFT's `target_parameters` writes them."""

    loads_in_peft: bool = True


ExpertForm = PerExpert | Fused


@dataclass(frozen=True)
class Family:
    linear: tuple[str, ...] = ()
    """vLLM's names for all the linear layers that we adapt. Empty if they are not known."""
    experts: ExpertForm | None = None


_ATTENTION = ("qkv_proj", "o_proj")
_MLP = ("gate_up_proj", "down_proj")
_LATENT_ATTENTION = ("fused_qkv_a_proj", "q_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
_DELTA_NET = ("in_proj_qkvz", "in_proj_ba", "out_proj")
# vLLM holds this layer under both names and calls it by the second. Unless it is told of both, it drops its adapter.
_SHARED_GATE = ("shared_expert_gate", "expert_gate")
_QWEN_HYBRID = _ATTENTION + _DELTA_NET + _MLP

_FAMILIES = {
    Family(_ATTENTION + _MLP): (
        "llama mistral mistral3 ministral3 qwen2 qwen3 gemma gemma2 gemma3 gemma3_text granite"
    ),
    Family(_QWEN_HYBRID): "qwen3_5 qwen3_5_text",
    Family(_ATTENTION + _MLP, PerExpert()): "qwen3_moe glm4_moe olmoe",
    Family(_ATTENTION + _MLP + _SHARED_GATE, PerExpert()): "qwen2_moe",
    Family(_QWEN_HYBRID + _SHARED_GATE, PerExpert()): "qwen3_next",
    Family(_QWEN_HYBRID + _SHARED_GATE, PerExpert(loads_in_peft=False)): "qwen3_5_moe_text",
    Family(_QWEN_HYBRID + _SHARED_GATE, Fused()): "qwen3_5_moe",
    Family(_LATENT_ATTENTION + _MLP, PerExpert()): ("deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa"),
    Family(_ATTENTION, PerExpert(("w1", "w3", "w2"))): "mixtral minimax_m2",
    Family(_ATTENTION, PerExpert(loads_in_peft=False)): "granitemoe",
    Family(experts=PerExpert(loads_in_peft=False)): "granitemoeshared granitemoehybrid gemma4 gemma4_text",
    Family(_ATTENTION, Fused()): "gpt_oss",
}
FAMILIES = {model_type: family for family, model_types in _FAMILIES.items() for model_type in model_types.split()}
"""By the `model_type` at the top of config.json, since vLLM may treat a wrapper otherwise than its text model."""


def load_family(source: str) -> Family:
    return FAMILIES.get(load_model_type(source), Family())


def load_model_type(source: str) -> str:
    return str(read_config(source).get("model_type"))


def engine_module(name: str) -> str:
    """The name by which vLLM knows the module that a linear layer, or a layer's experts, belongs to."""
    last = name.rpartition(".")[2]
    return next((packed for packed, parts in PACKED.items() if last in parts), last)
