"""Whichever rank holds a token or an expert, the token goes to the experts that its routes name."""

from dataclasses import replace

import pytest

from forgeway.settings import RewardSettings, Settings
from forgeway.trainer.learner import Learner
from forgeway.trainer.step.batch import TrainBatch
from tests.support.forests import assert_same_gradients
from tests.support.ranks import joined_ranks
from tests.support.routes import with_routes
from tests.support.training import CPU, random_group, save_byte_model, with_train

GROUPS = [with_routes(random_group(0)), random_group(1, episodes=2, turns=1)]
BATCHES = [
    (TrainBatch.from_groups(GROUPS, RewardSettings()), 1),  # a branch at a time, recomputed and tiled
    (TrainBatch.supervised(GROUPS[0].episodes[0].calls), 10_000),  # one branch, which leaves a rank empty
]


def steps(ranks, settings):
    learner, results = Learner(settings, ranks), []
    learner.policy.layers.tile = 10
    for batch, budget in BATCHES:
        learner.microbatches.budget = replace(learner.microbatches.budget, tokens=budget)
        metrics = learner.gradient(batch)
        grads = {name: weight.grad for name, weight in learner.policy.parameters.items()}
        whole = {name: grad.full_tensor() if ranks.size > 1 else grad.clone() for name, grad in grads.items()}
        results.append(([metrics[name] for name in ("loss", "route_mismatch", "replayed_fraction")], whole))
    return results


@pytest.mark.slow
def test_expert_and_context_parallelism_replay_as_one_rank_does(tmp_path):
    settings = Settings(model=save_byte_model(tmp_path / "model", "minimax_m2"), home=tmp_path, train={"lora_rank": 0})
    expected = steps(CPU, settings)
    assert all(mismatch > 0.5 for (_, mismatch, _), _ in expected)
    with joined_ranks(2) as on_ranks:
        for experts, context in ((2, 2), (2, 1)):
            found = on_ranks(steps, with_train(settings, expert_parallel=experts, context_parallel=context))[0]
            for (metrics, gradients), (expected_metrics, expected_gradients) in zip(found, expected, strict=True):
                assert metrics == pytest.approx(expected_metrics, rel=1e-4)
                assert_same_gradients(gradients, expected_gradients)
