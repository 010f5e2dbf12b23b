"""An adapter that somebody else saved gives the policy exactly PEFT's logprobs, or is refused with its cause."""

import json

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from forgeway.trainer.learner import Learner
from forgeway.types import Source
from tests.support.forests import plain_logprobs
from tests.support.training import CPU, new_learner, save_byte_model, saved_weights, with_train
from tests.trainer.test_learner import batch, step
from tests.trainer.test_ranks import on_two_ranks

ATTENTION = {"r": 2, "lora_alpha": 7, "target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "fewer layers, and another rank and alpha": ATTENTION,
    "rsLoRA": ATTENTION | {"r": 4, "use_rslora": True, "target_modules": "all-linear"},
    "patterns": ATTENTION | {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"layers\.1\..*q_proj": 1}},
}


def save_adapter(model, folder, options, **saving):
    """Returns the model as PEFT adapts it."""
    config = options if isinstance(options, IA3Config) else LoraConfig(**options)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1, generator=generator)
    adapted.save_pretrained(folder, **saving)
    return adapted.eval()


def started(settings, folder):
    learner = new_learner(settings)
    assert learner.start_from(Source(path=folder), has_state=False) is None
    return learner


def assert_same_policy(probe, model):
    expected = plain_logprobs(model, [(probe.ids[:1], probe.ids[1:])])[0].tolist()
    assert probe.logprobs == pytest.approx(expected, abs=1e-3)
    assert probe.base_logprobs != pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_of_peft_is_taken_as_an_adapter_or_merged(tiny_settings, tmp_path, kind, rank):
    adapted = save_adapter(tiny_settings.model, tmp_path, ADAPTERS[kind], safe_serialization=kind != "rsLoRA")
    assert_same_policy(started(with_train(tiny_settings, lora_rank=rank), tmp_path).snapshot(), adapted)


def test_the_layers_and_ranks_that_the_source_lacks_can_learn(tiny_settings, tmp_path):
    save_adapter(tiny_settings.model, tmp_path, ATTENTION)
    learner = started(tiny_settings, tmp_path)
    learner.gradient(batch(0))
    assert all(each.grad.any(dim=0).all() for name, each in learner.policy.parameters.items() if "lora_B" in name)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [4, 0])
def test_pefts_adapter_on_fused_experts_is_taken(tiny_settings, tmp_path, rank):
    model = save_byte_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=24)
    on_experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapted = save_adapter(model, tmp_path, ATTENTION | on_experts | {"rank_pattern": {"gate_up_proj": 4}})
    settings = with_train(tiny_settings.model_copy(update={"model": model}), lora_rank=rank)
    assert_same_policy(started(settings, tmp_path).snapshot(), adapted)
    if rank:
        without = new_learner(with_train(settings, lora_experts=False))
        assert "set train.lora_experts = true" in without.start_from(Source(path=tmp_path), has_state=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_taken_exactly_is_refused_with_its_cause(tiny_settings, tmp_path):
    learner = new_learner(tiny_settings)

    def refusal(folder):
        return learner.start_from(Source(path=folder), has_state=False)

    for number, (options, cause) in enumerate(
        [
            (ATTENTION | {"r": 8}, "set train.lora_rank to 8 or more"),
            (ATTENTION | {"use_dora": True}, "it uses use_dora"),
            (ATTENTION | {"init_lora_weights": "pissa"}, "has changed the base model"),
            (ATTENTION | {"modules_to_save": ["lm_head"]}, "lm_head.weight, which is no LoRA matrix"),
            (ATTENTION | {"target_modules": ["embed_tokens"]}, "which is no LoRA matrix"),
            (IA3Config(), "of the kind IA3"),
        ]
    ):
        save_adapter(tiny_settings.model, tmp_path / str(number), options)
        assert cause in refusal(tmp_path / str(number))

    folder = tmp_path / "adapter"
    save_adapter(save_byte_model(tmp_path / "wider", hidden_size=64), folder, ATTENTION)
    assert "use the model that it was trained on" in refusal(folder)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 0, "lora_alpha": 1}))
    assert "are not PEFT's" in refusal(folder)
    (folder / "adapter_model.safetensors").write_bytes(b"cut")
    assert "save or fetch the adapter again" in refusal(folder)
    assert "holds a whole model" in refusal(tmp_path / "wider")
    assert "EXPERIMENT@NUMBER" in refusal(tmp_path / "nowhere")


def test_full_weights_keep_their_fp32_digits_if_the_source_is_a_checkpoint(tiny_settings, tmp_path):
    settings = with_train(tiny_settings, lora_rank=0, dtype="bfloat16")
    trained = new_learner(settings)
    step(trained, 0, tmp_path)
    for has_state, dtype in ((True, torch.float32), (False, torch.bfloat16)):
        learner = new_learner(settings)
        assert learner.start_from(Source(path=tmp_path, is_adapter=False), has_state=has_state) is None
        expected = {name: weight.to(dtype).float() for name, weight in trained.policy.parameters.items()}
        torch.testing.assert_close(learner.policy.parameters, expected, rtol=0, atol=0)
        assert not any(each.any() for key, each in learner.optimizer.snapshot().state.items() if "weight:" not in key)


def start_and_write(settings, ranks, source, folder):
    learner = Learner(settings, ranks)
    failure = learner.start_from(source, has_state=False)
    learner.snapshot()
    return failure or learner.write(folder)


@pytest.mark.slow
def test_two_ranks_start_from_the_same_weights_as_one_and_refuse_together(tiny_settings, tmp_path):
    full = with_train(tiny_settings, lora_rank=0)
    save_adapter(tiny_settings.model, tmp_path / "adapter", ADAPTERS["patterns"])
    step(new_learner(full), 0, tmp_path / "full")
    adapter, whole = Source(path=tmp_path / "adapter"), Source(path=tmp_path / "full", is_adapter=False)
    starts = [
        (with_train(tiny_settings, lora_rank=1), adapter),
        (tiny_settings, adapter),
        (full, adapter),
        (full, whole),
    ]
    cases = [(*start, tmp_path / f"two-{number}") for number, start in enumerate(starts)]
    for refused, *others in on_two_ranks(start_and_write, cases):
        assert "set train.lora_rank to 3" in refused and others == [None] * 3
    for settings, source, folder in cases[1:]:
        start_and_write(settings, CPU, source, folder.with_suffix(".one"))
        assert torch.equal(saved_weights(folder), saved_weights(folder.with_suffix(".one")))
