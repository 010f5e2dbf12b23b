"""`forgeway export weights`."""

import asyncio
from pathlib import Path

import httpx
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from forgeway.pool import open_pool
from tests.support.small_run import STEPS, complaint, output, served_again, small_run
from tests.support.stack import rows
from tests.support.training import add_group, random_group, run_trainer
from tests.support.vllm import running_builtin, running_vllm


@pytest.fixture(scope="module")
def run(new_settings):
    return small_run(new_settings)


@pytest.fixture(scope="module")
def served(run):
    """A call that the gateway sampled from the trained weights, on a real engine."""
    with running_builtin(run.model, wait=False) as engine, served_again(run, engine) as gateway:
        body = {"model": f"policy@{STEPS}", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 24}
        gateway.http.post("/e/served/v1/chat/completions", json=body | {"seed": 0}).raise_for_status()
        (call,) = gateway.calls("served")
        gateway.sql("DELETE FROM _episodes WHERE id = 'served'")  # other tests count the run's calls
    assert len(call["logprobs"]) > 4
    return call


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    assert f"version {STEPS}" in output(run, "export", "weights", "--to", folder / "adapter")
    output(run, "export", "weights", "--merge", "--to", folder / "merged")
    output(run, "export", "weights", "--version", "0", "--to", folder / "base")
    return folder


def logprobs(model, prompt, completion):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion].tolist()


def test_exported_weights_give_the_gateways_logprobs_in_plain_transformers(exported, served):
    ids, expected = (served["prompt"], served["completion_ids"]), pytest.approx(served["logprobs"], abs=1e-4)
    base = AutoModelForCausalLM.from_pretrained(exported / "base")
    assert logprobs(base, *ids) != pytest.approx(served["logprobs"], abs=1e-2)
    assert logprobs(PeftModel.from_pretrained(base, exported / "adapter"), *ids) == expected
    assert logprobs(AutoModelForCausalLM.from_pretrained(exported / "merged"), *ids) == expected
    tokenizer = AutoTokenizer.from_pretrained(exported / "merged")
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert rendered["input_ids"] == served["prompt"]


@pytest.mark.vllm
@pytest.mark.parametrize("merged", [False, True])
def test_exported_weights_give_the_gateways_logprobs_in_vllm(exported, served, merged):
    folder = exported / ("merged" if merged else "base")
    with running_vllm(folder, *(() if merged else ("--lora-modules", f"mine={exported / 'adapter'}"))) as engine:
        ids = served["prompt"] + served["completion_ids"]
        body = {"model": str(folder) if merged else "mine", "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        answer = httpx.post(f"{engine.url}/v1/completions", json=body, timeout=300).raise_for_status().json()
    scored = list(zip(ids, answer["choices"][0]["prompt_logprobs"], strict=True))[len(served["prompt"]) :]
    # vLLM's CPU kernels for LoRA compute in bfloat16.
    tolerance = 1e-3 if merged else 2e-2
    assert [top[str(token)]["logprob"] for token, top in scored] == pytest.approx(served["logprobs"], abs=tolerance)


def test_an_export_holds_no_optimizer_state_and_anybody_may_read_it(exported):
    files = list((exported / "adapter").iterdir())
    assert {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json"} <= {path.name for path in files}
    assert all(path.is_file() and path.stat().st_mode & 0o004 for path in [*files, *(exported / "merged").iterdir()])


def test_full_weights_are_exported_as_a_model_and_a_damaged_version_is_refused(run, new_settings, tmp_path):
    settings = new_settings({"model": run.model, "train.lora_rank": 0, "train.learning_rate": 1e-2})

    async def train():
        async with open_pool(settings) as pool:
            await add_group(pool, random_group(0))
        await run_trainer(settings, groups_per_step=1, max_steps=1)
        async with open_pool(settings) as pool:
            return await pool.versions.newest()

    version = asyncio.run(train())
    assert "pass --version 1" in output(settings, "export", "weights", "--to", tmp_path / "live")
    output(settings, "export", "weights", "--version", 1, "--to", tmp_path / "full")
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "full"), version.probe.ids
    assert logprobs(model, ids[:1], ids[1:]) == pytest.approx(version.probe.logprobs, abs=1e-4)

    Path(version.path, "model.safetensors").write_bytes(b"cut")
    assert "fails its checksum" in complaint(settings, "export", "weights", "--version", 1, "--to", tmp_path / "new")
    rows(settings, "UPDATE _versions SET path = NULL")
    assert "pruned" in complaint(settings, "export", "weights", "--version", 1, "--to", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_an_unknown_version_and_a_used_folder_are_refused(run, tmp_path):
    assert f"the newest is {STEPS}" in complaint(run, "export", "weights", "--version", 2**40, "--to", tmp_path)
    (tmp_path / "mine").write_text("kept")
    assert "not an empty folder" in complaint(run, "export", "weights", "--to", tmp_path)
