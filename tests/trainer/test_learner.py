import copy
import json
import subprocess
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from forgeway.errors import ForgewayError
from forgeway.settings import RewardSettings
from forgeway.trainer.checkpoint.export import export_weights
from forgeway.trainer.step.batch import StepFailed, TrainBatch
from forgeway.types import Version
from tests.support.forests import assert_same_gradients, plain_logprobs
from tests.support.training import new_learner, random_group, save_byte_model, with_train


def batch(seed, **shape):
    return TrainBatch.from_groups([random_group(seed, **shape)], RewardSettings())


def step(learner, seed, folder=None):
    learner.gradient(batch(seed))
    learner.update(1e-2)
    probe = learner.snapshot()
    assert folder is None or learner.write(folder) is None
    return probe


def gradients(learner):
    return {name: weight.grad.clone() for name, weight in learner.policy.parameters.items()}


@pytest.mark.parametrize(
    ("train", "norm", "decay"), [({}, 1, 0), ({"max_grad_norm": 0.05, "weight_decay": 0.3}, 0.05, 0.3)]
)
def test_updates_are_those_of_torchs_adamw_after_clipping(tiny_settings, train, norm, decay):
    learner = new_learner(with_train(tiny_settings, **train))
    weights = copy.deepcopy(learner.policy.parameters)
    adamw = torch.optim.AdamW(weights.values(), lr=1e-2, betas=(0.9, 0.95), eps=1e-15, weight_decay=decay)
    for seed, scale in enumerate([100, 0.001, 1]):
        own = batch(seed)
        metrics = learner.gradient(replace(own, scales={key: value * scale for key, value in own.scales.items()}))
        for name, gradient in gradients(learner).items():
            weights[name].grad = gradient
        assert metrics["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(weights.values(), norm).item())
        adamw.step()
        learner.update(1e-2)
    torch.testing.assert_close(learner.policy.parameters, weights, atol=1e-6, rtol=0)


def test_the_adapters_gradient_is_that_of_plain_peft(tiny_settings, tmp_path):
    learner = new_learner(tiny_settings)
    step(learner, 0, tmp_path / "v")
    pair = ([5, 6, 7], [8, 9])
    base = AutoModelForCausalLM.from_pretrained(tiny_settings.model)
    plain = PeftModel.from_pretrained(base, tmp_path / "v", is_trainable=True)
    learner.optimizer.zero_grad()
    for model in (learner.policy.module, plain):
        plain_logprobs(model, [pair])[0].sum().backward()
    assert_same_gradients(gradients(learner), {name: w.grad for name, w in plain.named_parameters() if w.requires_grad})


@pytest.mark.parametrize("alpha", [1, 64])
def test_the_adapters_files_its_canary_a_resume_and_a_merge_agree_on_lora_alpha(tiny_settings, tmp_path, alpha):
    settings, folder = with_train(tiny_settings, lora_alpha=alpha), tmp_path / "v"
    learner = new_learner(settings)
    probe = step(learner, 0, folder)
    assert json.loads((folder / "adapter_config.json").read_text())["lora_alpha"] == alpha
    assert step(new_learner(settings, folder), 1) == step(learner, 1)

    version = Version(version=1, state="live", name="v1", path=str(folder), lora_rank=4, probe=probe)
    export_weights(settings.model, version, tmp_path / "merged", merge=True, dtype="float32")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    canary = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(settings.model), folder / "canary")
    for model, expected in ((merged, probe.logprobs), (canary, probe.canary_logprobs)):
        found = plain_logprobs(model, [(probe.ids[:1], probe.ids[1:])])[0]
        assert found.tolist() == pytest.approx(expected, abs=1e-3)
    assert probe.canary_logprobs == pytest.approx(new_learner(tiny_settings).snapshot().canary_logprobs, abs=1e-3)


def test_the_seed_alone_decides_the_first_adapter(tiny_settings):
    one, same, other = (step(new_learner(with_train(tiny_settings, seed=seed)), 0) for seed in (1, 1, 2))
    assert one == same != other


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize(
    "family",
    ["qwen3", "minimax_m2"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_moe", "gpt_oss", "gemma2", "qwen3_next", "gpt2")],
)
def test_a_folder_loads_as_it_is_and_resumes_exactly(tiny_settings, tmp_path, family, rank):
    model = save_byte_model(tmp_path / "model", family)
    settings, folder = with_train(tiny_settings.model_copy(update={"model": model}), lora_rank=rank), tmp_path / "v"
    learner = new_learner(settings)
    probe = step(learner, 0, folder)
    loaded = AutoModelForCausalLM.from_pretrained(model if rank else folder, attn_implementation="eager")
    if rank:
        config = json.loads((folder / "adapter_config.json").read_text())
        assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (4, 8, 0)
        assert not config["rank_pattern"], "engines serve plain LoRA"
        assert bool(config["target_parameters"]) == (family == "gpt_oss"), "vLLM takes only gpt-oss's experts fused"
        loaded = PeftModel.from_pretrained(loaded, folder)
    assert plain_logprobs(loaded, [(probe.ids[:1], probe.ids[1:])])[0].tolist() == pytest.approx(
        probe.logprobs, abs=1e-3
    )
    assert subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder).returncode == 0

    second = step(learner, 1)
    assert step(new_learner(settings, folder), 1) == second
    learner.restore(str(folder))
    assert step(learner, 1) == second
    assert step(new_learner(settings), 0) == probe


def test_the_checkpoint_of_another_model_is_refused(tiny_settings, tmp_path):
    step(new_learner(tiny_settings), 0, tmp_path / "v")
    wider = tiny_settings.model_copy(update={"model": save_byte_model(tmp_path / "model", intermediate_size=64)})
    with pytest.raises(ForgewayError, match="does not fit the model"):
        new_learner(wider, tmp_path / "v")


@pytest.mark.parametrize("rank", [4, 0])
def test_bfloat16_keeps_trained_weights_in_float32_and_comes_close(tiny_settings, tmp_path, rank):
    exact, half = (new_learner(with_train(tiny_settings, lora_rank=rank, dtype=t)) for t in ("float32", "bfloat16"))
    for learner in (exact, half):
        learner.gradient(batch(0))
    assert {weight.dtype for weight in half.policy.parameters.values()} == {torch.float32}
    found, expected = (torch.cat([grad.flatten() for grad in gradients(one).values()]) for one in (half, exact))
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.15
    step(half, 0, tmp_path / "v")
    assert rank or AutoModelForCausalLM.from_pretrained(tmp_path / "v").dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_recomputed_activations_give_the_same_gradient_and_no_dropout(tiny_settings, tmp_path, family):
    model = save_byte_model(tmp_path / "model", family, attention_dropout=0.5, dropout=0.5, ffn_dim=48)
    learner = new_learner(with_train(tiny_settings.model_copy(update={"model": model}), lora_rank=0))
    forwards = []
    norm = next(module for name, module in learner.policy.module.named_modules() if name.endswith(".0.self_attn"))
    norm.register_forward_pre_hook(lambda *_: forwards.append(1))
    learner.gradient(batch(0))
    kept, learner.microbatches.budget = gradients(learner), replace(learner.microbatches.budget, tokens=1)
    learner.gradient(batch(0))
    branches = len(batch(0).forest.shape.starts)
    assert len(forwards) == 1 + 2 * branches
    assert_same_gradients(gradients(learner), kept)


def with_memory(learner, *, kept, recomputed):
    """Makes the device run out of memory past so many tokens. Returns the list of sizes that it was asked for."""
    layer, sizes = next(m for name, m in learner.policy.module.named_modules() if name.endswith("layers.1")), []

    def allocate(_, inputs):
        sizes.append(inputs[0].shape[1])
        if sizes[-1] > (recomputed if learner.policy.layers.checkpointing.recomputed else kept):
            torch.empty(1 << 60, dtype=torch.uint8)

    layer.register_forward_pre_hook(allocate)
    return sizes


@pytest.mark.parametrize(("kept", "recomputed"), [(80, 80), (10, 60)])
def test_after_running_out_of_memory_the_budget_is_lowered_and_stays_so(tiny_settings, kept, recomputed):
    learner, large = new_learner(tiny_settings), batch(0, episodes=12)
    assert learner.gradient(large)["tokens"] > 150
    expected, sizes = gradients(learner), with_memory(learner, kept=kept, recomputed=recomputed)
    learner.gradient(large)
    assert_same_gradients(gradients(learner), expected)
    sizes.clear()
    learner.gradient(large)
    assert max(sizes) <= recomputed


def test_a_call_that_fits_no_budget_fails_its_batch_and_leaves_the_budget(tiny_settings):
    learner = new_learner(tiny_settings)
    budget = learner.microbatches.budget
    with_memory(learner, kept=10, recomputed=10)
    with pytest.raises(StepFailed, match=r"its longest call, of \d+ tokens, does not fit in memory"):
        learner.gradient(batch(0))
    assert learner.microbatches.budget == budget
