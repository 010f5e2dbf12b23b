"""Which calls are left out of training, and how they are counted and shown."""

import asyncio

import pytest

from forgeway.advantages import advantages
from forgeway.commands.export.rows import branch_rows
from forgeway.commands.status import _describe
from forgeway.diagnose import rules
from forgeway.pool import Selection, open_pool
from tests.support.pool import add_call, open_group, score


async def reasons(pool):
    return [tuple(row) for row in await pool._database.fetch("SELECT model, excluded FROM calls ORDER BY created_at")]


async def findings(pool):
    return {finding.name: finding for finding in rules.find(await pool.diagnosis.evidence())}


async def test_a_customers_calls_earn_nothing_and_are_not_exported(pool):
    agents = []
    for episode, reward in zip((await open_group(pool))["episodes"], (0.0, 1.0), strict=True):
        agents.append(await add_call(pool, episode["id"], model="policy"))
        await add_call(pool, episode["id"], model="gpt-4o", rewards={"process": 5 * reward})
        await pool.episodes.finish(episode["id"], reward=reward)
    async with pool.trainer_lock() as lock:
        [group] = (await lock.window.take(1)).groups
    assert advantages(group, pool.settings.reward) == dict(zip(agents, (-0.5, 0.5), strict=True))
    async for episode, calls in pool.records.stream(Selection(), tokens=False):
        assert len(calls) == 2 and len(list(branch_rows(episode, calls, tokens=False))) == 1
    assert list(await findings(pool)) == ["two_models"]


async def test_calls_without_a_name_stay_trained_when_their_episode_asks_for_the_policy(pool):
    for model in (None, "gpt-4o", "policy", None):
        await add_call(pool, "e", task="t", model=model)
    assert await reasons(pool) == [(None, None), ("gpt-4o", "other_model"), ("policy", None), (None, None)]


async def test_a_call_that_commits_while_the_policys_first_waits_for_the_episode_is_excluded(pool):
    await add_call(pool, "e", task="t", model="first")
    async with open_pool(pool.settings) as other:
        async with pool._database.transaction() as tx:
            await tx.run("SELECT FROM _episodes FOR UPDATE")
            stores = []
            for through, model in ((pool, "second"), (other, "policy")):
                stores.append(asyncio.create_task(add_call(through, "e", model=model)))
                waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
                while await tx.value(waiting) < len(stores):
                    await asyncio.sleep(0.01)
        await asyncio.gather(*stores)
    assert dict(await reasons(pool)) == {"first": "other_model", "second": "other_model", "policy": None}


async def test_names_that_the_settings_list_are_all_trained(new_settings):
    async with open_pool(new_settings({"gateway.trained_models": ["policy", "helper"]})) as pool:
        for model in ("helper", "policy", "helper"):
            await add_call(pool, "e", task="t", model=model)
        assert [reason for _, reason in await reasons(pool)] == [None] * 3
        assert "both count as the agent's" in (await pool.status())["warnings"][0]


async def test_status_and_diagnose_give_the_share_of_calls_left_out_by_reason(pool):
    await score(pool, await open_group(pool))
    await score(pool, await open_group(pool), rewards=(1.0, 1.0))
    assert (await pool.status())["excluded"]["summary"] == "2 of 4 calls (50%): no_signal 50%"
    assert (await pool.status())["warnings"] == [] and await findings(pool) == {}

    await score(pool, await open_group(pool, size=5), rewards=[0.0] * 5, excluded="grammar")
    [failed] = (await open_group(pool, size=1))["episodes"]
    await add_call(pool, failed["id"])
    await pool.episodes.finish(failed["id"], error="the sandbox died")
    await score(pool, await open_group(pool, split="eval"), excluded="eval")

    status, summary = await pool.status(), "8 of 10 calls (80%): grammar 50%, no_signal 20%, episode_failed 10%"
    assert status["excluded"]["reasons"][0]["share"] == pytest.approx(0.5)
    assert f"not trained  of the latest, {summary}" in _describe(status)
    assert "response_format" in status["warnings"][-1]
    finding = (await findings(pool))["excluded_calls"]
    assert summary in finding.evidence and "response_format" in finding.advice
