"""Routes for tests, and a plain model that follows them without any of Forgeway's code."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from forgeway.mixture.npy import write_routes
from forgeway.types import Call, Routes
from tests.support.training import save_byte_model


def as_routes(start, experts):
    return Routes(start, start + len(experts), write_routes(np.asarray(experts)))


def made_up_routes(ids, layers=2, experts=4, top_k=2):
    """Random ones that depend only on the tokens so far, so that calls agree on those that they share."""
    rows = [
        np.random.default_rng(ids[: at + 1]).random((layers, experts)).argsort()[:, :top_k] for at in range(len(ids))
    ]
    return np.array(rows, np.uint8 if experts <= 256 else np.uint16).reshape(-1, layers, top_k)


def routed_calls(pairs, routes_of=made_up_routes):
    return [
        Call(
            id=str(index),
            new_ids=prompt,
            completion_ids=completion,
            logprobs=[],
            routes=as_routes(0, routes_of([*prompt, *completion[:-1]])),
        )
        for index, (prompt, completion) in enumerate(pairs)
    ]


def with_routes(group):
    """A `random_group` whose calls have made-up routes for their new tokens, as a gateway would store them."""
    episodes = []
    for episode in group.episodes:
        held, calls = [], []
        for call in episode.calls:
            held, start = held[: call.base_tokens] + call.new_ids + call.completion_ids, max(call.base_tokens - 1, 0)
            calls.append(replace(call, routes=as_routes(start, made_up_routes(held[:-1])[start:])))
        episodes.append(replace(episode, calls=calls))
    return replace(group, episodes=episodes)


@contextmanager
def following(model, routes, weigh):
    """Each router's output is replaced by `routes`, with the weights `weigh(router, logits, experts)`."""

    def hook(layer):
        def replaced(router, _args, output):
            experts = torch.from_numpy(routes[:, layer].astype(np.int64))
            return output[0], weigh(router, output[0], experts), experts

        return replaced

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if type(module).__name__.endswith("Router"):
                layer = int(name.split("layers.")[1].split(".")[0])
                hooks.enter_context(module.register_forward_hook(hook(layer)))
        yield


def followed_logprobs(model, pairs, routes_of, weigh):
    """One ordinary forward for each pair."""
    found = []
    for prompt, completion in pairs:
        ids = [*prompt, *completion[:-1]]
        with following(model, routes_of(ids), weigh):
            logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, len(prompt) - 1 :]
        found.append(logits.log_softmax(-1)[range(len(completion)), completion])
    return found


def softmax_weights(_router, logits, experts):
    return logits.softmax(-1).gather(-1, experts)


def save_near_ties(folder, nudge):
    """A qwen3_moe whose 8 experts come in twins, with logits a factor of `1 + nudge` apart. A token takes 3 of them.

    Models with opposite nudges differ as little as rounding makes them, but each takes the other twin in third place.
    """
    shape = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}  # for vLLM
    experts = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
    save_byte_model(folder, "qwen3_moe", **shape, **experts)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.model.layers:
        weight = layer.mlp.gate.weight.detach()
        weight[1::2] = weight[::2] * (1 + nudge)
    model.save_pretrained(folder)
    return str(folder)
