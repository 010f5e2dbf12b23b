"""Two ranks cannot show these faults: only with four does a group of experts lie inside a larger mesh."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from forgeway.settings import RewardSettings, Settings
from forgeway.trainer import canary
from forgeway.trainer.checkpoint.pieces import box, local
from forgeway.trainer.learner import Learner
from forgeway.trainer.model.layers import Checkpointing
from forgeway.trainer.step.batch import TrainBatch
from tests.support.forests import assert_same_gradients
from tests.support.published_models import save_published
from tests.support.quantized import GPT_OSS, quantize
from tests.support.ranks import joined_ranks
from tests.support.training import CPU, random_group, save_byte_model, with_train

pytestmark = pytest.mark.slow

RANKS = 4
MIXES = list(itertools.product((1, 2, 4), repeat=2))
GROUP = random_group(0, episodes=3, turns=2)
BRANCHES = TrainBatch.from_groups([GROUP], RewardSettings())
"""Three of different lengths, so that no number of ranks gets equal work."""
ONE_BRANCH = TrainBatch.supervised(GROUP.episodes[0].calls)
"""It leaves all ranks but one context group without tokens."""
LEARNING_RATE = 1e-2


@pytest.fixture(scope="module")
def on_ranks():
    with joined_ranks(RANKS) as run:
        yield run


@dataclass
class Step:
    """One rank's pieces, each with its place in the whole tensor. Joining them here saves hundreds of collectives."""

    gradients: dict
    updates: dict
    grad_norm: float


def new_learner(settings, ranks, path=None):
    """The canary takes its first strength. The search for a better one would be most of a tiny model's forwards."""
    with patch.multiple(canary, ENOUGH_EFFECT=0, ENOUGH_EFFECT_OF_A_KIND=0):
        learner = Learner(settings, ranks, path)
    assert learner.policy.scorer.layout == "tree", learner.policy.scorer.reason
    return learner


def step(learner, batch):
    parameters = learner.policy.parameters
    before = {name: local(weight).clone() for name, weight in parameters.items()}
    grad_norm = learner.gradient(batch)["grad_norm"]
    gradients = {name: (box(weight), local(weight.grad).numpy().copy()) for name, weight in parameters.items()}
    learner.update(LEARNING_RATE)
    updates = {name: (box(weight), (local(weight) - before[name]).numpy()) for name, weight in parameters.items()}
    return Step(gradients, updates, grad_norm)


def step_short_of_memory(learner, batch, context=1):
    """A branch at a time, with every layer recomputed, and the MLP in tiles."""
    layers, budget = learner.policy.layers, learner.microbatches.budget
    layers.tile, learner.microbatches.budget = 20 // context, replace(budget, tokens=1)
    made = step(learner, batch)
    assert layers.can_tile
    assert layers.checkpointing == Checkpointing(len(layers.modules), tiled=True)
    learner.microbatches.budget = budget
    return made


def write(learner, folder):
    probe = learner.snapshot()
    assert learner.write(folder) is None
    return probe


def joined(by_rank, like):
    wholes = {name: torch.full(piece.shape, torch.nan) for name, (_, piece) in like.items()}
    for pieces in by_rank:
        for name, (place, piece) in pieces.items():
            if piece.size:
                place.of(wholes[name]).copy_(torch.from_numpy(piece))
    return wholes


def assert_same_step(by_rank, expected):
    found, wanted = (joined([each.gradients for each in steps], expected.gradients) for steps in (by_rank, [expected]))
    assert_same_gradients(found, wanted)
    found, wanted = (joined([each.updates for each in steps], expected.updates) for steps in (by_rank, [expected]))
    found, wanted = (parameters_to_vector(updates.values()) for updates in (found, wanted))
    assert (found - wanted).norm() < 1e-4 * wanted.norm()
    assert [each.grad_norm for each in by_rank] == pytest.approx([expected.grad_norm] * len(by_rank), rel=1e-4)


def two_steps(ranks, settings, start, end, resumed):
    """A step from `start` that is written to `end`, and a step from `resumed`."""
    learner, experts = new_learner(settings, ranks, str(start)), settings.train.expert_parallel
    assert learner.policy.scorer.context.size == settings.train.context_parallel
    meshes = {(".experts." in name, weight.device_mesh.shape) for name, weight in learner.policy.parameters.items()}
    assert meshes == {(False, (RANKS,)), (True, (RANKS // experts, experts) if experts > 1 else (RANKS,))}
    first = step_short_of_memory(learner, BRANCHES, settings.train.context_parallel)
    probe = write(learner, end)
    learner.restore(str(resumed))
    return first, probe, step(learner, ONE_BRANCH)


def served_tensors(folder):
    files = [*Path(folder).glob("*.safetensors"), *Path(folder).glob("canary/*.safetensors")]
    return {(file.parent != folder, key): tensor for file in files for key, tensor in load_file(file).items()}


def assert_like_one_rank(on_ranks, settings, mixes, home, one_rank_settings=None):
    """Each mix resumes the checkpoint of the mix before it, and one rank resumes that of the last."""
    alone = new_learner(one_rank_settings or settings, CPU)
    step(alone, BRANCHES)  # so that the adapter is not zero, and the optimizer has moments
    write(alone, home / "start")
    first = step(alone, BRANCHES)
    probe = write(alone, home / "one")
    second = step(alone, ONE_BRANCH)

    previous = home / "one"
    for experts, context in mixes:
        mixed = with_train(settings, expert_parallel=experts, context_parallel=context)
        folder = home / f"{experts}-{context}"
        firsts, probes, seconds = zip(*on_ranks(two_steps, mixed, home / "start", folder, previous), strict=True)
        assert_same_step(firsts, first)
        assert_same_step(seconds, second)
        for logprobs in ("logprobs", "base_logprobs", "canary_logprobs"):
            assert getattr(probes[0], logprobs) == pytest.approx(getattr(probe, logprobs), abs=1e-4)
        torch.testing.assert_close(served_tensors(folder), served_tensors(home / "one"), atol=1e-4, rtol=0)
        previous = folder
    alone.restore(str(previous))
    assert_same_step([step(alone, ONE_BRANCH)], second)


def settings_for(model, home, **train):
    return Settings(model=model, home=home, train=train)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full_weights"])
@pytest.mark.parametrize("family", ["qwen3_moe", "minimax_m2"])
def test_every_mix_has_the_gradient_and_export_of_one_rank_and_resumes_another_mix(on_ranks, tmp_path, family, rank):
    model = save_byte_model(tmp_path / "model", family, num_hidden_layers=1)  # the tests below have two
    assert_like_one_rank(on_ranks, settings_for(model, tmp_path, lora_rank=rank), MIXES, tmp_path)


@pytest.mark.parametrize(
    ("family", "config", "kind", "rank", "mixes"),
    [
        pytest.param("minimax_m2", {"num_local_experts": 6}, "fp8", 0, [(1, 1), (2, 1)], id="fp8_and_uneven_experts"),
        pytest.param("qwen3_moe", {"num_experts": 2}, "fp8", 4, [(2, 2)], id="fp8_and_ranks_without_experts"),
        pytest.param("gpt_oss", GPT_OSS, "mxfp4", 0, [(2, 1)], id="mxfp4"),
    ],
)
def test_shards_that_cut_a_quantized_checkpoints_blocks_train_as_its_dequantized_model(
    on_ranks, tmp_path, family, config, kind, rank, mixes
):
    model = save_byte_model(tmp_path / "model", family, **config)
    twin = settings_for(quantize(model, kind), tmp_path, lora_rank=rank)
    assert_like_one_rank(on_ranks, settings_for(model, tmp_path, lora_rank=rank), mixes, tmp_path, twin)


def test_a_mixture_in_a_wrapper_trains_sharded_with_a_draft_and_its_base_as_reference(on_ranks, tmp_path):
    model, draft = save_published(tmp_path / "model", "qwen3_5_moe"), save_byte_model(tmp_path / "draft", "qwen3")
    settings = settings_for(model, tmp_path, lora_rank=0, kl_weight=0.5, draft_model=draft)
    assert_like_one_rank(on_ranks, settings, [(2, 1)], tmp_path)


def step_on_two_experts(ranks, settings):
    """Replayed routes send every token to the first two experts, so the other ranks of the group get none."""
    routes = np.tile(np.array([1, 0], np.int16), (BRANCHES.forest.tokens, 2, 1))
    batch = replace(BRANCHES, forest=replace(BRANCHES.forest, routes=routes))
    return step_short_of_memory(new_learner(settings, ranks), batch, settings.train.context_parallel)


def test_ranks_whose_experts_get_no_token_stay_in_step(on_ranks, tmp_path):
    settings = settings_for(save_byte_model(tmp_path / "model", "minimax_m2"), tmp_path, lora_rank=0)
    expected = step_on_two_experts(CPU, settings).gradients
    found = on_ranks(step_on_two_experts, with_train(settings, expert_parallel=4, context_parallel=2))
    gradients = joined([each.gradients for each in found], expected)
    assert_same_gradients(gradients, joined([expected], expected))
    assert gradients["model.layers.0.mlp.experts.down_proj"].flatten(1).any(1).tolist() == [True, True, False, False]


def traced_only(function, *, dynamic=None, compile=torch.compile, **_options):
    """The exchange meets the compiler where graphs are traced and cut. Building kernels would take minutes a rank."""
    return compile(function, dynamic=dynamic, backend="aot_eager")


def grad_norm(ranks, settings):
    with patch.object(torch, "compile", traced_only):
        learner = new_learner(settings, ranks)
    assert learner.policy.layers.is_compiled == (settings.train.compile is True)
    return step_short_of_memory(learner, BRANCHES).grad_norm


@pytest.mark.parametrize(
    ("train", "tolerance"),
    [
        pytest.param({"lora_rank": 4, "dtype": "bfloat16"}, 0.05, id="bfloat16_lora"),
        pytest.param({"lora_rank": 0, "dtype": "bfloat16"}, 0.05, id="bfloat16_full_weights"),
        pytest.param({"lora_rank": 4, "compile": True}, 1e-4, id="compiled"),
    ],
)
def test_expert_parallelism_works_with_what_a_gpu_uses(on_ranks, tmp_path, train, tolerance):
    plain = settings_for(save_byte_model(tmp_path / "model", "qwen3_moe"), tmp_path, lora_rank=train["lora_rank"])
    expected = grad_norm(CPU, plain)
    found = on_ranks(grad_norm, with_train(plain, expert_parallel=2, **train))
    assert found == pytest.approx([expected] * RANKS, rel=tolerance)
