"""Episodes of an upstream are captured with no engine running, and `sft` learns from them."""

import asyncio
import re
import socket
from contextlib import closing
from functools import partial

import pytest

from forgeway.errors import ForgewayError
from forgeway.gateway.importing.replies import ImportCodec, as_calls
from forgeway.gateway.importing.trajectories import read_trajectory
from forgeway.settings import Settings
from forgeway.trainer.sft import Recipe, fine_tune
from tests.support.in_process import ADMIN, chat, gateway_here
from tests.support.mock_provider import MockProvider, Says
from tests.support.stack import ADMIN_KEY, run_command
from tests.support.training import rows, run_trainer

TOOLS = [{"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}]


@pytest.fixture
async def capturing(new_pool):
    """A gateway whose engine is not there, and the provider of its upstreams `production` and `user`."""
    pool = await new_pool()
    with MockProvider() as provider, closing(socket.socket()) as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        engine = {"urls": [f"http://127.0.0.1:{not_listening.getsockname()[1]}"]}
        upstreams = {name: {"url": provider.url} for name in ("production", "user")}
        settings = Settings(
            **pool.settings.model_dump() | {"engine": engine, "upstreams": upstreams, "admin_key": ADMIN_KEY}
        )
        async with gateway_here(settings) as http:
            yield http, provider


async def play(http, provider, episode, task, reward, *, with_user=False):
    """The production model calls a tool and answers. Returns the conversation."""
    base, history = f"/e/{episode}/v1", [{"role": "user", "content": f"Item {task}?"}]
    if with_user:
        provider.say("I am the user.")
        (await chat(http, history, base, model="user")).raise_for_status()
    provider.say(Says("", calls=[("count", {"item": task})]), f"There are {task} left.")
    for _ in range(2):
        answer = (await chat(http, history, base, model="production", tools=TOOLS)).raise_for_status()
        history.append(answer.json()["choices"][0]["message"])
        for call in history[-1].get("tool_calls", ()):
            history.append({"role": "tool", "tool_call_id": call["id"], "content": str(task)})
    finish = {"reward": reward, "task": str(task)}
    (await http.post(f"/api/episodes/{episode}/finish", json=finish, headers=ADMIN)).raise_for_status()
    return history


async def test_the_best_captured_episodes_are_learned_with_the_tokens_that_an_import_gives(capturing, capsys):
    http, provider = capturing
    for task in range(5):
        await play(http, provider, f"bad{task}", task, 0)
        history = await play(http, provider, f"good{task}", task, 1)

    codec = ImportCodec.load(http.pool.settings.model, template_kwargs={})
    imported = as_calls(read_trajectory({"messages": history}, TOOLS), codec)
    captured = await http.pool.sft.load_demonstrations(["good4"], ["production"])
    assert [(call.base_tokens, call.new_ids, call.completion_ids) for call in captured] == [
        (call.base_tokens, call.new_ids, call.completion_ids) for call in imported
    ]
    assert "count" in codec.decode(captured[0].completion_ids)

    await run_trainer(http.pool.settings, partial(fine_tune, Recipe(held_out=0.2, episodes_per_step=1)))
    before, after = re.search(r"on 1 episodes: (\S+) before, (\S+) after", capsys.readouterr().out).groups()
    assert float(after) < float(before)
    used = "SELECT reward, count(*) FROM episodes WHERE metadata ? 'sft_version' GROUP BY 1"
    assert await rows(http.pool, used) == [(1, 4)]
    assert await rows(http.pool, "SELECT count(*) FROM groups") == [(0,)]


async def test_an_upstream_that_shares_an_episode_is_learned_only_when_it_is_named(capturing, caplog):
    http, provider = capturing
    await play(http, provider, "both", 1, 1, with_user=True)
    # The agent never spoke in this one, which must not make the simulated user look like the agent.
    await chat(http, [{"role": "user", "content": "Begin."}], "/e/silent/v1", model="user")
    await http.post("/api/episodes/silent/finish", json={"reward": 1}, headers=ADMIN)

    def sft(*upstreams):
        return run_trainer(http.pool.settings, partial(fine_tune, Recipe(upstreams=upstreams, held_out=0)))

    with pytest.raises(ForgewayError, match="--upstream"):
        await sft()
    assert "the upstream 'user' shares episodes" in caplog.text
    with pytest.raises(ForgewayError, match="--upstream can name: production, user"):
        await sft("prod")
    await sft("production")
    assert await rows(http.pool, "SELECT id FROM episodes WHERE metadata ? 'sft_version'") == [("both",)]
    assert len(await http.pool.sft.load_demonstrations(["both"], ["production"])) == 2


@pytest.mark.slow
async def test_the_command_learns_the_upstream_that_it_names(capturing):
    http, provider = capturing
    await play(http, provider, "both", 1, 1, with_user=True)
    arguments = ("sft", "--min-reward", "1", "--upstream", "production")
    done = await asyncio.to_thread(run_command, *arguments, settings=http.pool.settings)
    assert "Version 1 is version 0 fine-tuned on 1 episodes." in done.stdout, done.stderr
