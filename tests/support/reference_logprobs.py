"""What transformers says of a tiny checkpoint, to hold a real engine's replies against."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from forgeway.types import Probe


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def prompt_of(length, seed):
    return random.Random(seed).choices(range(1000, 40000), k=length)


@torch.no_grad()
def logprobs_of(model, prompt, ids, temperature=1.0):
    logits = model(torch.tensor([prompt + ids]), logits_to_keep=len(ids) + 1).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), ids].tolist()


def probe_of(model, base):
    first, *rest = ids = prompt_of(32, "probe")
    return Probe(ids=ids, logprobs=logprobs_of(model, [first], rest), base_logprobs=logprobs_of(base, [first], rest))


def assert_true_to_its_spans(models, prompt, reply, temperature):
    """`models` has each version's model."""
    assert 0 < len(reply.ids) == sum(end - start for _, start, end in reply.spans) and not reply.chunks[-1].suspect
    for version, start, end in reply.spans:
        expected = logprobs_of(models[version], prompt + reply.ids[:start], reply.ids[start:end], temperature)
        assert reply.logprobs[start:end] == pytest.approx(expected, abs=1e-3)
