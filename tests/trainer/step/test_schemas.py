"""A step under JSON schemas, against plain transformers with masks that are worked out by hand."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from forgeway.hub.grammar import with_options
from forgeway.jsontext import jsonb
from forgeway.settings import RewardSettings
from forgeway.trainer.step.batch import StepFailed, TrainBatch
from forgeway.trainer.step.schemas import schema_masks
from forgeway.trainer.tree import Scorer, linear_head
from tests.support.forests import assert_same_gradients, gradients, plain_logits
from tests.support.schemas import PROMPT, REPLIES, encode, schema_call, schema_group
from tests.support.tiny_models import tiny_model
from tests.support.training import VOCABULARY, new_learner, save_byte_model, with_train


def by_hand(model, tokenizer, words, text, temperature):
    """Under an enum of words, a token is allowed if some word goes on with it."""
    ids, logprobs = encode(tokenizer, text), []
    whole = [encode(tokenizer, f'"{word}"') for word in words or ()]
    for at, logits in enumerate(plain_logits(model, PROMPT, ids) / temperature):
        allowed = sorted({each[at] for each in whole if each[:at] == ids[:at]}) or range(len(logits))
        logprobs.append(logits[ids[at]] - logits[list(allowed)].logsumexp(0))
    return torch.stack(logprobs)


@pytest.fixture(scope="module")
def tokenizer(byte_model):
    return AutoTokenizer.from_pretrained(byte_model)


@pytest.mark.parametrize("head", ["trained", "frozen", "adapted", "capped_and_padded"])
def test_calls_that_share_tokens_under_different_schemas_each_get_their_own_distribution(
    byte_model, tokenizer, head, monkeypatch
):
    monkeypatch.setattr(linear_head, "CPU_CHUNK", 4)
    model = AutoModelForCausalLM.from_pretrained(byte_model)
    if head == "capped_and_padded":
        model = tiny_model("gemma2", vocab_size=VOCABULARY + 61)
    elif head != "trained":
        targets = ["q_proj", "lm_head"] if head == "adapted" else ["q_proj"]
        model = get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    forest = TrainBatch.from_groups([schema_group(tokenizer)], RewardSettings()).forest
    scores = Scorer(model).score(forest, schema_masks(byte_model, forest))
    found = list(scores.logprobs.split(forest.lengths))
    expected = [by_hand(model, tokenizer, *REPLIES[int(key)]) for key in forest.keys]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert_same_gradients(gradients(model, found), gradients(model, expected))
    is_forced = torch.cat(expected).detach() == 0
    assert is_forced.any() and scores.entropies[is_forced].max() < 1e-6 < scores.entropies[~is_forced].min()


def test_a_teacher_and_a_draft_leave_the_masks_in_force(tiny_settings, tokenizer, tmp_path):
    other = save_byte_model(tmp_path / "other", seed=1, vocab_size=VOCABULARY)
    learner = new_learner(with_train(tiny_settings, reference_model=other, kl_weight=0.5, draft_model=other))
    policy, teacher = map(AutoModelForCausalLM.from_pretrained, (tiny_settings.model, other))
    with torch.no_grad():
        ours, theirs = ([by_hand(model, tokenizer, *reply) for reply in REPLIES] for model in (policy, teacher))
    metrics = learner.gradient(TrainBatch.from_groups([schema_group(tokenizer, ours)], RewardSettings()))
    assert metrics["logprob_diff"] < 1e-5
    gaps = torch.cat(theirs) - torch.cat(ours)
    assert metrics["reference_kl"] == pytest.approx((gaps.expm1() - gaps).mean().item(), rel=1e-3)


def test_a_call_whose_tokens_its_schema_forbids_adds_nothing_to_the_step(tiny_settings, tokenizer, caplog):
    learner = new_learner(with_train(tiny_settings, kl_weight=0.5))
    sound = TrainBatch.from_groups([schema_group(tokenizer)], RewardSettings())
    broken = [
        schema_call(tokenizer, "wrong word", ["cat"], '"cow"'),
        schema_call(tokenizer, "ends early", ["cat"], '"ca'),
        replace(schema_call(tokenizer, "no grammar", None, "1"), json_schema='{"type": "nonsense"}'),
    ]
    calls = [call for episode in schema_group(tokenizer).episodes for call in episode.calls]

    def with_broken(calls):
        return replace(
            sound,
            forest=sound.forest.from_calls([*calls, *broken]),
            scales=sound.scales | {call.id: 1.0 for call in broken},
            sampled=sound.sampled | {call.id: call.logprobs for call in broken},
            advantages=sound.advantages | {call.id: 1.0 for call in broken},
        )

    def step(batch):
        return learner.gradient(batch), {name: w.grad.clone() for name, w in learner.policy.parameters.items()}

    (expected_metrics, expected), (metrics, found) = step(sound), step(with_broken(calls))
    assert_same_gradients(found, expected)
    for name in ("loss", "entropy", "logprob_diff", "mismatch_kl", "clip_fraction"):
        assert metrics[name] == pytest.approx(expected_metrics[name], rel=1e-4)
    assert metrics["off_schema_tokens"] == sum(len(call.completion_ids) for call in broken)
    assert "tokens that their JSON schema forbids" in caplog.text
    with pytest.raises(StepFailed, match="all of its calls have tokens that their JSON schema forbids"):
        learner.gradient(with_broken([]))


def test_fine_tuning_learns_a_reply_without_its_schema(tokenizer, byte_model):
    batch = TrainBatch.supervised([schema_call(tokenizer, "a", ["cat"], '"cat"')])
    assert schema_masks(byte_model, batch.forest) is None


def test_a_schema_keeps_its_own_options_and_the_order_of_its_properties():
    text = jsonb(with_options({"properties": {"zebra": {}, "a": {}}, "x-guidance": {"whitespace_flexible": True}}))
    assert text.startswith('{"properties":{"zebra":{},"a":{}},"x-guidance":{"whitespace_flexible":true,')
