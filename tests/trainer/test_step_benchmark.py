"""`benchmarks.step` must compare like with like, and run on a machine that has little installed."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import step, step_rows, step_shapes
from benchmarks.tree_workloads import synthetic
from forgeway.trainer.model.layers import Layers
from forgeway.trainer.step.batch import TrainBatch
from forgeway.trainer.tree import Forest
from tests.support.fast_paths import tuned_learner
from tests.support.forests import assert_same_gradients


def forest_of(episodes):
    return Forest.from_calls(call for calls in episodes for call in calls)


def test_both_baselines_compute_the_trees_gradient_and_share_nothing(tmp_path):
    learner = tuned_learner(tmp_path)
    tree = forest_of(synthetic(128, episodes=3, shared=20, turns=4, observed=3, sampled=5))

    def run(forest):
        metrics = learner.gradient(TrainBatch(forest, {key: 1.0 + index for index, key in enumerate(tree.keys)}))
        return metrics["tokens"], {name: weight.grad.clone() for name, weight in learner.policy.parameters.items()}

    _, expected = run(tree)
    learner.policy.scorer.method = replace(learner.policy.scorer.method, attention=step_rows.best_row_backend)
    for rows, tokens in ((step_rows.branch_rows(tree), 3 * 51), (step_rows.call_rows(tree), tree.row_tokens)):
        computed, found = run(step_rows.packed(rows))
        assert computed == tokens
        assert_same_gradients(found, expected)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("turns", 10_072), ("single", 5_992), ("coding", 65_596), ("long 192000", 191_999), ("sequence 16K", 16_384)],
)
def test_the_workloads_have_their_stated_sizes(name, tokens):
    assert forest_of(step.workload(name, 151_936, None)).tokens == tokens


@pytest.mark.parametrize(
    ("shape", "billions"), [("8b", 8.2), ("4b", 4.0), ("1.7b", 1.7), ("moe", 10.6), ("hybrid", 3.8)]
)
def test_the_shapes_have_their_models_weights(shape, billions):
    decoder = step_shapes.random_decoder(shape, torch.bfloat16, "meta")
    assert round(decoder.num_parameters() / 1e9, 1) == billions
    assert Layers(decoder).modules


@pytest.mark.slow
def test_it_runs_without_the_database_the_command_line_or_a_download():
    absent = [
        "asyncpg",
        "sqlalchemy",
        "alembic",
        "fastapi",
        "aiohttp",
        "orjson",
        "charset_normalizer",
        "datasets",
        "trl",
    ]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); from benchmarks.step import main; main()"
    command = [sys.executable, "-c", program, "--rounds", "1", "--rows", "1", "sequence", "300", "long", "1K"]
    environment = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| tree ") == done.stdout.count("| a row per branch") == 2
    assert "Compiling took" in done.stdout
