import inspect
import logging
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.models.qwen3_next import modeling_qwen3_next

from forgeway.trainer import tree_logprobs
from forgeway.trainer.tree import Forest, Scorer, linear_head
from forgeway.trainer.tree.attention import recurrent, segments
from tests.support.fast_paths import forget_checks
from tests.support.forests import assert_exact, plain_logprobs, random_pairs
from tests.support.tiny_models import FAMILIES, tiny_model


def in_parts(model, pairs, max_tokens, ranks=1):
    scorer = Scorer(model)
    parts = [part for rank in scorer.plan(Forest.from_pairs(pairs), max_tokens, ranks) for part in rank if part.keys]
    assert len(parts) > 1
    found = {}
    for part in parts:
        found.update(zip(part.keys, scorer.score(part).logprobs.split(part.lengths), strict=True))
    return [found[str(index)] for index in range(len(pairs))]


def with_lora(model, targets="all-linear"):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_unmerged_gradients_on_a_tree_whole_and_split(family):
    model = tiny_model(family).train()
    pairs = random_pairs(len(family))
    assert Scorer(model).layout == "tree", Scorer(model).reason
    assert_exact(model, pairs, tree_logprobs(model, pairs))
    assert_exact(model, pairs, in_parts(model, pairs, max_tokens=25))


@pytest.mark.parametrize("seed", range(12))
def test_random_forests_have_unmerged_gradients(seed):
    model = tiny_model(["llama", "mistral"][seed % 2], seed)
    pairs = random_pairs(seed, count=1 + seed, longest_piece=[2, 9, 30][seed % 3], vocabulary=[3, 128][seed % 4 > 1])
    assert_exact(model, pairs, tree_logprobs(model, pairs))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_segments_longer_than_a_block_and_logits_in_several_chunks_are_exact(family, monkeypatch):
    monkeypatch.setattr(segments, "BLOCK", 4)
    monkeypatch.setattr(segments, "SHORT_TILE", 16)
    monkeypatch.setattr(linear_head, "CPU_CHUNK", 7)
    model, pairs = tiny_model(family), random_pairs(3, longest_piece=20)
    assert_exact(model, pairs, tree_logprobs(model, pairs))


def test_branches_longer_than_the_kernels_blocks_are_exact():
    model, pairs = tiny_model(num_hidden_layers=1, head_dim=32), random_pairs(2, count=4, longest_piece=1000)
    assert Forest.from_pairs(pairs).longest > 600
    assert_exact(model, pairs, tree_logprobs(model, pairs))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_trees_are_exact_without_torchs_private_kernel(family, monkeypatch):
    monkeypatch.setattr(segments, "flash_works", lambda: False)
    monkeypatch.setattr(segments, "FlashKernel", None)
    model, pairs = tiny_model(family), random_pairs(1)
    assert Scorer(model).layout == "tree"
    assert_exact(model, pairs, tree_logprobs(model, pairs))


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]])
def test_lora_has_unmerged_gradients(targets, monkeypatch):
    monkeypatch.setattr(linear_head, "CPU_CHUNK", 7)
    model, pairs = with_lora(tiny_model("granite"), targets), random_pairs(4)
    assert Scorer(model).layout == "tree"
    assert_exact(model, pairs, tree_logprobs(model, pairs))


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("mistral", "plain"),
        ("mistral", "reentrant"),
        ("mistral", "torch"),
        ("mistral", "lora"),
        ("qwen3_next", "plain"),
    ],
)
def test_checkpointed_layers_are_recomputed_on_their_own_forest_after_other_forwards(family, how):
    model, pairs = tiny_model(family).train(), random_pairs(5)
    if how == "torch":
        for index, layer in enumerate(model.model.layers):
            model.model.layers[index] = checkpoint_wrapper(layer)
    else:
        model.activation_checkpointing_enable({"use_reentrant": how == "reentrant"})
    if how == "lora":
        model = with_lora(model)
    mixed = tree_logprobs(model, pairs[:4]) + plain_logprobs(model, pairs[4:5]) + tree_logprobs(model, pairs[5:])
    assert_exact(model, pairs, mixed)


def test_a_recurrent_model_that_cannot_fork_falls_back_to_exact_rows_and_says_so(caplog):
    model = tiny_model("lfm2", layer_types=["conv", "full_attention"])
    pairs = random_pairs(6)
    with caplog.at_level(logging.WARNING):
        assert_exact(model, pairs, tree_logprobs(model, pairs))
        assert_exact(model, pairs, in_parts(model, pairs, max_tokens=60, ranks=2))
    assert Scorer(model).layout == "rows"
    assert caplog.text.count("Lfm2ForCausalLM runs on plain rows, one per branch, because it has recurrent") == 1


def test_a_leak_between_branches_is_found_even_where_rounding_would_hide_it(monkeypatch):
    model = tiny_model("qwen3_next", initializer_range=0.002).bfloat16()
    assert any(recurrent.can_fork(module) for module in model.modules())
    monkeypatch.setattr(recurrent, "can_fork", lambda module: False)
    assert Scorer(model).layout == "rows"


@pytest.mark.parametrize("seed", range(4))
def test_recurrent_segments_of_any_lengths_are_exact_in_padded_batches(seed, monkeypatch):
    monkeypatch.setattr(recurrent, "PADDING_ALLOWANCE", [0, 512][seed % 2])
    # The rounding of transformers' chunked rule grows with its chunks. At its own 64 it is 1e-4, with no tree at all.
    padded = recurrent._run_padded
    monkeypatch.setattr(recurrent, "_run_padded", lambda rule, *inputs: padded(partial(rule, chunk_size=16), *inputs))
    forget_checks()
    model, pairs = tiny_model("qwen3_next", seed), random_pairs(seed, count=10, longest_piece=[2, 80][seed // 2])
    assert Scorer(model).layout == "tree"
    logprobs = tree_logprobs(model, pairs)
    forget_checks()
    # The reference is the recurrence itself, token by token.
    stepwise = inspect.unwrap(modeling_qwen3_next.torch_recurrent_gated_delta_rule)
    monkeypatch.setattr(modeling_qwen3_next, recurrent.DELTA_RULE, stepwise)
    assert_exact(model, pairs, logprobs)
