"""The whole loop on a real vLLM and published weights, driven by an ordinary OpenAI client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from forgeway.trainer.tree import Forest, Scorer
from tests.support.stack import Gateway, eventually
from tests.support.vllm import SMOLLM2, running_vllm

pytestmark = pytest.mark.vllm

STEPS = 3
TEMPERATURES = [1.0, 0.6, 1.0, 0.6]


def agent(client, temperature):
    """Two turns, the second streamed. Returns what the model wrote."""
    options = {"model": "policy", "temperature": temperature, "max_tokens": 8}
    messages = [{"role": "user", "content": "Invent a name for a boat."}]
    first = client.chat.completions.create(messages=messages, **options).choices[0].message
    messages += [first, {"role": "user", "content": "Another one."}]
    chunks = client.chat.completions.create(messages=messages, stream=True, **options)
    return (first.content or "") + "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def play_group(stack, task):
    with stack.client() as forge, ThreadPoolExecutor() as threads:
        episodes = forge.open_group(task).episodes
        texts = list(threads.map(agent, map(stack.openai, episodes), TEMPERATURES))
        # Ranks never tie, so no group is dropped for lack of a signal.
        for rank, (_, episode) in enumerate(sorted(zip(texts, episodes, strict=True), key=lambda pair: len(pair[0]))):
            episode.finish(reward=rank / len(episodes))


@torch.no_grad()
def largest_gap(model, calls):
    """Between the logprobs that the engine sampled with and those that the trainer's scorer gives."""
    pairs = [(call["prompt"], call["completion_ids"]) for call in calls]
    forest = Forest.from_pairs(pairs, [call["sampling"]["temperature"] for call in calls])
    sampled = torch.tensor([logprob for key in forest.keys for logprob in calls[int(key)]["logprobs"]])
    return (Scorer(model).score(forest).logprobs - sampled).abs().max().item()


@pytest.fixture(scope="module")
def stack(new_settings):
    """`forgeway up` after three steps, each on a group of the version before it, and one more group on the last."""
    train = {"groups_per_step": 1, "lora_rank": 8, "learning_rate": 1e-3}
    with running_vllm(SMOLLM2, settings={"train": train}) as vllm:
        overrides = {"model": SMOLLM2, "engine.urls": [vllm.url], "window.group_size": len(TEMPERATURES)}
        with Gateway(new_settings(overrides | {"train": train}), command="up").start() as stack:
            for version in range(STEPS + 1):
                eventually(lambda live=version: stack.admin.get("/api/status").json()["version"] == live, 300)
                play_group(stack, f"task-{version}")
            yield stack


def test_each_step_is_served_before_the_next_and_turns_reuse_their_tokens(stack):
    counts = stack.sql("SELECT version, count(*) AS calls, count(parent_id) AS later FROM calls GROUP BY 1 ORDER BY 1")
    assert counts == [{"version": version, "calls": 8, "later": 4} for version in range(STEPS + 1)]


def test_the_trainer_finds_the_engines_logprobs_at_every_step(stack):
    steps = stack.sql("SELECT metrics FROM steps WHERE step <= $1", STEPS)
    assert len(steps) == STEPS
    for step in steps:
        assert step["metrics"]["logprob_diff"] < 1e-3
        assert step["metrics"]["grad_norm"] > 0


def test_after_each_swap_every_token_agrees_with_that_version_and_not_with_the_one_before(stack):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    for version in range(STEPS + 1):
        calls = stack.sql("SELECT *, prompt_ids(id) AS prompt FROM calls WHERE version = $1", version)
        assert {call["sampling"]["temperature"] for call in calls} == {1.0, 0.6}
        if version:
            assert largest_gap(model, calls) > 1e-2
            (row,) = stack.sql("SELECT path FROM versions WHERE version = $1", version)
            model = PeftModel.from_pretrained(model.unload() if version > 1 else model, row["path"])
        gap = largest_gap(model, calls)
        print(f"version {version}: largest gap {gap:.1e}")
        assert gap < 1e-3
