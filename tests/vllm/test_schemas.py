"""Training under JSON schemas, from an agent's request to a step, on the built-in engine and on a real vLLM."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from forgeway.pool.window.groups import load_group
from forgeway.trainer.step.schemas import schema_masks
from forgeway.trainer.tree import Forest, Scorer
from tests.support.in_process import ADMIN, chat, gateway_here
from tests.support.official_sdks import body_of
from tests.support.stack import rows
from tests.support.training import run_trainer
from tests.support.vllm import running_builtin, running_vllm, save_tiny_llama

ASKED = [{"role": "user", "content": "Describe a pet."}]
# Postgres' jsonb would put these properties in another order.
PET = {
    "type": "object",
    "properties": {
        "species": {"enum": ["cat", "dog", "goldfish"]},
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 40},
    },
    "required": ["species", "name", "age"],
    "additionalProperties": False,
}
SPECIES = {"type": "object", "properties": {"species": {"type": "string"}}, "required": ["species"]}
REQUESTS = [
    ("chat", {"response_format": {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}}}),
    ("responses", {"text": {"format": {"type": "json_schema", "name": "pet", "schema": PET}}, "temperature": 0.6}),
    ("messages", {"output_config": {"format": {"type": "json_schema", "schema": PET}}, "stream": True}),
    ("chat", {"guided_json": SPECIES, "temperature": 1.3}),
    ("chat", {"response_format": {"type": "json_object"}}),
    ("chat", {}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny_llama(tmp_path_factory.mktemp("model")))


async def play_group(http):
    group = (await http.post("/api/groups", json={"task": "pet", "size": len(REQUESTS)}, headers=ADMIN)).json()
    for reward, (episode, (protocol, fields)) in enumerate(zip(group["episodes"], REQUESTS, strict=True)):
        path = f"/e/{episode['id']}/v1/{'chat/completions' if protocol == 'chat' else protocol}"
        limit = {"max_output_tokens" if protocol == "responses" else "max_tokens": 48 if reward < 3 else 12}
        headers = {"authorization": f"Bearer {episode['api_key']}"}
        (await http.post(path, json=body_of(protocol, ASKED, **fields, **limit), headers=headers)).raise_for_status()
        await http.post(f"/api/episodes/{episode['id']}/finish", json={"reward": reward}, headers=ADMIN)
    async with http.pool._database.transaction() as tx:
        return await load_group(tx, group["id"])


@pytest.mark.parametrize(
    "running",
    [pytest.param(running_builtin, marks=pytest.mark.slow), pytest.param(running_vllm, marks=pytest.mark.vllm)],
)
async def test_the_trainer_finds_the_engines_logprobs_under_the_schemas_of_all_protocols(running, model, new_settings):
    with running(model) as engine:
        settings = new_settings({"model": model, "engine.urls": [engine.url], "train.groups_per_step": 1})
        async with gateway_here(settings) as http:
            calls = {call.id: call for episode in (await play_group(http)).episodes for call in episode.calls}
    assert [call.excluded for call in calls.values()] == [None] * len(REQUESTS)
    first = rows(settings, "SELECT reply FROM calls ORDER BY created_at")[0]
    assert list(json.loads(first["reply"]["content"])) == ["species", "name", "age"]

    forest, scorer = Forest.from_calls(calls.values()), Scorer(AutoModelForCausalLM.from_pretrained(model))
    sampled = torch.tensor([logprob for key in forest.keys for logprob in calls[key].logprobs])
    with torch.no_grad():
        gap, without_masks = (
            (scorer.score(forest, masks).logprobs - sampled).abs().max()
            for masks in (schema_masks(model, forest), None)
        )
    print(f"largest gap on {len(sampled)} tokens: {gap:.1e}, and {without_masks:.1f} without the masks")
    assert gap < 1e-3 and without_masks > 1

    await run_trainer(settings, max_steps=1)
    [step] = rows(settings, "SELECT metrics FROM steps")
    assert step["metrics"]["logprob_diff"] < 1e-3 and step["metrics"]["grad_norm"] > 0
    assert "off_schema_tokens" not in step["metrics"]


@pytest.mark.vllm
async def test_calls_under_vllms_default_grammar_are_served_but_not_trained(model, new_settings):
    with running_vllm(model, "--structured-outputs-config", '{"backend": "auto"}') as engine:
        settings = new_settings({"model": model, "engine.urls": [engine.url]})
        async with gateway_here(settings) as http:
            (await chat(http, ASKED, guided_json=PET, max_tokens=8)).raise_for_status()
    assert rows(settings, "SELECT excluded FROM calls") == [{"excluded": "grammar"}]
