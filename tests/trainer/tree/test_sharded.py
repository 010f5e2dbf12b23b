from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard

from forgeway.trainer.tree import Forest, Scorer
from tests.support.forests import assert_same_gradients, plain_logprobs, random_pairs
from tests.support.tiny_models import tiny_model
from tests.support.training import rank_processes

CASES = [
    ("qwen3", {}, False, "tree"),
    ("gemma2", {}, True, "tree"),
    ("qwen3_next", {}, False, "tree"),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}, True, "rows"),
    ("doge", {}, False, "rows"),  # raises inside a layer during the self-check
]


def build(family, config, lora):
    model = tiny_model(family, **config).train()
    model.activation_checkpointing_enable()
    layers = list(model.model.layers)
    if lora:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    return model, layers


def compare_on_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    for family, config, lora, layout in CASES:
        (whole, _), (sharded, layers) = build(family, config, lora), build(family, config, lora)
        for module in [*layers, sharded]:
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)), reshard_after_forward=True)
        scorer = Scorer(sharded)
        assert scorer.layout == layout, scorer.reason
        batches = [random_pairs(3), [([1, 2, 3], [4, 5])]]  # the second leaves a rank empty
        for pairs in batches:
            for part in scorer.plan(Forest.from_pairs(pairs), max_tokens=30, ranks=2)[rank]:
                (2 * scorer.score(part).logprobs.sum()).backward()  # FSDP averages over ranks
            torch.cat(plain_logprobs(whole, pairs)).sum().backward()
        assert_same_gradients(
            {name: w.grad.full_tensor() for name, w in sharded.named_parameters() if w.grad is not None},
            {name: w.grad for name, w in whole.named_parameters() if w.grad is not None},
        )
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_sharded_ranks_have_the_unmerged_gradients_of_one(tmp_path):
    with rank_processes(2) as ranks:
        list(ranks.map(compare_on_rank, range(2), [tmp_path / "store"] * 2))
