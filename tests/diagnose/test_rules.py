"""Runs that are made to fail in each known way, on a real pool and window, and runs that are not."""

import json
import random
from dataclasses import replace

import pytest
import torch

from forgeway.diagnose import rules
from forgeway.pool import open_pool
from forgeway.trainer.step.batch import TrainBatch
from forgeway.trainer.tree import Forest
from forgeway.types import Call, Episode, Group
from tests.support.pool import add_call, open_group, publish, score, score_ungrouped, some_weights
from tests.support.scripted_engine import Scripted
from tests.support.small_run import output, small_run
from tests.support.training import add_group, new_learner, save_byte_model

HEALTHY = {"entropy": 1.0, "logprob_diff": 0.01, "seconds": 5.0}


async def findings(pool):
    return {finding.name: finding for finding in rules.find(await pool.diagnosis.evidence())}


async def step(pool, lock, groups=1, **metrics):
    await commit(pool, lock, await lock.window.take(groups), HEALTHY | metrics)


async def commit(pool, lock, batch, metrics, weights=None):
    await lock.steps.commit(batch, weights or some_weights(), advantages={}, metrics=metrics, config={})
    await publish(pool)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model"))


async def train_for_real(settings, *, learning_rate, reward, stale_engine=False, steps=12):
    """A tiny model samples one token in each of a group's episodes, and the real learner trains on them."""
    learner, rng, prompt, tokens = new_learner(settings), random.Random(0), [5, 6, 7], range(259)
    forest = Forest.from_pairs([(prompt, [token]) for token in tokens])
    async with open_pool(settings) as pool, pool.trainer_lock() as lock:
        for number in range(steps):
            if not (stale_engine and number):
                with torch.no_grad():
                    logprobs = learner.policy.scorer.score(forest).logprobs
            sampled = rng.choices(tokens, logprobs.exp().tolist(), k=6)
            calls = [
                Call(id="c", new_ids=prompt, completion_ids=[id], logprobs=[logprobs[id].item()]) for id in sampled
            ]
            episodes = [Episode(id="e", reward=reward(call.completion_ids[0], rng), calls=[call]) for call in calls]
            await add_group(pool, Group(id="g", task="t", episodes=episodes))
            await pool._database.fetch("UPDATE _calls SET version = $1", number)  # what the engine says that it serves
            batch = await lock.window.take(1)
            metrics = learner.gradient(TrainBatch.from_groups(batch.groups, settings.reward))
            learner.update(learning_rate)
            await commit(pool, lock, batch, metrics, replace(some_weights(), probe=learner.snapshot()))
        return await findings(pool)


def noise(_, rng):
    return rng.random()


async def test_too_high_a_learning_rate_is_named_as_collapsing_entropy(new_settings, model):
    settings = new_settings({"model": model, "train.lora_rank": 0})
    found = await train_for_real(settings, learning_rate=0.3, reward=noise, steps=18)
    assert list(found) == ["entropy_collapse"]
    assert found["entropy_collapse"].change == ("train.learning_rate", 5e-6)


async def test_an_engine_that_keeps_old_weights_is_named_as_a_logprob_gap(new_settings, model):
    found = await train_for_real(new_settings({"model": model}), learning_rate=3e-3, reward=noise, stale_engine=True)
    assert list(found) == ["logprob_gap"]
    assert "forgeway doctor" in found["logprob_gap"].advice


async def test_too_low_a_learning_rate_is_named_as_a_policy_that_hardly_moves(new_settings, model):
    found = await train_for_real(new_settings({"model": model}), learning_rate=1e-5, reward=noise)
    assert list(found) == ["policy_hardly_moves"]
    assert found["policy_hardly_moves"].change == ("train.learning_rate", 2e-5)


async def test_the_same_run_with_a_sound_engine_and_rate_has_no_finding(new_settings, model):
    assert await train_for_real(new_settings({"model": model}), learning_rate=3e-3, reward=noise) == {}


@pytest.mark.parametrize("reward", [0.0, 1.0])
async def test_tasks_that_are_too_hard_or_too_easy_are_named_as_no_signal(pool, reward):
    await score(pool, await open_group(pool))
    for _ in range(12):
        await score(pool, await open_group(pool), [reward, reward])
    found = await findings(pool)
    assert list(found) == ["no_signal"]
    assert (
        f"12 of the last 13 groups every episode had the same reward, most often {reward:g}"
        in found["no_signal"].evidence
    )


async def test_tasks_that_never_repeat_are_named_as_no_signal(new_settings):
    async with open_pool(new_settings({"window.gather_seconds": 0})) as pool:
        for task in range(12):
            await score_ungrouped(pool, f"task {task}", task % 2)
        await pool.sweep()
        assert 'reward.baseline = "domain"' in (await findings(pool))["no_signal"].advice


async def test_a_policy_that_has_mastered_its_tasks_is_told_only_that_its_groups_are_all_dropped(pool):
    async with pool.trainer_lock() as lock:
        for number in range(6):
            await score(pool, await open_group(pool, size=4), [0, 1, number > 2, number > 2])
            await step(pool, lock, entropy=0.4**number)
        assert await findings(pool) == {}
        for _ in range(40):
            await score(pool, await open_group(pool), [1, 1])
        found = await findings(pool)
    assert list(found) == ["all_groups_dropped"] and "mastered" in found["all_groups_dropped"].advice


async def test_a_young_run_whose_groups_are_all_dropped_is_named_whatever_the_reasons(pool):
    for rewards in ([0, 0], [1, 1], [1]):
        await score(pool, await open_group(pool, size=len(rewards)), rewards)
    evidence = (await findings(pool))["all_groups_dropped"].evidence
    assert evidence.startswith("the last 3 groups were all dropped, 2 as no_signal, 1 as too_few")
    await score(pool, await open_group(pool))
    assert await findings(pool) == {}


async def test_a_group_that_holds_the_window_is_named_as_a_straggler(new_settings):
    async with open_pool(new_settings({"window.capacity": 4})) as pool, pool.trainer_lock():
        slow = await open_group(pool, task="slow")
        await score(pool, slow, [1.0])
        for _ in range(3):
            await score(pool, await open_group(pool))
        assert await findings(pool) == {}
        await pool._database.fetch("UPDATE _groups SET created_at = now() - interval '10 min' WHERE task = 'slow'")
        found = await findings(pool)
    assert list(found) == ["straggler"]
    assert f"3 groups done behind it; see `forgeway show {slow['episodes'][1]['id']}`" in found["straggler"].evidence


@pytest.mark.parametrize(("minutes", "expected"), [("step * 2", ["starved_trainer"]), ("step / 3 * 600", [])])
async def test_a_trainer_that_mostly_waits_is_named_as_starved_but_not_for_one_pause(pool, minutes, expected):
    async with pool.trainer_lock() as lock:
        for _ in range(5):
            await score(pool, await open_group(pool))
            await step(pool, lock)
    await pool._database.fetch(f"UPDATE _steps SET created_at = created_at + {minutes} * interval '1 min'")
    assert list(await findings(pool)) == expected


async def test_a_domain_that_falls_while_another_rises_is_named(pool):
    async with pool.trainer_lock() as lock:
        for number in range(12):
            for domain, reward in (("code", 0.1 + number / 15), ("search", 0.9 - number / 15)):
                await score(pool, await open_group(pool, domain=domain), [reward - 0.1, reward + 0.1])
            await step(pool, lock, groups=2)
    found = await findings(pool)
    assert list(found) == ["domain_regression"]
    assert found["domain_regression"].evidence.startswith(
        "the reward of 'search' fell from 0.733 to 0.333, and the other"
    )


async def test_noise_is_seldom_taken_for_a_falling_domain(pool):
    run, rng = await pool.diagnosis.evidence(), random.Random(0)

    def noisy(steps):
        return [{"reward_by_domain": {domain: rng.betavariate(1, 1) for domain in "abc"}} for _ in range(steps)]

    alarms = sum(bool(rules.domain_regression(replace(run, steps=noisy(steps)))) for steps in (12, 50, 200) * 100)
    assert alarms <= 6


def test_an_agent_with_too_few_tokens_and_one_with_a_clock_in_its_prompt_are_named(start_gateway):
    gateway = start_gateway()

    def diagnosed():
        return {one["name"]: one for one in json.loads(output(gateway.settings, "diagnose", "--json"))["findings"]}

    def converse(episode, turns, clock, **options):
        messages = []
        for turn in range(turns):
            messages.append({"role": "user", "content": "Go on."})
            system = {"role": "system", "content": f"It is 10:{turn * clock:02}."}
            body = {"model": "policy", "messages": [system, *messages], **options}
            reply = gateway.http.post(f"/e/{episode}/v1/chat/completions", json=body).raise_for_status().json()
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})

    gateway.engine.script = lambda body: Scripted(text="one two three four")
    converse("sound", 21, clock=0)
    assert diagnosed() == {}
    converse("terse", 10, clock=0, max_tokens=3)
    found = diagnosed()
    assert list(found) == ["truncation"]
    assert found["truncation"]["evidence"].startswith("10 of the last 31 replies were cut off, at a median of 3 tokens")
    converse("clocked", 22, clock=1)
    found = diagnosed()
    assert list(found) == ["prefix_breaks"]
    assert "where '0.' became '1.' after 'system[0]: It is 10:2'" in found["prefix_breaks"]["evidence"]
    assert gateway.admin.get("/api/dashboard/findings").json()[0]["name"] == "prefix_breaks"


async def test_calls_that_are_not_trained_on_do_not_count(pool):
    for _ in range(25):
        await add_call(pool, "e", task="t", fork_reason="template", finish_reason="length", excluded="pinned")
    assert await findings(pool) == {}


def test_a_short_healthy_run_has_no_finding(new_settings):
    assert "No finding. The rules about trends need six steps." in output(small_run(new_settings), "diagnose")
