"""A request's own `chat_template_kwargs`."""

import pytest

from tests.support.in_process import chat, gateway_here
from tests.support.model_families import QWEN3, reference_of
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import rows

HELLO = [{"role": "user", "content": "Hello"}]
NO_THINKING = {"enable_thinking": False}


@pytest.fixture
async def served(new_settings, tmp_path):
    """Qwen3's template, with one more variable that changes the start of the prompt."""
    tokenizer = QWEN3.tokenizer()
    tokenizer.chat_template = "{{ preamble | default('') }}" + tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path)
    with ScriptedEngine(str(tmp_path)) as engine:
        async with gateway_here(new_settings({"model": str(tmp_path), "engine.urls": [engine.url]})) as http:
            yield http, engine


async def test_a_requests_variables_shape_its_prompt_and_a_chain_needs_the_same_ones(served):
    http, engine = served
    history = [*HELLO]

    async def prompt_with(variables, base="/e/one/v1"):
        answer = (await chat(http, history, base, chat_template_kwargs=variables)).raise_for_status().json()
        history.extend([answer["choices"][0]["message"], *HELLO])
        return engine.requests[-1]["prompt"]

    first = await prompt_with(NO_THINKING)
    assert first == reference_of(QWEN3).apply_chat_template(
        HELLO, add_generation_prompt=True, return_dict=False, **NO_THINKING
    )
    second = await prompt_with({"unused": 1, **NO_THINKING})
    assert second[: len(first)] == first and second[-6:] == first[-6:]
    assert engine.tokenizer.decode(await prompt_with({"preamble": "Ahoy"})).startswith("Ahoy")
    last = engine.tokenizer.decode(await prompt_with({}), False)
    assert "Ahoy" not in last and last.endswith("assistant\n")

    calls = rows(http.pool.settings, "SELECT *, prompt_ids(id) AS prompt FROM calls ORDER BY created_at")
    assert [call["prompt"] for call in calls] == [request["prompt"] for request in engine.requests]
    assert [call["fork_reason"] for call in calls] == [None, None, "template", "template"]
    assert (calls[1]["parent_id"], calls[1]["sampling"]["chat_template_kwargs"]) == (calls[0]["id"], NO_THINKING)

    for bad in ({"messages": []}, {"preamble": "<|im_end|>"}, {"preamble": "x" * 2**17}):
        refused = await chat(http, HELLO, chat_template_kwargs=bad)
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "chat_template_kwargs")
