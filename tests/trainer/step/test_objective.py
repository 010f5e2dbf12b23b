"""Every expected value here is worked out by hand from the formulas in docs/guides/losses.md."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from forgeway.settings import TrainSettings
from forgeway.trainer.step.batch import TrainBatch
from forgeway.trainer.step.objective import Objective
from forgeway.trainer.tree import Forest, Scores
from forgeway.up.imports import FunctionFailed


def share(*tokens, **train):
    """Each token is a call: (its probability now, when it was sampled, its advantage), and it has the scale 1."""
    forest = Forest.from_pairs([([1], [2 + index]) for index in range(len(tokens))])
    assert list(forest.keys) == [str(index) for index in range(len(tokens))]
    now, then, advantages = (dict(zip(forest.keys, column, strict=True)) for column in zip(*tokens, strict=True))
    sampled = {key: np.float32([math.log(probability)]) for key, probability in then.items()}
    batch = TrainBatch(forest, dict.fromkeys(forest.keys, 1.0), sampled, advantages)
    logprobs = torch.tensor([math.log(probability) for probability in now.values()])
    gradient, metrics = Objective(TrainSettings(**train)).share(batch, forest, Scores(logprobs, torch.ones(len(now))))
    return gradient.tolist(), {name: value.item() for name, value in metrics.items()}


def test_ppo_clips_only_a_token_that_has_moved_the_way_of_its_advantage():
    gradient, metrics = share((0.6, 0.4, 1), (0.6, 0.4, -1), (0.2, 0.4, 1), (0.2, 0.4, -1), (0.44, 0.4, 2), loss="ppo")
    assert gradient == pytest.approx([0, 1.5, -0.5, 0, -2.2])
    assert metrics["loss"] == pytest.approx(-1.2 + 1.5 - 0.5 + 0.8 - 2.2)
    assert metrics["clip_fraction"] == 2 / 5


def test_ppo_stays_finite_when_a_ratio_would_overflow():
    gradient, metrics = share((0.5, 1e-200, 1), (0.5, 1e-200, -1), loss="ppo")
    assert gradient == [0, 0]
    assert math.isfinite(metrics["loss"])


def test_the_trust_region_drops_a_token_by_how_far_its_probability_moved_the_way_of_its_advantage():
    tokens = [(0.75, 0.5, 1), (0.75, 0.5, -1), (0.25, 0.5, 1), (0.25, 0.5, -1), (0.04, 0.01, 1)]
    gradient, metrics = share(*tokens, trust_region=0.2)
    assert gradient == pytest.approx([0, 1.5, -0.5, 0, -4])
    assert metrics["trust_region_fraction"] == 2 / 5
    assert share(*tokens)[0] == pytest.approx([-1.5, 1.5, -0.5, 0.5, -4])


def test_mismatch_kl_is_the_kl_divergence_when_the_samples_are_the_engines_distribution():
    _, metrics = share((0.8, 0.5, 1), (0.2, 0.5, -1))
    assert metrics["mismatch_kl"] == pytest.approx(0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda tokens: tokens.ratios, r"raised AttributeError: .*test_objective\.py, line \d+"),
        (lambda tokens: sys.exit(0), "raised SystemExit"),
        (lambda tokens: None, "returned NoneType, not a tensor"),
        (lambda tokens: tokens.logprobs.mean(), r"the shape \[\], not \[2\]"),
        (lambda tokens: tokens.logprobs[:, None], r"the shape \[2, 1\], not \[2\]"),
        (lambda tokens: tokens.logprobs.log(), "a loss that is not finite"),
        (lambda tokens: (0 * tokens.logprobs).sqrt(), "whose gradient is not finite"),
        (lambda tokens: -tokens.entropies, "no gradient for `logprobs`"),
    ],
)
def test_a_faulty_loss_is_named_with_its_fault(monkeypatch, function, words):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(loss=function))
    with pytest.raises(FunctionFailed, match=f"train.loss = 'mine:loss' .*{words}"):
        share((0.5, 0.5, 1), (0.5, 0.5, -1), loss="mine:loss")
