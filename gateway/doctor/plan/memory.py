"""The bytes that vLLM and the trainer need on one card. These are pure functions of shapes and settings.

The trainer's side follows `trainer/model/token_budget.py`, which measures the same terms when it starts.
"""

from dataclasses import dataclass
from typing import NamedTuple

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
    teacher: Shape | None = None
    draft: Shape | None = None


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

    @property
    def before_any_token(self) -> float:
        return self.state + self.buffers

    def room_for_tokens(self, available: float) -> float:
        return (available - self.before_any_token) * GPU_HEADROOM

    def offloaded(self, available: float) -> float:
        return max(self.working + self.checkpointed - self.room_for_tokens(available), 0)

    def host(self, available: float) -> float:
        return (self.snapshot + self.offloaded(available)) / HOST_HEADROOM


def engine_memory(models: Models, settings: Settings, cards: int, context: int) -> EngineMemory:
    train = settings.train
    served = [shape for shape in (models.policy, models.draft) if shape]
    adapters = 0.0
    if train.lora_rank:
        rank = min((size for size in ADAPTER_RANKS if size >= train.lora_rank), default=train.lora_rank)
        slot = models.policy.served_adapter_parameters(rank, cards, on_experts=train.lora_experts)
        adapters = ADAPTER_SLOTS * 2 * slot
    return EngineMemory(
        # Trained full weights are written in bfloat16, however the base was published.
        weights=sum(_stored_bytes(shape) if train.lora_rank else 2 * shape.parameters for shape in served) / cards,
        adapters=adapters,
        call=sum(_cache_bytes(shape, context) / min(cards, shape.kv_heads) for shape in served),
    )


def trainer_memory(models: Models, settings: Settings, cards: int, context: int) -> TrainerMemory:
    train, policy = settings.train, models.policy
    size = 4 if train.dtype == "float32" else 2
    trained = trained_parameters(models, settings)
    frozen = policy.parameters if train.lora_rank else 0
    if models.teacher:
        frozen += models.teacher.parameters
    elif train.kl_weight and not train.lora_rank:
        frozen += policy.parameters  # under an adapter, the base model is the reference at no cost
    tokens = context / train.context_parallel
    working = tokens * max(tiled_values(policy, layer) for layer in policy.layers)
    working += min(tokens, MLP_TILE) * max(_mlp_values(policy, layer) for layer in policy.layers)
    return TrainerMemory(
        state=(size * frozen + 16 * trained) / cards,
        buffers=_buffer_bytes(policy, settings, cards, size),
        working=WORKING_LAYERS * size * working,
        checkpointed=size * tokens * sum(checkpointed_values(policy, layer) for layer in policy.layers),
        snapshot=12 * trained / cards,
    )


def trained_parameters(models: Models, settings: Settings) -> float:
    train = settings.train
    draft = models.draft.parameters if models.draft else 0
    if train.lora_rank:
        return draft + models.policy.adapter_parameters(train.lora_rank, on_experts=train.lora_experts)
    return draft + models.policy.parameters


def checkpointed_values(shape: Shape, layer: Layer) -> int:
    """For one token, a recomputed layer holds its input and its attention's output."""
    return shape.hidden + layer.query_width


def tiled_values(shape: Shape, layer: Layer) -> int:
    """What an eager layer saves for one token, apart from its MLP, if it has norms on its queries and keys too."""
    # A norm saves its input in FP32, which counts twice.
    return 7 * shape.hidden + 4 * layer.query_width + 2 * layer.kv_width


def _mlp_values(shape: Shape, layer: Layer) -> int:
    copies_for_experts = 2 * shape.experts_per_token * shape.hidden if layer.experts else 0
    return 4 * layer.mlp_width + copies_for_experts


def _buffer_bytes(policy: Shape, settings: Settings, cards: int, size: int) -> float:
    train = settings.train
    head = policy.vocabulary * policy.hidden
    total: float = 2 * 4 * GPU_CHUNK * policy.vocabulary  # a chunk of FP32 logits, and their gradient
    if not train.lora_rank:
        total += (4 + 4 + 2) * head
    if cards > 1:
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
    if shape.quantization == "fp8":
        return shape.parameters + shape.embedding_parameters
    return 2 * shape.parameters


def _cache_bytes(shape: Shape, context: int) -> float:
    return sum(2 * layer.kv_width * min(context, layer.window) for layer in shape.layers)
