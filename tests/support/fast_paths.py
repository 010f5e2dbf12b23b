"""Running the GPU's attention backends on a CPU, and comparing the tuned trainer with plain transformers."""

import sys
import warnings
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.bias import causal_lower_right
from transformers import AutoModelForCausalLM

from forgeway.settings import Settings
from forgeway.trainer.learner import Learner
from forgeway.trainer.ranks import Ranks
from forgeway.trainer.step.batch import TrainBatch
from forgeway.trainer.tree import Forest, linear_head
from forgeway.trainer.tree.attention import SegmentAttention, choice, flex, recurrent
from tests.support.forests import plain_logprobs
from tests.support.training import save_byte_model


def forget_checks():
    for verdicts in (choice.checked_backends, linear_head.fastest, recurrent._checked_rule, recurrent._replacements):
        verdicts.cache_clear()


def dense_flex_attention(q, k, v, *, score_mod, block_mask, scale, **_):
    """What FlexAttention computes. Torch's own unfused version takes seconds to trace each call."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    tokens, scores = torch.arange(q.shape[2]), q @ k.mT * scale
    scores = score_mod(scores, 0, 0, 0, 0) if score_mod else scores
    scores = scores.masked_fill(~block_mask.mask_mod(0, 0, tokens[:, None], tokens), -torch.inf)
    return scores.softmax(-1) @ v, torch_flex.AuxOutput(lse=scores.logsumexp(-1))


@contextmanager
def using_backends(*backends, on_every_forest=True, flex_kernel=dense_flex_attention):
    """The CPU prefers these to its own. FlexAttention's fused backward needs a GPU, so `flex_kernel` stands in."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without")
        stack.enter_context(patch.dict(choice.BACKENDS, cpu=[*backends, SegmentAttention]))
        stack.enter_context(patch.object(flex, "_kernel", lambda: flex_kernel))
        stack.enter_context(patch.object(torch_flex, "_validate_device", lambda *_: None))
        for backend in backends if on_every_forest else ():
            stack.enter_context(patch.object(backend, "suits", staticmethod(lambda shape: True)))
        forget_checks()
        stack.callback(forget_checks)
        yield


@contextmanager
def flash_attention_3_stand_in():
    """A module with FlashAttention 3's interface, in plain torch: its causal mask is aligned at the last query."""

    def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal):
        assert causal and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
        assert (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (max_seqlen_q, max_seqlen_k)
        outputs = []
        for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
            row = [tensor[slice(*at)].transpose(0, 1)[None] for tensor, at in ((q, queries), (k, keys), (v, keys))]
            mask = causal_lower_right(row[0].shape[2], row[1].shape[2])._materialize(q.device)
            out = torch.nn.functional.scaled_dot_product_attention(*row, mask, scale=softmax_scale, enable_gqa=True)
            outputs.append(out[0].transpose(0, 1))
        return torch.cat(outputs)

    module = ModuleType("flash_attn_interface")
    module.__spec__, module.flash_attn_varlen_func = ModuleSpec(module.__name__, None), flash_attn_varlen_func
    sys.modules[module.__name__] = module
    try:
        yield
    finally:
        del sys.modules[module.__name__]


def tuned_learner(folder, family="llama", device="cpu", config=None, **train):
    """A learner on a tiny model. Its adapter is not zero, as after some training."""
    model = save_byte_model(folder / "model", family, **config or {})
    settings = Settings(model=model, home=folder, train={"lora_rank": 4} | train)
    learner = Learner(settings, Ranks(torch.device(device)))
    generator = torch.Generator().manual_seed(0)
    for name, weight in learner.policy.parameters.items():
        if "lora_B" in name:
            weight.detach().copy_(torch.randn(weight.shape, generator=generator) * 0.02)
    return learner


def tuned_gradients(learner, pairs):
    """Of a loss in which the pairs count for 1 and -1 in turn."""
    forest = Forest.from_pairs(pairs)
    learner.gradient(TrainBatch(forest, {key: (-1.0) ** int(key) for key in forest.keys}))
    return {name: weight.grad.clone() for name, weight in learner.policy.parameters.items() if weight.grad is not None}


def plain_gradients(learner, pairs, dtype):
    """The same, from transformers and PEFT as they come, with one forward for each pair."""
    settings, trained = learner._settings, learner.policy.parameters
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype, attn_implementation="eager")
    if rank := settings.train.lora_rank:
        targets = learner.policy.module.peft_config["default"].target_modules
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets))
        model.load_state_dict(trained, strict=False)
    model.to(next(iter(trained.values())).device)
    factors = merge_expert_adapter(model, trained, scale=2)
    with recurrent.plain_delta_rule(model):
        sum(-((-1) ** index) * one.sum() for index, one in enumerate(plain_logprobs(model, pairs))).backward()
    weights = dict(model.named_parameters()) | factors
    return {name: weight.grad.float() for name, weight in weights.items() if weight.grad is not None}


def merge_expert_adapter(model, trained, scale):
    """Adds each expert's whole update to its weight, as PEFT would. Returns the copies of the factors that it used."""
    factors = {name: weight.detach().clone().requires_grad_() for name, weight in trained.items() if "_lora_" in name}
    for name in [name.removesuffix("_lora_A") for name in factors if name.endswith("_lora_A")]:
        owner, _, projection = name.rpartition(".")
        experts = model.get_submodule(owner)
        update = scale * factors[f"{name}_lora_B"] @ factors[f"{name}_lora_A"]
        weight = experts._parameters.pop(projection)
        setattr(experts, projection, weight + (update.mT if experts.is_transposed else update).to(weight.dtype))
    return factors


def bf16_errors(learner, *batches):
    """How far the tuned bfloat16 gradients, and the plain ones, are from the FP32 gradients, as shares of their size.

    In a mixture of experts, either error is mostly that of the few tokens which rounding sends to another expert. That
    is chance, which takes several batches to even out.
    """

    def flat(gradients):
        return torch.cat([gradients[name].flatten() for name in sorted(gradients)])

    tuned = torch.cat([flat(tuned_gradients(learner, pairs)) for pairs in batches])
    plain, exact = (
        torch.cat([flat(plain_gradients(learner, pairs, dtype)) for pairs in batches])
        for dtype in (torch.bfloat16, torch.float32)
    )
    return [((found - exact).norm() / exact.norm()).item() for found in (tuned, plain)]
