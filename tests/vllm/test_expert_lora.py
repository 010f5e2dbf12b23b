"""Adapters on experts, served by a real vLLM. Its loader is its own; the experts' arithmetic is the test plugin's."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import httpx
import pytest

from forgeway.gateway.engines.probes import compare_canary, mean_gap
from forgeway.settings import Settings
from forgeway.types import CANARY_FOLDER
from tests.support.mixtures import mixture_settings, probe_after_a_step, train_a_step
from tests.support.vllm import running_vllm_with_experts

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def scores_on_vllm(settings, folder, ids, *flags):
    """The logprobs of `ids[1:]` under the base model, the version in `folder`, and its canary."""
    train = {"lora_rank": settings.train.lora_rank}
    with (
        running_vllm_with_experts(settings.model, *flags, settings={"train": train}) as engine,
        httpx.Client(base_url=engine.url, timeout=600) as http,
    ):
        for name, path in (("version", folder), ("canary", folder / CANARY_FOLDER)):
            loaded = http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})
            assert loaded.is_success, loaded.text
        scores = []
        for name in (settings.model, "version", "canary"):
            answer = http.post(
                "/v1/completions", json={"model": name, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
            )
            assert answer.is_success, engine.log.read_text()[-20_000:]
            entries = answer.json()["choices"][0]["prompt_logprobs"]
            scores.append([entry[str(token)]["logprob"] for token, entry in zip(ids[1:], entries[1:], strict=True)])
        return scores


def assert_the_trainers(scores, probe):
    base, version, canary = scores
    expected = (probe.base_logprobs, probe.logprobs, probe.canary_logprobs)
    for name, found, ours in zip(("base", "version", "canary"), scores, expected, strict=True):
        gap = max(abs(a - b) for a, b in zip(found, ours, strict=True))
        print(f"{name}: largest gap {gap:.2g} on {len(ours)} tokens, {mean_gap(ours, base):.2g} from the base")
    assert mean_gap(probe.logprobs, probe.base_logprobs) > 0.05
    assert base == pytest.approx(probe.base_logprobs, abs=1e-3)
    assert version == pytest.approx(probe.logprobs, abs=1e-3)
    assert canary == pytest.approx(probe.canary_logprobs, abs=1e-3)
    assert compare_canary(base, canary, probe) is None


@pytest.mark.parametrize(
    "family",
    [pytest.param("qwen3_moe", marks=pytest.mark.vllm)]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("gpt_oss", "minimax_m2", "qwen2_moe")],
)
def test_vllm_serves_an_adapter_on_experts_with_the_trainers_logprobs(tmp_path, family):
    settings = mixture_settings(tmp_path, family)
    _, probe = train_a_step(settings, tmp_path / "v1")
    assert_the_trainers(scores_on_vllm(settings, tmp_path / "v1", probe.ids), probe)


@pytest.mark.slow
def test_a_vllm_that_was_not_told_of_the_experts_fails_the_canary(tmp_path):
    settings = mixture_settings(tmp_path)
    _, probe = train_a_step(settings, tmp_path / "v1")
    flags = ("--lora-target-modules", "qkv_proj", "o_proj")
    base, _, canary = scores_on_vllm(settings, tmp_path / "v1", probe.ids, *flags)
    assert "without experts than with it" in compare_canary(base, canary, probe)


@pytest.mark.slow
def test_one_step_on_the_real_granite_is_served_by_vllm_with_the_trainers_logprobs(tmp_path):
    settings = Settings(model=GRANITE, home=tmp_path / "home", train={"lora_rank": 8})
    # The trainer has a process of its own, so that its memory is free again before vLLM starts.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
        probe = trainer.submit(probe_after_a_step, settings, tmp_path / "v1", 1e-3).result()
    assert_the_trainers(scores_on_vllm(settings, tmp_path / "v1", probe.ids, "--max-loras", "1"), probe)
