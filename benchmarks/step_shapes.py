"""The shapes of published models, built with random weights, and the useful work of a step on them."""

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8}


def _sizes(layers, hidden, intermediate, heads):
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    return dict(zip(names, (layers, hidden, intermediate, heads), strict=True))


SHAPES = {
    "8b": _QWEN3 | _sizes(36, 4096, 12288, 32),
    "4b": _QWEN3 | _sizes(36, 2560, 9728, 32) | {"tie_word_embeddings": True},
    "1.7b": _QWEN3 | _sizes(28, 2048, 6144, 16) | {"tie_word_embeddings": True},
    # A third of Qwen3-30B-A3B's layers.
    "moe": _QWEN3
    | _sizes(16, 2048, 6144, 32)
    | {
        "model_type": "qwen3_moe",
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    # A quarter of Qwen3.5-9B's layers: three of linear attention to each one of full attention.
    "hybrid": _sizes(8, 4096, 12288, 16)
    | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "head_dim": 256,
        "num_key_value_heads": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "tiny": _QWEN3 | _sizes(2, 128, 384, 2) | {"vocab_size": 1024, "head_dim": 64, "num_key_value_heads": 1},
}
FULL_WEIGHTS = {"1.7b"}
"""These are trained without an adapter unless a rank is given."""


def random_decoder(shape, dtype, device):
    config = AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=2**20)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def save_weightless_model(folder, shape):
    """The trainer reads a checkpoint's config and names, and tokenizes the text whose logprobs identify a version."""
    AutoConfig.for_model(**SHAPES[shape]).save_pretrained(folder)
    save_file({}, f"{folder}/model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def useful_flops(model, forest):
    """Forward and backward, without recomputation or padding.

    A token costs 4 for each frozen weight that it meets and 6 for each trained one. A query and a key that it sees
    cost 12 for each channel. The head is counted for sampled tokens only, and linear attention's recurrence not at all.
    """
    config = model.config
    per_token = 0.0
    for layer in model.layers.modules:
        for weight in layer.parameters():
            used = config.num_experts_per_tok / len(weight) if _is_experts(weight) else 1
            per_token += _cost(weight) * used if weight.ndim > 1 else 0
    attention_layers = sum(hasattr(layer, "self_attn") for layer in model.layers.modules)
    per_pair = 12 * attention_layers * config.num_attention_heads * config.head_dim
    pairs = float((forest.shape.positions + 1).sum())
    head = _cost(model.module.get_output_embeddings().weight)
    return per_token * forest.tokens + per_pair * pairs + head * sum(forest.lengths)


def _cost(weight):
    return (6 if weight.requires_grad else 4) * weight.numel()


def _is_experts(weight):
    """Experts are stacked in one tensor. The only other weights of three dimensions are depthwise convolutions."""
    return weight.ndim == 3 and weight.shape[1] > 1
