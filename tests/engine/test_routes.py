"""A request's routes are those of the model alone, whatever shares a batch or a cache with it."""

import numpy as np
import pytest
import torch

from forgeway.engine.request import Completion, Request
from forgeway.engine.routes import RouteRecorder
from forgeway.engine.runners import BatchRunner, SerialRunner, choose_runner
from forgeway.engine.vllm_command import vllm_command
from forgeway.errors import ForgewayError
from forgeway.settings import Settings
from tests.support.tiny_models import tiny_model

CONFIG = {"num_experts": 300, "num_hidden_layers": 3, "mlp_only_layers": [1]}
PROMPT = list(range(10, 30))


def request(prompt, start):
    params = Completion(prompt=prompt, routed_experts_prompt_start=start)
    return Request(params, None, list(prompt), len(prompt), len(prompt) + 4, None, None, None, None)


def plain_routes(tokens):
    logits = tiny_model("qwen3_moe", **CONFIG)(torch.tensor([tokens]), output_router_logits=True).router_logits
    first, last = (each.topk(2).indices.numpy() for each in logits)
    return np.stack([first, np.zeros_like(first), last], axis=1)


@pytest.mark.parametrize("batches", [True, False])
@torch.inference_mode()
def test_routes_are_the_models_own_on_cache_hits_and_after_the_cache_is_lost(batches, monkeypatch):
    monkeypatch.setattr("forgeway.engine.runners.PREFILL_TOKENS", 8)
    model = tiny_model("qwen3_moe", **CONFIG)
    runner = choose_runner(model, 64) if batches else SerialRunner(model, 64, RouteRecorder.of(model))
    assert isinstance(runner, BatchRunner) == batches
    early = [request(PROMPT, 0), request([*PROMPT[:15], 7, 8], 3)]
    late = [request(PROMPT, 0), request([*PROMPT, 3, 3, 9], 19), request(PROMPT, 20)]
    for requests in (early, late):
        while running := [each for each in requests if len(each.tokens) < each.max_length]:
            for each, _ in list(runner.advance(running)):
                each.tokens.append(3)
                if each is late[0] and len(each.tokens) == 22:
                    runner.clear()
    assert not batches or late[0].cached_tokens == 19
    for each in early + late:
        routes, start = np.concatenate(each.routes), each.params.routed_experts_prompt_start
        assert routes.dtype == np.uint16
        np.testing.assert_equal(routes, plain_routes(each.tokens[:-1])[start:])


def test_a_model_whose_choice_cannot_be_seen_gives_no_routes():
    assert RouteRecorder.of(tiny_model()) is None
    assert RouteRecorder.of(tiny_model("phimoe", num_local_experts=4, num_experts_per_tok=2)) is None


def asks_for_routes(model, flags="", setting="auto", **engine):
    settings = Settings(model=str(model), train={"routing_replay": setting}, engine=engine)
    command = vllm_command(settings, host="127.0.0.1", port=8000, own_flags=flags.split())
    return "--enable-return-routed-experts" in command.arguments


def test_vllm_is_asked_for_routes_unless_it_would_refuse_to_start(tmp_path):
    dense, mixture = tmp_path / "dense", tmp_path / "mixture"
    tiny_model().config.save_pretrained(dense)
    tiny_model("qwen3_moe").config.save_pretrained(mixture)
    assert not asks_for_routes(dense) and not asks_for_routes(mixture, setting=False)
    assert not asks_for_routes(mixture, prefill_urls=["http://127.0.0.1:8001"])
    for flags in ("", "-tp 2 -dp 2 -pp 1", "--kv-transfer-config.kv_connector MooncakeStoreConnector"):
        assert asks_for_routes(mixture, flags)
    split = '--kv-transfer-config {"kv_connector":"NixlConnector"}'
    for flags in ("-pp 2", "--pipeline_parallel_size=12", "-dcp 2", "--no-enable-prefix-caching", split):
        assert not asks_for_routes(mixture, flags)
        with pytest.raises(ForgewayError, match="vLLM gives no routes with"):
            asks_for_routes(mixture, flags, setting=True)
