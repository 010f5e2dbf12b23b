"""The bytes that vLLM and the trainer need on one card. These are pure functions of shapes and settings.

The trainer's side follows `trainer/model/token_budget.py`, which measures the same terms when it starts.
"""

from dataclasses import dataclass
from typing import NamedTuple

from forgeway.lora.families import Family, PerExpert
from forgeway.settings import Settings

from .cards import GIB
from .shape import Layer, Shape

# A test holds these equal to the trainer's and the engine's own, which a gateway's install cannot import.
GPU_HEADROOM = 0.92
HOST_HEADROOM = 0.75
GPU_CHUNK = 2048
MLP_TILE = 8192
WORKING_LAYERS = 2
ADAPTER_SLOTS = 4
ADAPTER_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)

CUDA_CONTEXT = 1.5 * GIB
"""An allowance for what a process takes of a card outside torch's tensors: the context, and NCCL's buffers."""
ENGINE_WORKSPACE = 4 * GIB
"""An allowance for vLLM's context, its activations and its CUDA graphs."""
_MXFP4_BYTES = 17 / 32
"""Four bits for each weight, and a byte of scale for every 32."""


class Models(NamedTuple):
    policy: Shape
    family: Family
    """How vLLM takes the policy's adapter."""
    teacher: Shape | None = None
    draft: Shape | None = None

    def adapts_experts(self, settings: Settings) -> bool:
        return settings.train.lora_experts and self.family.experts is not None


@dataclass(frozen=True)
class EngineMemory:
    weights: float
    adapters: float
    call: float
    """The KV cache of the longest call."""

    @property
    def before_any_call(self) -> float:
        return self.weights + self.adapters + ENGINE_WORKSPACE


@dataclass(frozen=True)
class TrainerMemory:
    state: float
    """The weights, their gradients and AdamW's moments."""
    buffers: float
    """What a step takes whatever its tokens."""
    working: float
    """The activations of the layer that is in backward, for the longest call."""
    checkpointed: float
    """What all the recomputed layers hold for that call. It can be moved to the host."""
    snapshot: float
    """In host memory: the copy of the state that is being saved."""
    loading: float
    """In host memory, at the start: what is whole there before it is moved to the card."""

    @property
    def before_any_token(self) -> float:
        return self.state + self.buffers

    def room_for_tokens(self, available: float) -> float:
        return (available - self.before_any_token) * GPU_HEADROOM

    def offloaded(self, available: float) -> float:
        return max(self.working + self.checkpointed - self.room_for_tokens(available), 0)

    def host(self, available: float) -> float:
        return max(self.loading, self.snapshot + self.offloaded(available)) / HOST_HEADROOM


def engine_memory(models: Models, settings: Settings, cards: int, context: int) -> EngineMemory:
    train = settings.train
    served = [shape for shape in (models.policy, models.draft) if shape]
    adapters = 0.0
    if train.lora_rank:
        rank = min((size for size in ADAPTER_RANKS if size >= train.lora_rank), default=train.lora_rank)
        # Unless vLLM is told which modules are adapted, it keeps room in all of them.
        on_experts = models.adapts_experts(settings) or not models.family.linear
        slot = models.policy.served_adapter_parameters(rank, cards, on_experts=on_experts)
        adapters = ADAPTER_SLOTS * 2 * slot
    return EngineMemory(
        # Trained full weights are written in bfloat16, however the base was published.
        weights=sum(_stored_bytes(shape) if train.lora_rank else 2 * shape.parameters for shape in served) / cards,
        adapters=adapters,
        call=sum(_cache_bytes(shape, context) / min(cards, shape.kv_heads) for shape in served),
    )


def trainer_memory(models: Models, settings: Settings, cards: int, context: int) -> TrainerMemory:
    train, policy = settings.train, models.policy
    size = _value_bytes(settings)
    trained = trained_parameters(models, settings)
    frozen = policy.parameters if train.lora_rank else 0
    if models.teacher:
        frozen += models.teacher.parameters
    elif train.kl_weight and not train.lora_rank:
        frozen += policy.parameters  # under an adapter, the base model is the reference at no cost
    tokens = context / train.context_parallel
    working = tokens * max(tiled_values(policy, layer) for layer in policy.layers)
    working += min(tokens, MLP_TILE) * max(_mlp_values(policy, layer) for layer in policy.layers)
    # Several ranks each read only their shard of the weights, and make only their shard of the experts' adapter.
    loading = 4 * _adapter_parameters(models, settings) + size * policy.parameters if cards == 1 else 0
    return TrainerMemory(
        state=(size * frozen + 16 * trained) / cards,
        buffers=_buffer_bytes(models, settings, cards),
        working=WORKING_LAYERS * size * working,
        checkpointed=size * tokens * sum(checkpointed_values(policy, layer) for layer in policy.layers),
        snapshot=12 * trained / cards,
        loading=loading,
    )


def trained_parameters(models: Models, settings: Settings) -> float:
    draft = models.draft.parameters if models.draft else 0
    return draft + (_adapter_parameters(models, settings) or models.policy.parameters)


def served_bytes(models: Models, settings: Settings) -> float:
    """What each step writes for the engines. Full weights are in the trainer's type, and an adapter is in FP32."""
    rank, size = settings.train.lora_rank, _value_bytes(settings)
    draft = size * models.draft.parameters if models.draft else 0
    if not rank:
        return draft + size * models.policy.parameters
    if models.adapts_experts(settings) and isinstance(models.family.experts, PerExpert):
        # In this form, the factor that an expert's gate and up projections share is written twice.
        return draft + 4 * models.policy.served_adapter_parameters(rank, 1, on_experts=True)
    return draft + 4 * _adapter_parameters(models, settings)


def rounded_copies(models: Models, settings: Settings) -> float:
    """On one card, the layers keep a bfloat16 copy of each of their trained weights for backward."""
    if _value_bytes(settings) == 4:
        return 0
    policy = models.policy
    return 2 * (_adapter_parameters(models, settings) or policy.parameters - policy.embedding_parameters)


def checkpointed_values(shape: Shape, layer: Layer) -> int:
    """For one token, a recomputed layer holds its input and its attention's output."""
    return shape.hidden + layer.query_width


def tiled_values(shape: Shape, layer: Layer) -> int:
    """What an eager layer saves for one token, apart from its MLP, if it has norms on its queries and keys too."""
    # A norm saves its input in FP32, which counts twice.
    return 7 * shape.hidden + 4 * layer.query_width + 2 * layer.kv_width


def _adapter_parameters(models: Models, settings: Settings) -> int:
    """0 with full weights."""
    return models.policy.adapter_parameters(settings.train.lora_rank, on_experts=models.adapts_experts(settings))


def _value_bytes(settings: Settings) -> int:
    return 4 if settings.train.dtype == "float32" else 2


def _mlp_values(shape: Shape, layer: Layer) -> int:
    copies_for_experts = 2 * shape.experts_per_token * shape.hidden if layer.experts else 0
    return 4 * layer.mlp_width + copies_for_experts


def _buffer_bytes(models: Models, settings: Settings, cards: int) -> float:
    train, policy, size = settings.train, models.policy, _value_bytes(settings)
    head = policy.vocabulary * policy.hidden
    total: float = 2 * 4 * GPU_CHUNK * policy.vocabulary  # a chunk of FP32 logits, and their gradient
    if not train.lora_rank:
        total += (4 + 4 + 2) * head
    if cards == 1:
        total += rounded_copies(models, settings) / GPU_HEADROOM
    else:
        # FSDP gathers the embeddings, the head and two layers. Of the experts, it gathers only the rank's own.
        elsewhere = 1 - 1 / train.expert_parallel
        layer = max(
            policy.layer_parameters(each) - elsewhere * policy.expert_parameters(each) for each in policy.layers
        )
        total += 2 * (head + layer) * size
        if not train.lora_rank:
            total += (2 + 4) * layer  # one layer's whole gradient, which waits to be reduced
    return total


def _stored_bytes(shape: Shape) -> float:
    """vLLM keeps a quantized checkpoint as it is. MXFP4 covers the experts, and FP8 all the layers."""
    if shape.quantization == "mxfp4":
        experts = sum(shape.expert_parameters(layer) for layer in shape.layers)
        return _MXFP4_BYTES * experts + 2 * (shape.parameters - experts)
    if shape.quantization:
        return shape.parameters + shape.embedding_parameters
    return 2 * shape.parameters


def _cache_bytes(shape: Shape, context: int) -> float:
    return sum(2 * layer.kv_width * min(context, layer.window) for layer in shape.layers)
