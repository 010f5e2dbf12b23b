"""Tiny random checkpoints, laid out as each family's are published: in their wrappers, and with their extra heads."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.tiny_models import DELTA_NET, EXPERTS, FAMILIES, MIXED, SHAPE
from tests.support.training import VOCABULARY, save_byte_model

# vLLM's CPU attention needs heads at least 32 wide.
TEXT = SHAPE | {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
LATENT |= {"num_key_value_heads": 4}
PLAIN = {
    "llama": {},
    "qwen3": FAMILIES["qwen3"],
    "qwen3_moe": EXPERTS,
    "minimax_m2": FAMILIES["minimax_m2"] | {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "glm4_moe": ROUTED,
    "deepseek_v3": ROUTED | LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "gpt_oss": FAMILIES["gpt_oss"],
    "granite": {},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
}

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
QWEN_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
QWEN = DELTA_NET | {"rope_parameters": QWEN_ROTARY}
GEMMA_4 = {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
WRAPPED = {
    "qwen3_5": (QWEN, QWEN_TOWER),
    "qwen3_5_moe": (QWEN | EXPERTS | {"shared_expert_intermediate_size": 16}, QWEN_TOWER),
    "gemma3": (MIXED, TOWER | {"image_size": 224}),
    "gemma4": (MIXED | GEMMA_4 | {"pad_token_id": 0}, TOWER | {"num_key_value_heads": 1, "head_dim": 32}),
    "mistral3": ({"model_type": "mistral"}, TOWER | {"head_dim": 32}),
}
PROCESSOR = "preprocessor_config.json"


def save_published(folder, family):
    folder = Path(save_byte_model(folder))  # for its tokenizer
    if family in PLAIN:
        config, kind = AutoConfig.for_model(family, **TEXT | PLAIN[family]), AutoModelForCausalLM
    else:
        text, tower = WRAPPED[family]
        config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=dict(tower))
        kind = AutoModelForImageTextToText
        (folder / PROCESSOR).write_text(json.dumps({"do_resize": True}))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind.from_config(config, dtype=torch.float32)
        for weight in model.parameters():
            weight.normal_(std=0.2)  # none stays at 0 or 1, so that one that is lost shows
    model.save_pretrained(folder, save_original_format=not family.startswith("qwen3_5"))
    tensors = {key: tensor.clone() for key, tensor in stored_tensors(folder).items()}
    if family.startswith("qwen3_5"):
        # It stacks its layers' experts, but stores those of its multi-token prediction head one by one.
        tensors["mtp.layers.0.mlp.experts.0.gate_proj.weight"] = torch.ones(16, 64)
    if family == "gemma3":
        tensors = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def stored_tensors(folder):
    files = Path(folder).glob("model*.safetensors")
    return {key: tensor for file in files for key, tensor in load_file(file).items()}
