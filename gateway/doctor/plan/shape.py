"""A decoder's matrices and attention, as its config describes them. Norms and biases are too small to count."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from forgeway.hub.quantization_config import read_quantization

CHECKED_FAMILIES = frozenset(
    {
        *("llama", "mistral", "ministral3", "mixtral", "granite", "granitemoe", "gemma2", "gemma3_text"),
        *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
        *("minimax_m2", "glm4_moe", "deepseek_v3", "gpt_oss"),
    }
)
"""The model types whose sizes a test holds against transformers' own models."""
_GATED_ATTENTION = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


class Matrix(NamedTuple):
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Layer:
    linear: list[Matrix]
    """Attention, and the MLP that every token goes through."""
    query_width: int
    kv_width: int
    """A token's keys and values together."""
    mlp_width: int
    """The intermediate values of one token, over all the experts that it visits."""
    window: float = math.inf
    """How many tokens the engine's cache keeps. A recurrent layer keeps none."""
    experts: int = 0
    expert_width: int = 0


@dataclass(frozen=True)
class Shape:
    family: str
    hidden: int
    vocabulary: int
    tied_head: bool
    heads: int
    kv_heads: int
    """1 for latent attention, whose cache cannot be divided among cards."""
    experts_per_token: int
    can_spread_experts: bool
    """Whether transformers has an expert-parallel plan for it."""
    positions: int | None
    quantization: str | None
    layers: list[Layer]

    @classmethod
    def of(cls, config: Any) -> Self:
        """Raises `UnknownQuantization` as the trainer would, and any error if the sizes are not a transformer's."""
        quantization = _first(config, "quantization_config")
        return cls(
            family=config.model_type,
            hidden=config.hidden_size,
            vocabulary=config.vocab_size,
            tied_head=bool(_first(config, "tie_word_embeddings")),
            heads=config.num_attention_heads,
            kv_heads=1 if _first(config, "kv_lora_rank") else _kv_heads(config),
            experts_per_token=_first(config, "num_experts_per_tok"),
            can_spread_experts="ep_dispatch_experts" in (_first(config, "base_model_ep_plan") or {}).values(),
            positions=_first(config, "max_position_embeddings") or None,
            quantization=read_quantization(quantization).method if quantization else None,
            layers=[_layer(config, index) for index in range(config.num_hidden_layers)],
        )

    @property
    def parameters(self) -> int:
        return self.embedding_parameters + sum(self.layer_parameters(layer) for layer in self.layers)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied_head else 2)

    @property
    def experts(self) -> int:
        return max(layer.experts for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.window == 0 for layer in self.layers)

    def layer_parameters(self, layer: Layer) -> int:
        router = layer.experts * self.hidden
        return sum(inputs * outputs for inputs, outputs in layer.linear) + router + self.expert_parameters(layer)

    def expert_parameters(self, layer: Layer) -> int:
        return layer.experts * 3 * self.hidden * layer.expert_width

    def adapter_parameters(self, rank: int, *, on_experts: bool) -> int:
        """As the trainer holds them: an expert's gate and up projections share their first factor."""
        width = sum(inputs + outputs for layer in self.layers for inputs, outputs in layer.linear)
        if on_experts:
            width += sum(layer.experts * (2 * self.hidden + 3 * layer.expert_width) for layer in self.layers)
        return rank * width

    def served_adapter_parameters(self, rank: int, cards: int, *, on_experts: bool) -> float:
        """On each of an engine's cards, which has the whole of every factor on the hidden states' side."""
        width = 0.0
        for layer in self.layers:
            width += sum(self.hidden + (inputs + outputs - self.hidden) / cards for inputs, outputs in layer.linear)
            if on_experts:
                width += layer.experts * 3 * (self.hidden + layer.expert_width / cards)
        return rank * width


def _layer(config: Any, index: int) -> Layer:
    kinds = _first(config, "layer_types")
    kind = kinds[index] if kinds else None
    window = math.inf
    if kind == "linear_attention":
        attention, query_width, kv_width = _delta_net(config)
        window = 0
    elif _first(config, "kv_lora_rank"):
        attention, query_width, kv_width = _latent_attention(config)
    else:
        attention, query_width, kv_width = _attention(config)
        if kind != "full_attention":
            window = _first(config, "sliding_window") or math.inf

    experts = _expert_count(config, index)
    expert_width = _first(config, "moe_intermediate_size", "intermediate_size") if experts else 0
    if experts:
        dense_width = _first(config, "shared_expert_intermediate_size", "shared_intermediate_size")
        dense_width = dense_width or _first(config, "n_shared_experts") * expert_width
    else:
        dense_width = _first(config, "intermediate_size") or 4 * config.hidden_size
    up, down = Matrix(config.hidden_size, dense_width), Matrix(dense_width, config.hidden_size)
    return Layer(
        linear=[*attention, up, up, down] if dense_width else attention,
        query_width=query_width,
        kv_width=kv_width,
        mlp_width=dense_width + _first(config, "num_experts_per_tok") * expert_width,
        window=window,
        experts=experts,
        expert_width=expert_width,
    )


def _attention(config: Any) -> tuple[list[Matrix], int, int]:
    hidden = config.hidden_size
    head = _first(config, "head_dim") or hidden // config.num_attention_heads
    queries, keys = config.num_attention_heads * head, _kv_heads(config) * head
    gate = queries if config.model_type in _GATED_ATTENTION else 0
    matrices = [Matrix(hidden, queries + gate), Matrix(hidden, keys), Matrix(hidden, keys), Matrix(queries, hidden)]
    return matrices, queries, 2 * keys


def _latent_attention(config: Any) -> tuple[list[Matrix], int, int]:
    hidden, heads = config.hidden_size, config.num_attention_heads
    queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    cached = config.kv_lora_rank + config.qk_rope_head_dim
    matrices = [
        Matrix(hidden, cached),
        Matrix(config.kv_lora_rank, heads * (config.qk_nope_head_dim + config.v_head_dim)),
        Matrix(heads * config.v_head_dim, hidden),
    ]
    if config.q_lora_rank:
        return [*matrices, Matrix(hidden, config.q_lora_rank), Matrix(config.q_lora_rank, queries)], queries, cached
    return [*matrices, Matrix(hidden, queries)], queries, cached


def _delta_net(config: Any) -> tuple[list[Matrix], int, int]:
    hidden = config.hidden_size
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    gates = 2 * config.linear_num_value_heads
    return [Matrix(hidden, 2 * keys + 2 * values), Matrix(hidden, gates), Matrix(values, hidden)], values, keys + values


def _expert_count(config: Any, index: int) -> int:
    """0 for a dense layer."""
    is_dense = (
        index < _first(config, "first_k_dense_replace")
        or index in (_first(config, "mlp_only_layers") or ())
        or (index + 1) % (_first(config, "decoder_sparse_step") or 1)
    )
    return 0 if is_dense else int(_first(config, "num_local_experts", "num_experts", "n_routed_experts"))


def _kv_heads(config: Any) -> int:
    return int(_first(config, "num_key_value_heads") or config.num_attention_heads)


def _first(config: Any, *names: str) -> Any:
    """Families name the same size differently. Returns 0 if none of the names has a value."""
    return next((value for name in names if (value := getattr(config, name, None))), 0)
