"""Routes from a real engine, through the gateway and the pool, to a trainer whose routers would choose otherwise."""

import asyncio
from functools import partial

import pytest

from forgeway.trainer.step.batch import TrainBatch
from tests.support.in_process import ADMIN, chat, gateway_here
from tests.support.routes import save_near_ties
from tests.support.training import new_learner, rows, run_trainer, until, with_train
from tests.support.vllm import running_builtin, running_vllm_with_experts

NUDGE = 1e-4
TRAIN = {"routing_replay": True, "lora_rank": 4, "groups_per_step": 1}


async def play(http, episode, *, stream, reward):
    """Two turns, and then a branch from the first."""
    ask = partial(chat, http, base=f"/e/{episode['id']}/v1", key=episode["api_key"], max_tokens=12)
    # The prompt fills one of vLLM's cache blocks, so that later calls' routes come from its cache.
    messages = [{"role": "user", "content": "Name a boat. " * 12}]
    messages.append((await ask(messages)).raise_for_status().json()["choices"][0]["message"])
    for question in ("Another one.", "Why?"):
        (await ask([*messages, {"role": "user", "content": question}], stream=stream)).raise_for_status()
    await http.pool.episodes.finish(episode["id"], reward=reward)


@pytest.mark.parametrize(
    "running",
    [
        pytest.param(running_builtin, id="built-in", marks=pytest.mark.slow),
        pytest.param(partial(running_vllm_with_experts, settings={"train": TRAIN}), id="vllm", marks=pytest.mark.vllm),
    ],
)
async def test_with_a_perturbed_router_only_replay_gives_the_engines_logprobs(running, new_settings, tmp_path):
    served, trained = (save_near_ties(tmp_path / name / "model", n) for name, n in (("a", NUDGE), ("b", -NUDGE)))
    with running(served) as engine:
        train = {f"train.{name}": value for name, value in TRAIN.items()}
        settings = new_settings({"model": trained, "engine.urls": [engine.url], **train})
        async with gateway_here(settings) as http:
            pool = http.pool
            group = (await http.post("/api/groups", json={"task": "boats", "size": 2}, headers=ADMIN)).json()
            for number, episode in enumerate(group["episodes"]):
                await play(http, episode, stream=bool(number), reward=number)

            async with pool.trainer_lock() as lock:
                batch = await lock.window.take(1)
                await lock.window.release(batch)
            learner = await asyncio.to_thread(new_learner, with_train(settings, routing_replay=False))
            without = learner.gradient(TrainBatch.from_groups(batch.groups, settings.reward))
            await run_trainer(settings, max_steps=1)
            [(diff, mismatch, replayed)] = await rows(
                pool,
                """SELECT (metrics -> 'logprob_diff')::float8, (metrics -> 'route_mismatch')::float8,
                          (metrics -> 'replayed_fraction')::float8 FROM steps""",
            )
            print(f"logprob_diff {diff:.1e}, without replay {without['logprob_diff']:.1e}, mismatch {mismatch:.3f}")
            assert replayed == 1 and mismatch > 0.9
            assert diff < 1e-3 and without["logprob_diff"] > 0.02
            await until(pool, "NOT EXISTS (SELECT FROM _routes)")
