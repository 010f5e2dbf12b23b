"""The trainer follows a forest's routes, and weighs those experts as each family's own router would."""

import logging
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from forgeway.errors import ForgewayError
from forgeway.trainer.experts.replay import start_replay
from forgeway.trainer.model.reference import Reference
from forgeway.trainer.step.batch import StepFailed, TrainBatch
from forgeway.trainer.tree import Forest, Scorer
from forgeway.types import Call
from tests.support.fast_paths import tuned_learner
from tests.support.forests import assert_same_gradients, gradients, plain_logprobs, random_pairs
from tests.support.routes import as_routes, followed_logprobs, made_up_routes, routed_calls, softmax_weights
from tests.support.tiny_models import tiny_model

PAIRS = random_pairs(3, count=5)
FOREST = Forest.from_calls(routed_calls(PAIRS))


def normalized(weights):
    return weights / weights.sum(-1, keepdim=True)


def softmax_of_chosen(_router, logits, experts):
    return logits.gather(-1, experts).softmax(-1)


def sigmoid_weights(router, logits, experts):
    return normalized(logits.gather(-1, experts).sigmoid()) * getattr(router, "routed_scaling_factor", 1)


def gemma_weights(router, probabilities, experts):
    return normalized(probabilities.gather(-1, experts)) * router.per_expert_scale[experts]


LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
FINE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = {**FINE, "shared_expert_intermediate_size": 16}
GROUPS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 4, "topk_group": 1}
GROUPS |= {"first_k_dense_replace": 1}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
GEMMA = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA |= {"hidden_size_per_layer_input": 0, "global_head_dim": 8}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
DELTA_NET |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
ROUTERS = [
    ("qwen3_moe", {**FINE, "num_experts": 300, "mlp_only_layers": [0]}, softmax_weights),
    ("minimax_m2", LOCAL, sigmoid_weights),
    ("gpt_oss", LOCAL, softmax_of_chosen),
    ("glm4_moe", GROUPS | {"routed_scaling_factor": 2.5}, sigmoid_weights),
    ("deepseek_v2", GROUPS | LATENT | {"topk_method": "group_limited_greedy"}, softmax_weights),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ("deepseek_v3", GROUPS | LATENT, sigmoid_weights),
            ("gemma4_text", GEMMA, gemma_weights),
            ("granitemoe", LOCAL, softmax_of_chosen),
            ("mixtral", LOCAL, softmax_of_chosen),
            ("olmoe", FINE, softmax_weights),
            ("qwen2_moe", SHARED, softmax_weights),
            ("qwen3_next", SHARED, softmax_of_chosen),
            ("qwen3_5_moe_text", SHARED | DELTA_NET, softmax_of_chosen),
        ]
    ),
]


def by_pair(scorer, forest):
    found = dict(zip(forest.keys, scorer.score(forest).logprobs.split(forest.lengths), strict=True))
    return [found[key] for key in sorted(found, key=int)]


@pytest.mark.parametrize(("family", "config", "weigh"), ROUTERS)
def test_a_tree_with_routes_has_the_gradients_of_plain_forwards_through_those_experts(family, config, weigh):
    model, plain = tiny_model(family, **config), tiny_model(family, **config)
    for each in (model, plain):
        for name, tensor in each.state_dict().items():
            if name.endswith(("e_score_correction_bias", "per_expert_scale")):
                tensor.copy_(torch.linspace(0.1, 0.9, len(tensor)))
    scorer = Scorer(model)
    assert start_replay(model, model.config, scorer, True) and scorer.layout == "tree"
    routes_of = partial(made_up_routes, experts=config.get("num_experts", 8))

    found = by_pair(scorer, Forest.from_calls(routed_calls(PAIRS, routes_of)))
    expected = followed_logprobs(plain, PAIRS, routes_of, weigh)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert_same_gradients(gradients(model, found), gradients(plain, expected))
    own = plain_logprobs(plain, PAIRS)
    assert (torch.cat(own) - torch.cat(expected)).abs().max() > 0.01
    torch.testing.assert_close(by_pair(scorer, Forest.from_pairs(PAIRS)), own, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    return tuned_learner(tmp_path_factory.mktemp("replay"), "qwen3_moe", lora_rank=0)


def step(learner, forest):
    metrics = learner.gradient(TrainBatch(forest, dict.fromkeys(forest.keys, 1.0)))
    return metrics, {name: weight.grad.clone() for name, weight in learner.policy.parameters.items()}


def expected_step(learner):
    """The gradients, and the share of distinct tokens and layers where the model would have chosen otherwise."""
    plain = AutoModelForCausalLM.from_pretrained(learner._settings.model)
    differs = {}

    def weigh(router, logits, experts):
        own = logits.topk(2).indices.sort().values
        for at, row in enumerate((own != experts.sort().values).any(-1).tolist()):
            differs[router, *ids[: at + 1]] = row
        return softmax_weights(router, logits, experts)

    for prompt, completion in PAIRS:
        ids = prompt + completion
        (-followed_logprobs(plain, [(prompt, completion)], made_up_routes, weigh)[0].sum()).backward()
    return {name: weight.grad for name, weight in plain.named_parameters()}, np.mean(list(differs.values()))


@pytest.mark.parametrize("layout", ["tree", "rows"])
def test_splits_recomputation_and_tiles_see_the_same_routes_and_count_each_token_once(learner, layout, monkeypatch):
    expected, mismatch = expected_step(learner)
    scorer, roomy = learner.policy.scorer, learner.microbatches.budget
    if layout == "rows":
        monkeypatch.setattr(scorer, "layout", "rows")
        monkeypatch.setattr(scorer, "method", replace(scorer.method, attention=None))
    monkeypatch.setattr(learner.policy.layers, "tile", 4)
    for budget in (roomy, replace(roomy, tokens=1, host_bytes=math.inf)):
        monkeypatch.setattr(learner.microbatches, "budget", budget)
        metrics, found = step(learner, FOREST)
        assert_same_gradients(found, expected)
        assert metrics["route_mismatch"] == pytest.approx(mismatch) and metrics["replayed_fraction"] == 1
    assert learner.policy.layers.checkpointing.tiled and metrics["tokens"] > FOREST.tokens


@pytest.mark.slow
def test_compiled_layers_follow_the_routes_with_the_graphs_that_they_have(tmp_path, monkeypatch):
    real = partial(torch.compile, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", lambda function, dynamic, options: real(function, dynamic=dynamic))
    learner = tuned_learner(tmp_path, "qwen3_moe", lora_rank=0, compile=True)
    step(learner, Forest.from_pairs(PAIRS))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    learner.policy.layers.tile = 4
    for budget in (learner.microbatches.budget, replace(learner.microbatches.budget, tokens=1, host_bytes=math.inf)):
        learner.microbatches.budget = budget
        assert_same_gradients(step(learner, FOREST)[1], expected_step(learner)[0])
    assert learner.policy.layers.is_compiled and torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("experts", [(-1, -1), (0, 0), (1, 4)], ids=["none", "repeated", "unknown"])
def test_the_live_router_chooses_where_the_routes_name_no_k_experts_of_the_model(learner, experts):
    _, expected = step(learner, Forest.from_pairs(PAIRS))
    _, found = step(learner, replace(FOREST, routes=np.full_like(FOREST.routes, experts)))
    assert_same_gradients(found, expected, tolerance=1e-6)


def test_the_metrics_say_how_many_tokens_had_routes(learner):
    without, _ = step(learner, Forest.from_pairs(PAIRS))
    assert without["replayed_fraction"] == 0 and "route_mismatch" not in without
    call = Call(id="0", new_ids=[5, 6, 7], completion_ids=[8, 9], logprobs=[], routes=as_routes(3, [[[0, 1], [2, 3]]]))
    assert step(learner, Forest.from_calls([call]))[0]["replayed_fraction"] == 1 / 4


def test_another_models_routes_fail_the_step(learner):
    with pytest.raises(StepFailed, match="another model's, with 3 layers"):
        step(learner, Forest.from_calls(routed_calls(PAIRS, partial(made_up_routes, layers=3))))


def test_the_reference_model_routes_by_itself(learner):
    reference = Reference(learner.policy, learner._ranks)
    found, expected = (
        reference.logprobs(forest, 1000, lambda _: None) for forest in (FOREST, Forest.from_pairs(PAIRS))
    )
    np.testing.assert_equal(found, expected)


def test_a_shared_token_has_the_routes_of_the_call_that_sampled_it():
    def call(number, prompt, completion, **fields):
        routes = as_routes(0, np.full((len(prompt) + len(completion) - 1, 1, 1), number))
        return Call(id=str(number), new_ids=prompt, completion_ids=completion, logprobs=[], routes=routes, **fields)

    calls = [
        call(1, [10], [11, 12, 13], excluded="pinned"),
        call(2, [10, 11, 12, 13, 14, 15, 16], [17, 18]),
        call(3, [10, 11, 12, 13], [20]),
        call(4, [10, 11, 12], [13, 14, 15]),
    ]
    forest = Forest.from_calls(calls)
    assert forest.ids.tolist() == [10, 11, 12, 13, 14, 15, 16, 17]
    assert forest.routes.flatten().tolist() == [1, 1, 4, 4, 4, 2, 2, 2]


def test_a_router_that_fails_the_self_check_is_not_replayed(caplog):
    model = tiny_model("phimoe", num_local_experts=4, num_experts_per_tok=2)  # it chooses by two maxima
    scorer = Scorer(model)
    with pytest.raises(ValueError, match=r"do not choose each token's experts by one top-k; set train.routing_replay"):
        start_replay(model, model.config, scorer, True)
    with caplog.at_level(logging.WARNING):
        assert start_replay(model, model.config, scorer, "auto") is None
    assert "goes on without routing replay" in caplog.text


def test_a_dense_model_cannot_be_told_to_replay(tmp_path):
    with pytest.raises(ForgewayError, match=r"it is not a mixture of experts; set train.routing_replay to false"):
        tuned_learner(tmp_path, routing_replay=True)
