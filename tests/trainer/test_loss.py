import copy
import math
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from datasets.table import InMemoryTable
from trl import GRPOConfig, GRPOTrainer

from forgeway.hub import load_tokenizer
from forgeway.modeling.decoder import load_decoder
from forgeway.settings import RewardSettings
from forgeway.trainer.step.batch import StepFailed, TrainBatch
from forgeway.types import Call, Episode, Group
from tests.support.forests import assert_same_gradients, plain_logits
from tests.support.training import new_learner, random_group, save_byte_model, with_prompts, with_train

REWARD = RewardSettings()


def gradient(learner, groups):
    metrics = learner.gradient(TrainBatch.from_groups(groups, REWARD))
    return metrics, {name: weight.grad.clone() for name, weight in learner.policy.parameters.items()}


def changed(group, change):
    return replace(group, episodes=[replace(one, calls=[*map(change, one.calls)]) for one in group.episodes])


@pytest.mark.parametrize(
    ("ours", "trls"),
    [
        ({}, {"loss_type": "cispo", "epsilon_high": 5.0}),
        ({"loss": "ppo", "ppo_clip_high": 0.28}, {"loss_type": "dapo", "epsilon": 0.2, "epsilon_high": 0.28}),
        ({"kl_weight": 0.7, "max_is_weight": 1e9}, {"loss_type": "cispo", "epsilon_high": 1e9, "beta": 0.7}),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_trl(tiny_settings, tmp_path, ours, trls):
    teacher = save_byte_model(tmp_path / "teacher", seed=1) if "kl_weight" in ours else None
    learner = new_learner(with_train(tiny_settings, lora_rank=0, token_budget=50, reference_model=teacher, **ours))
    group = changed(random_group(0, episodes=5), lambda call: replace(call, temperature=0.6))
    model = copy.deepcopy(learner.policy.module)
    metrics, found = gradient(learner, [group])
    assert teacher or 0.05 < metrics["clip_fraction"] < 0.95

    config = GRPOConfig(tmp_path, temperature=0.6, use_cpu=True, bf16=False, report_to=[], **trls)
    tokenizer = load_tokenizer(tiny_settings.model)
    tokenizer.pad_token = tokenizer.eos_token
    trl = GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=config,
        train_dataset=Dataset(InMemoryTable.from_pydict({"prompt": ["unused"]}), fingerprint="unused"),
        processing_class=tokenizer,
    )
    model.eval()
    mean = sum(episode.reward for episode in group.episodes) / 5
    tokens = sum(len(call.completion_ids) for episode in group.episodes for call in episode.calls)
    loss, reference = 0, teacher and load_decoder(teacher, torch.float32)
    for episode in group.episodes:
        for prompt, call in with_prompts(episode):
            prompt_ids, completion_ids = torch.tensor([prompt]), torch.tensor([call.completion_ids])
            inputs = {
                "prompt_ids": prompt_ids,
                "prompt_mask": torch.ones_like(prompt_ids),
                "completion_ids": completion_ids,
                "completion_mask": torch.ones_like(completion_ids),
                "advantages": torch.tensor([episode.reward - mean]),
                "old_per_token_logps": torch.tensor([call.logprobs]),
                "num_items_in_batch": torch.tensor(tokens),
            }
            if reference:
                logprobs = (plain_logits(reference, prompt, call.completion_ids).detach() / 0.6).log_softmax(-1)
                inputs["ref_per_token_logps"] = logprobs.gather(-1, completion_ids.T).T
            loss = loss + trl._compute_loss(model, inputs)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradients(found, {name: weight.grad for name, weight in model.named_parameters()})


def test_groups_count_alike_whatever_their_tokens(tiny_settings):
    learner = new_learner(with_train(tiny_settings, lora_rank=0))
    small, large = random_group(1, episodes=2, turns=1), random_group(2, episodes=6, turns=3)
    (_, one), (_, other), (_, both) = (gradient(learner, groups) for groups in ([small], [large], [small, large]))
    assert_same_gradients(both, {name: (one[name] + other[name]) / 2 for name in one})


def test_calls_sampled_from_these_weights_have_ratio_1_at_each_ones_temperature(tiny_settings):
    learner, group = new_learner(tiny_settings), random_group(3)
    logprobs, entropies = {}, []
    for prompt, call in (pair for episode in group.episodes for pair in with_prompts(episode)):
        logits = plain_logits(learner.policy.module, prompt, call.completion_ids) / call.temperature
        sampled = torch.distributions.Categorical(logits=logits)
        logprobs[call.id] = sampled.log_prob(torch.tensor(call.completion_ids)).tolist()
        entropies += sampled.entropy().tolist()
    cut = group.episodes[0].calls[1].id
    group = changed(
        group, lambda call: replace(call, logprobs=logprobs[call.id], finish_reason="length" if call.id == cut else "")
    )
    metrics, _ = gradient(learner, [group])
    assert metrics["logprob_diff"] < 1e-5
    assert 0 <= metrics["mismatch_kl"] < 1e-10
    assert (metrics["clip_fraction"], metrics["truncated_fraction"]) == (0, 1 / 6)
    assert metrics["entropy"] == pytest.approx(sum(entropies) / len(entropies))


@pytest.mark.parametrize("logprob", [math.nan, None, -9999.0, -math.inf])
def test_a_call_with_a_broken_logprob_is_left_out_and_its_tokens_still_prompt_the_next(tiny_settings, logprob):
    learner, group = new_learner(tiny_settings), random_group(4)
    bad = group.episodes[0].calls[0]
    broken = changed(group, lambda call: replace(call, logprobs=[logprob, *call.logprobs[1:]]) if call is bad else call)
    excluded = changed(group, lambda call: replace(call, excluded="grammar") if call is bad else call)
    assert_same_gradients(gradient(learner, [broken])[1], gradient(learner, [excluded])[1])


def test_an_enormous_ratio_is_capped(tiny_settings):
    learner, group = new_learner(tiny_settings), random_group(5)
    far, farther = (
        changed(group, lambda call, at=at: replace(call, logprobs=[at] * len(call.logprobs))) for at in (-30.0, -150.0)
    )
    assert gradient(learner, [farther])[0]["clip_fraction"] == 1
    assert_same_gradients(gradient(learner, [far])[1], gradient(learner, [farther])[1])


@pytest.mark.parametrize(
    ("completion", "logprobs", "reward", "reason"),
    [
        ([5], [math.nan], 1, "none of its sampled tokens"),
        ([5], [-1.0], 1e300, "not finite"),
        ([999], [-1.0], 1, "outside the model's vocabulary"),
    ],
)
def test_a_batch_that_cannot_be_trained_fails_before_any_update(tiny_settings, completion, logprobs, reward, reason):
    episodes = [
        Episode(id="a", reward=reward, calls=[Call(id="a", new_ids=[4], completion_ids=completion, logprobs=logprobs)]),
        Episode(id="b", reward=0, calls=[Call(id="b", new_ids=[4], completion_ids=[6], logprobs=logprobs)]),
    ]
    with pytest.raises(StepFailed, match=reason):
        gradient(new_learner(tiny_settings), [Group(id="group", episodes=episodes)])
