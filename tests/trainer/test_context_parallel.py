"""Context parallelism on four real gloo ranks, against one rank. The ranks start once, and each test gives them work."""

import os
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from transformers import AutoTokenizer

from forgeway.errors import ForgewayError
from forgeway.settings import RewardSettings
from forgeway.trainer.learner import Learner
from forgeway.trainer.model.layers import Checkpointing, Layers
from forgeway.trainer.ranks import Ranks
from forgeway.trainer.step.batch import TrainBatch
from forgeway.trainer.tree import Forest, Scorer
from forgeway.trainer.tree.attention.flex import FlexAttention
from forgeway.trainer.tree.attention.paths import FlashAttention3, PathAttention
from forgeway.trainer.tree.context_parallel import ContextGroup
from forgeway.up.ports import free_port
from tests.support.fast_paths import flash_attention_3_stand_in, using_backends
from tests.support.forests import assert_same_gradients, gradients, plain_logprobs, random_pairs
from tests.support.schemas import schema_call, schema_group
from tests.support.tiny_models import tiny_model
from tests.support.training import CPU, random_group, rank_processes, save_byte_model, with_train

RANKS = 4
LONG_ROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
    "original_max_position_embeddings": 32,
}
PAIRS = [
    random_pairs(3),
    [([1], [2])],  # one token, so that every rank but the first has none
    [([3] * 31, [4, 5, 6]), ([3] * 20, [7])],  # only the last token is past LongRoPE's switch
]
GROUPS = [random_group(0, episodes=5, turns=3), random_group(1, episodes=2, turns=1)]

_joined = []


def join(rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    _joined.append(Ranks.join())


def with_ranks(work, *args):
    return work(_joined[0], *args)


@pytest.fixture(scope="module")
def on_ranks():
    """Runs `work(ranks, *args)` on each rank. Each job makes a collective, so no process can take two."""
    with rank_processes(RANKS) as processes:
        list(processes.map(join, range(RANKS), [free_port()] * RANKS))

        def run(work, *args):
            return [job.result(300) for job in [processes.submit(with_ranks, work, *args) for _ in range(RANKS)]]

        yield run


def compare_with_plain_forwards(_ranks, size, family, config, backend):
    model, context = tiny_model(family, **config), ContextGroup.join(size, RANKS)
    with flash_attention_3_stand_in(), using_backends(backend) if backend else nullcontext():
        scorer = Scorer(model)
        scorer.share_among(context)
        for pairs in PAIRS:
            found = {}
            for part in scorer.plan(Forest.from_pairs(pairs), ranks=size)[context.rank]:
                found.update(zip(part.keys, scorer.score(part).logprobs.split(part.lengths), strict=True))
            logprobs = [found[str(index)] for index in range(len(pairs))]
            summed = gradients(model, logprobs)
            for name, weight in model.named_parameters():
                dist.all_reduce(summed.setdefault(name, torch.zeros_like(weight)), group=context.group)
            expected = plain_logprobs(model, pairs)
            torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
            assert_same_gradients(summed, gradients(model, expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "family", "config", "backend"),
    [
        pytest.param(2, "qwen3", {}, None, id="a_key_head_for_each_rank"),
        pytest.param(4, "minimax_m2", {}, None, id="fewer_key_heads_than_ranks"),
        pytest.param(2, "qwen3", {"num_attention_heads": 6, "num_key_value_heads": 3}, None, id="odd_key_heads"),
        pytest.param(4, "gemma2", {}, None, id="windows_and_soft_caps"),
        pytest.param(2, "gpt_oss", {}, None, id="sinks"),
        pytest.param(4, "phi3", LONG_ROPE, None, id="long_rope"),
        pytest.param(4, "gpt_oss", {}, FlexAttention, id="flex_attention"),
        pytest.param(4, "llama", {}, PathAttention, id="causal_kernels"),
        pytest.param(2, "llama", {}, FlashAttention3, id="flash_attention"),
    ],
)
def test_ranks_that_share_a_forest_have_the_gradients_of_plain_forwards(on_ranks, size, family, config, backend):
    on_ranks(compare_with_plain_forwards, size, family, config, backend)


def batches(model, *, routed):
    """The first has calls under JSON schemas too, one of which breaks its own."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    under_schemas = schema_group(tokenizer)
    under_schemas.episodes[0].calls.append(schema_call(tokenizer, "broken", ["cat"], '"cow"'))
    first = TrainBatch.from_groups([*GROUPS, under_schemas], RewardSettings())
    if routed:
        routes = np.random.default_rng(0).random((first.forest.tokens, 2, 4)).argsort()[..., :2].astype(np.int16)
        first = replace(first, forest=replace(first.forest, routes=routes))
    return first, TrainBatch.supervised(GROUPS[0].episodes[0].calls)  # one branch, which leaves a context group empty


def train_on_batches(ranks, settings, budget):
    """The probe, and each batch's metrics and gradients. The weights stay as they are."""
    learner = Learner(settings, ranks)
    assert learner.policy.layers.is_compiled == (settings.train.compile is True)
    learner.policy.layers.tile = 4
    learner.microbatches.budget = replace(learner.microbatches.budget, tokens=budget, host_bytes=1e9)
    trained = {f"policy.{name}": weight for name, weight in learner.policy.parameters.items()}
    for name, weight in trained.items():
        if "lora_B" in name:  # or the first matrices would have no gradient, and the policy would equal its reference
            weight.detach().fill_(0.05)
    if learner.draft:
        trained |= {f"draft.{name}": weight for name, weight in learner.draft.model.parameters.items()}
    results, graphs = [], set()
    for batch in batches(settings.model, routed=learner.policy.replay is not None):
        metrics = {"held_out_loss": learner.loss(batch)} | learner.gradient(batch)
        graphs.add(counters["stats"]["unique_graphs"])
        whole = {name: w.grad.full_tensor() if ranks.size > 1 else w.grad.clone() for name, w in trained.items()}
        results.append((metrics, whole))
    assert len(graphs) == 1
    return learner.snapshot().logprobs, results


def assert_trains_as_one_rank(on_ranks, settings, budget):
    alone = with_train(settings, context_parallel=1, compile=False)
    expected_probe, expected = train_on_batches(CPU, alone, 10_000)
    probe, found = on_ranks(train_on_batches, settings, budget)[-1]
    assert probe == pytest.approx(expected_probe, abs=1e-4)
    for (metrics, whole), (expected_metrics, expected_whole) in zip(found, expected, strict=True):
        assert_same_gradients(whole, expected_whole)
        unsplit = budget > 1000 and settings.train.context_parallel == RANKS
        for name in ("seconds",) if unsplit else ("seconds", "tokens", "tree_ratio"):
            del metrics[name], expected_metrics[name]
        assert metrics == pytest.approx(expected_metrics, rel=1e-4, abs=1e-6)


@pytest.mark.slow
def test_a_step_with_a_draft_and_a_teacher_has_the_gradients_and_metrics_of_one_rank(on_ranks, tiny_settings, tmp_path):
    other = save_byte_model(tmp_path / "other", "qwen3")
    train = {"lora_rank": 0, "draft_model": other, "reference_model": other, "kl_weight": 0.5}
    assert_trains_as_one_rank(on_ranks, with_train(tiny_settings, context_parallel=4, **train), 10_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "budget"), [("llama", 12), ("qwen3_moe", 1)], ids=["recomputed", "tiled_with_routes"]
)
def test_two_groups_that_save_memory_have_the_gradients_of_one_rank(on_ranks, tiny_settings, tmp_path, family, budget):
    settings = tiny_settings.model_copy(update={"model": save_byte_model(tmp_path / "model", family)})
    assert_trains_as_one_rank(on_ranks, with_train(settings, context_parallel=2, kl_weight=0.5), budget)


@pytest.mark.slow
def test_a_teacher_that_cannot_share_its_tokens_scores_whole_calls(on_ranks, tiny_settings, tmp_path):
    teacher = save_byte_model(tmp_path / "teacher", "qwen3", num_attention_heads=3, num_key_value_heads=3)
    train = {"context_parallel": 2, "reference_model": teacher, "kl_weight": 0.5}
    assert_trains_as_one_rank(on_ranks, with_train(tiny_settings, **train), 10_000)


@pytest.mark.slow
def test_compiled_layers_share_tokens_without_compiling_again(on_ranks, tiny_settings):
    assert_trains_as_one_rank(on_ranks, with_train(tiny_settings, context_parallel=2, compile=True), 12)


def plan_a_long_call(ranks, settings):
    """Under a budget of 100 tokens: how a call of 400 is run, and how many tokens reach the MLP on this rank."""
    learner, widths = Learner(settings, ranks), set()
    learner.microbatches.budget = replace(learner.microbatches.budget, tokens=100)
    learner.policy.layers.modules[0].mlp.register_forward_pre_hook(lambda _, args: widths.add(args[0].shape[1]))
    forest = Forest.from_pairs([([5] * 300, [6] * 101)])
    learner.gradient(TrainBatch(forest, {"0": 1.0}))
    return learner.policy.layers.checkpointing, widths


@pytest.mark.slow
def test_a_call_that_does_not_fit_one_rank_fits_a_context_group(on_ranks, tiny_settings):
    alone, _ = plan_a_long_call(CPU, tiny_settings)
    assert alone.tiled, "it must take every way of saving memory"
    shared = on_ranks(plan_a_long_call, with_train(tiny_settings, context_parallel=4))
    assert shared == [(Checkpointing(), {101})] * RANKS


def test_a_size_that_does_not_divide_the_ranks_is_refused_before_the_model_is_loaded(tiny_settings):
    with pytest.raises(ForgewayError, match=r"context_parallel is 2, .* number of ranks, 1; .*--nproc-per-node 2"):
        Learner(with_train(tiny_settings, context_parallel=2), CPU, load=None)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("llama", "heads do not divide by 3; set train.context_parallel to one of 1, 2, 4"),
        ("qwen3_next", "has recurrent layers.*set train.context_parallel to 1"),
        ("bloom", "runs on plain rows.*set train.context_parallel to 1"),
    ],
    ids=["heads", "recurrent", "rows"],
)
def test_a_model_that_cannot_share_its_tokens_is_refused_with_the_cause_and_the_fix(family, message):
    with pytest.raises(ValueError, match=message):
        Scorer(tiny_model(family)).share_among(ContextGroup(size=3))


def test_every_rank_runs_as_many_layers_and_tiles_as_the_one_with_the_most_tokens(tiny_settings):
    """Expert parallelism makes collectives in each call of an MLP."""
    learner = Learner(tiny_settings, CPU)
    learner.policy.layers.tile = 4
    forest = Forest.from_pairs([([5] * 60, [6]), ([7] * 9, [8])])
    plan = replace(learner.microbatches.budget, tokens=12).plan(learner.policy.scorer, forest, ranks=3)
    assert [[part.forest.tokens for part in own] for own in plan.parts] == [[60], [9], [0]]
    calls = []
    for rank in range(3):
        with (
            patch.object(learner.microbatches, "_ranks", replace(CPU, rank=rank, size=3)),
            patch.object(Layers, "_run_block", autospec=True, side_effect=Layers._run_block) as run_mlp,
        ):
            learner.microbatches._run_plan(TrainBatch(forest, {"0": 1.0, "1": 1.0}), plan, None)
        calls.append(run_mlp.call_count)
    assert calls[0] == calls[1] == calls[2] >= 2 * 15
