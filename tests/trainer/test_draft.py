import pytest
import torch
from transformers import AutoModelForCausalLM

from forgeway.errors import ForgewayError
from forgeway.settings import RewardSettings
from forgeway.trainer import draft
from forgeway.trainer.step.batch import TrainBatch
from tests.support.forests import assert_same_gradients, plain_logits
from tests.support.training import VOCABULARY, new_learner, random_group, save_byte_model, with_prompts, with_train


@pytest.fixture
def drafted(tiny_settings, tmp_path):
    source = save_byte_model(tmp_path / "draft", seed=1, num_hidden_layers=1)
    return with_train(tiny_settings, draft_model=source, draft_learning_rate=1e-2)


def batch(seed):
    return TrainBatch.from_groups([random_group(seed)], RewardSettings())


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.parameters.items()}


def distributions(model, group):
    pairs = (pair for episode in group.episodes for pair in with_prompts(episode))
    logits = [plain_logits(model, prompt, call.completion_ids) / call.temperature for prompt, call in pairs]
    return torch.distributions.Categorical(logits=torch.cat(logits))


def test_the_draft_changes_nothing_in_the_policys_step(tiny_settings, drafted):
    alone, together = (new_learner(with_train(settings, lora_rank=0)) for settings in (tiny_settings, drafted))
    expected, found = alone.gradient(batch(0)), together.gradient(batch(0))
    assert_same_gradients(gradients(together.policy), gradients(alone.policy))
    assert all(found[name] == pytest.approx(expected[name], rel=1e-4) for name in expected.keys() - {"seconds"})


def test_with_every_token_in_the_top_its_loss_is_the_kl_divergence(drafted, monkeypatch):
    learner = new_learner(with_train(drafted, token_budget=40))
    coarse = learner.gradient(batch(0))
    monkeypatch.setattr(draft, "TOP_K", VOCABULARY - 1)
    metrics, found = learner.gradient(batch(0)), gradients(learner.draft.model)
    with torch.no_grad():
        policy = distributions(learner.policy.module, random_group(0))
    learner.draft.optimizer.zero_grad()
    own = distributions(learner.draft.model.module, random_group(0))
    divergence = torch.distributions.kl_divergence(policy, own).mean()
    divergence.backward()
    assert coarse["draft_kl"] < metrics["draft_kl"] == pytest.approx(divergence.item(), rel=1e-4)
    assert metrics["draft_acceptance"] == pytest.approx(policy.probs.minimum(own.probs).sum(-1).mean().item(), abs=1e-3)
    assert_same_gradients(found, gradients(learner.draft.model))


def test_the_saved_draft_is_accepted_more_than_the_frozen_one_and_resumes(drafted, tmp_path):
    learner = new_learner(drafted)
    for seed in range(12):
        learner.gradient(batch(seed))
        learner.update(1e-2)
    learner.snapshot()
    assert learner.write(tmp_path / "v") is None
    unseen = random_group(99, episodes=8)
    policy = distributions(learner.policy.module, unseen).probs
    frozen, trained = (
        distributions(AutoModelForCausalLM.from_pretrained(source), unseen).probs.minimum(policy).sum(-1).mean()
        for source in (drafted.train.draft_model, tmp_path / "v" / "draft")
    )
    assert trained > frozen + 0.05
    resumed = new_learner(drafted, tmp_path / "v")
    assert resumed.gradient(batch(0))["draft_kl"] == learner.gradient(batch(0))["draft_kl"]


def test_a_draft_can_be_added_to_a_running_experiment(tiny_settings, drafted, tmp_path):
    learner = new_learner(tiny_settings)
    learner.snapshot()
    learner.write(tmp_path / "v")
    added, fresh = (new_learner(drafted, path).gradient(batch(0)) for path in (tmp_path / "v", None))
    assert added["draft_kl"] == fresh["draft_kl"]


def test_a_draft_that_is_missing_or_has_another_vocabulary_is_refused(tiny_settings, tmp_path):
    with pytest.raises(ForgewayError, match=r"Set train\.draft_model to"):
        new_learner(with_train(tiny_settings, draft_model=str(tmp_path)))
    with pytest.raises(ForgewayError, match="vocabulary of 300"):
        new_learner(with_train(tiny_settings, draft_model=save_byte_model(tmp_path, vocab_size=300)))
