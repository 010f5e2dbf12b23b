"""Tiny mixtures of experts, in sizes that vLLM's CPU build can also serve, and one step of training on them."""

from forgeway.settings import Settings
from forgeway.trainer.step.batch import TrainBatch
from tests.support.published_models import WRAPPED, save_published
from tests.support.training import new_learner, random_group, save_byte_model

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
LOCAL = {"num_local_experts": 4}
ROUTED = {"num_experts": 4, "moe_intermediate_size": 96}
SHARED = {"n_routed_experts": 4, "moe_intermediate_size": 96, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 32, "qk_nope_head_dim": 8, "v_head_dim": 8}
MIXTURES = {
    "qwen3_moe": ROUTED,
    "gpt_oss": LOCAL,
    "granitemoe": LOCAL,
    "minimax_m2": LOCAL | {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},  # as published
    "mixtral": LOCAL,
    "olmoe": {"num_experts": 4, "num_key_value_heads": 2},
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 32},
    "qwen3_next": ROUTED,
    "glm4_moe": SHARED,
    "deepseek_v3": SHARED | LATENT | {"num_key_value_heads": 2},
}


def mixture_settings(folder, family="qwen3_moe", **train):
    if family in WRAPPED:
        model = save_published(folder / "model", family)
    else:
        model = save_byte_model(folder / "model", family, **SHAPE | MIXTURES[family])
    return Settings(model=model, home=folder / "home", train={"lora_rank": 3} | train)


def train_a_step(settings, folder, learning_rate=2e-2):
    """Write the version after one step to `folder`. Returns the learner and that version's probe."""
    learner = new_learner(settings)
    learner.gradient(TrainBatch.from_groups([random_group(0)], settings.reward))
    learner.update(learning_rate)
    probe = learner.snapshot()
    assert learner.write(folder) is None
    return learner, probe


def probe_after_a_step(*arguments):
    """`train_a_step` for another process, which cannot send a learner back."""
    return train_a_step(*arguments)[1]
