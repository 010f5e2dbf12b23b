import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgeway.pool import Fault, Selection, open_pool
from forgeway.pool.window.lineage import in_lineage_order
from tests.support.pool import add_call, jump_clock, open_group, score, score_ungrouped, states

DAY = 86400


@pytest.mark.parametrize("seconds", [30 * DAY, -30 * DAY])
async def test_a_jump_of_the_clock_expires_nothing_and_puts_off_no_deadline(pool, seconds):
    group = await open_group(pool)
    await add_call(pool, group["episodes"][0]["id"])
    await add_call(pool, "waits for its reward", task="t")
    await score_ungrouped(pool, "waits for its peers", 1.0)
    async with open_pool(pool.settings) as other_gateway:
        for gateway in (pool, other_gateway):
            await gateway.sweep()
        await jump_clock(pool._database, seconds)
        for gateway in (other_gateway, pool):
            await gateway.sweep()
    assert await states(pool) == ["open"]
    [(expired, left, idle)] = await pool._database.fetch(
        """SELECT count(*) FILTER (WHERE state = 'expired'), (SELECT deadline - now() FROM _groups), now() - max(active_at)
           FROM _episodes WHERE state <> 'scored'"""
    )
    assert expired == 0 and 0 <= idle.total_seconds() < 60
    assert left.total_seconds() == pytest.approx(pool.settings.window.deadline_seconds, abs=60)
    await score(pool, group)
    async with pool.trainer_lock() as lock:
        assert all(episode.seconds < 60 for episode in (await lock.window.take(1)).groups[0].episodes)


async def test_time_in_which_no_gateway_ran_is_not_taken_for_a_jump(pool):
    await open_group(pool)
    await jump_clock(pool._database, 30 * DAY)
    await pool.sweep()
    assert await states(pool) == ["too_few"]


async def test_a_retry_makes_a_fault_good_although_the_clock_stepped_back(pool):
    episode = (await open_group(pool))["episodes"][0]["id"]
    await pool.sweep()
    await pool.faults.add(Fault(episode_id=episode, model="policy", error="a 500", authorized=True))
    await jump_clock(pool._database, -3600)
    await pool.sweep()
    await add_call(pool, episode)
    assert (await pool.episodes.finish(episode, reward=1.0))["state"] == "scored"


@pytest.mark.parametrize("stored_by", ["this release", "0.1.0"])
async def test_a_call_follows_its_base_although_the_clock_stepped_back(pool, stored_by):
    group = await open_group(pool)
    episode = group["episodes"][0]["id"]
    base = await add_call(pool, episode)
    await jump_clock(pool._database, -3600)
    calls = [base, await add_call(pool, episode, base_id=base, parent_id=base, base_tokens=5)]
    assert [row["id"] for row in await pool._database.fetch("SELECT id FROM calls ORDER BY created_at")] == calls
    if stored_by == "0.1.0":
        await pool._database.fetch("UPDATE _calls SET created_at = now() WHERE base_id = $1", base)
    assert [call["id"] for call in await pool.records.calls(episode, limit=10)] == calls
    [(_, exported)] = [found async for found in pool.records.stream(Selection(), tokens=False)]
    assert [call["id"] for call in exported] == calls
    await score(pool, group)
    async with pool.trainer_lock() as lock:
        [loaded] = [one for one in (await lock.window.take(1)).groups[0].episodes if one.id == episode]
    assert [call.id for call in loaded.calls if call.id in calls] == calls


@given(st.lists(st.integers(0, 100), max_size=12), st.randoms())
def test_lineage_order_puts_each_base_first_and_keeps_an_order_that_does(draws, rng):
    calls = [(str(n), str(draw % n) if n and draw % 4 else None) for n, draw in enumerate(draws)]
    assert in_lineage_order(calls, lambda call: call) == calls
    ordered = in_lineage_order(rng.sample(calls, len(calls)), lambda call: call)
    ids = [call_id for call_id, _ in ordered]
    assert sorted(ordered) == sorted(calls)
    assert all(base is None or ids.index(base) < ids.index(call_id) for call_id, base in ordered)
