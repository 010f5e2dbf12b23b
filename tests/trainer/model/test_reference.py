from dataclasses import replace

import pytest

from forgeway.errors import ForgewayError
from forgeway.hub import load_tokenizer
from forgeway.trainer.model import reference
from forgeway.trainer.step.batch import TrainBatch
from tests.support.forests import assert_same_gradients
from tests.support.training import add_group, new_learner, random_group, rows, run_trainer, save_byte_model, with_train


def test_with_lora_the_base_model_needs_no_copy_and_gives_a_copys_gradient(tiny_settings, tmp_path, monkeypatch):
    copied = new_learner(with_train(tiny_settings, kl_weight=2.0, reference_model=save_byte_model(tmp_path / "copy")))
    monkeypatch.delattr(reference, "load_decoder")
    shared = new_learner(with_train(tiny_settings, kl_weight=2.0, token_budget=40))
    batch = TrainBatch.from_groups([random_group(0)], tiny_settings.reward)
    assert shared.gradient(batch)["reference_kl"] == pytest.approx(0, abs=1e-8)
    shared.update(1e-2)
    copied.policy.module.load_state_dict(shared.policy.module.state_dict())

    found, expected = (learner.gradient(batch)["reference_kl"] for learner in (shared, copied))
    assert found == pytest.approx(expected, rel=1e-3)
    assert found > 1e-4
    assert_same_gradients(*({name: w.grad for name, w in one.policy.parameters.items()} for one in (shared, copied)))


def test_in_bfloat16_the_reference_stays_the_base_model_while_the_adapter_moves(tiny_settings):
    learner = new_learner(with_train(tiny_settings, kl_weight=1.0, dtype="bfloat16"))
    batch = TrainBatch.from_groups([random_group(0)], tiny_settings.reward)
    assert learner.gradient(batch)["reference_kl"] == pytest.approx(0, abs=1e-8)
    learner.update(1e-2)
    assert learner.gradient(batch)["reference_kl"] > 1e-3


async def test_groups_with_equal_rewards_are_trained_with_a_teacher_and_dropped_without(new_pool, tmp_path):
    group = random_group(0, episodes=2, turns=1)
    group = replace(group, episodes=[replace(episode, reward=1.0) for episode in group.episodes])
    penalized = await new_pool(kl_weight=1.0)
    teacher = save_byte_model(tmp_path / "teacher", seed=1)
    taught = await new_pool(kl_weight=1.0, reference_model=teacher, groups_per_step=1, max_steps=1)
    for pool in (penalized, taught):
        await add_group(pool, group)
    assert await rows(penalized, "SELECT drop_reason FROM groups") == [("no_signal",)]
    assert await rows(taught, "SELECT state FROM groups") == [("finished",)]
    await run_trainer(taught.settings)
    metrics = (await taught.status())["metrics"]
    assert metrics["loss"] == pytest.approx(metrics["reference_kl"])
    assert metrics["grad_norm"] > 1e-3


def test_a_teacher_with_another_vocabulary_is_refused(tiny_settings, tmp_path):
    teacher = save_byte_model(tmp_path / "teacher", vocab_size=260)
    tokenizer = load_tokenizer(teacher)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(teacher)
    with pytest.raises(ForgewayError, match=r"another vocabulary.*train\.reference_model"):
        new_learner(with_train(tiny_settings, reference_model=teacher, kl_weight=1.0))
