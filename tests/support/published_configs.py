"""The sizes of the models that the manual plans for, as configs without weights."""

from transformers import AutoConfig

QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
PUBLISHED = {
    "Qwen/Qwen3-8B": (
        "qwen3",
        {**QWEN3, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8},
    ),
    "Qwen/Qwen3-30B-A3B": (
        "qwen3_moe",
        {**QWEN3, "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "num_experts": 128},
    ),
    # transformers' defaults for this family are the published model's sizes.
    "MiniMaxAI/MiniMax-M2": (
        "minimax_m2",
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    ),
}


def save_config(name, folder, **changes):
    family, sizes = PUBLISHED[name]
    AutoConfig.for_model(family, **(sizes | changes)).save_pretrained(folder)
    return str(folder)
