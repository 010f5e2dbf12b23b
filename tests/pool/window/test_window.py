import asyncio
import random
from contextlib import suppress

import pytest

from forgeway.errors import ForgewayError
from forgeway.pool import Conflict, Superseded, open_pool
from tests.support.pool import add_call, commit, open_group, publish, score, score_ungrouped, some_weights, states


@pytest.fixture
def settings(new_settings, request):
    usual = {"window.capacity": 4, "window.fraction": 0.5, "window.group_size": 2, "train.flush_seconds": 1000}
    return new_settings(usual | getattr(request, "param", {}))


def having(**values):
    return pytest.mark.parametrize("settings", [{k.replace("__", "."): v for k, v in values.items()}], indirect=True)


async def nothing_is_taken(lock, size=1):
    with suppress(TimeoutError):
        await asyncio.wait_for(lock.window.take(size), 0.5)
        return False
    return True


async def test_admission_waits_for_the_head_and_the_trainer_stays_within_the_width(pool):
    groups = [await open_group(pool) for _ in range(5)]
    assert [group and group["position"] for group in groups] == [0, 1, 2, 3, None]
    for group in groups[1:4]:
        await score(pool, group)
    async with pool.trainer_lock() as lock:
        assert await nothing_is_taken(lock, 3)
        assert await states(pool) == ["open", "claimed", "finished", "finished"]
        assert await open_group(pool) is None
        await score(pool, groups[0])
        assert [group.position for group in (await lock.window.take(3)).groups] == [0, 1, 2]
    assert (await open_group(pool))["position"] == 4


async def test_groups_opened_together_get_consecutive_positions(pool):
    groups = await asyncio.gather(*(open_group(pool) for _ in range(12)))
    assert sorted(group["position"] for group in groups if group) == [0, 1, 2, 3]


async def test_episodes_that_finish_together_close_their_group(pool):
    group = await open_group(pool, size=8)
    calls = [await add_call(pool, episode["id"]) for episode in group["episodes"]]
    await asyncio.gather(*(pool.episodes.finish(call, reward=at) for at, call in enumerate(calls)))
    assert await states(pool) == ["finished"]


async def test_groups_with_no_signal_free_their_slots_and_still_count_in_the_reward(pool):
    for _ in range(9):
        await score(pool, await open_group(pool, size=6), [0.7] * 6)
    await score(pool, await open_group(pool, size=1), [0.7])
    assert await states(pool) == ["no_signal"] * 9 + ["too_few"]
    assert "equal rewards" in (await pool.status())["warnings"][0]
    await score(pool, await open_group(pool), [0.0, 2.8])
    async with pool.trainer_lock() as lock:
        metrics = await commit(pool, lock, await lock.window.take(1))
    assert metrics["no_signal_fraction"] == 9 / 11
    assert metrics["reward_mean"] == pytest.approx((55 * 0.7 + 2.8) / 57)


async def test_a_process_reward_is_a_signal_and_a_failed_episode_does_not_count_as_zero(pool):
    group = await open_group(pool, size=3)
    calls = [await add_call(pool, episode["id"]) for episode in group["episodes"]]
    await pool.episodes.reward_call(calls[0], 0.5, "style")
    await pool.episodes.finish(calls[2], error="the sandbox did not start")
    for call in calls[:2]:
        await pool.episodes.finish(call, reward=1.0)
    async with pool.trainer_lock() as lock:
        await commit(pool, lock, await lock.window.take(1))
    assert dict(await pool._database.fetch("SELECT id, advantage FROM calls")) == dict(
        zip(calls, [0.25, -0.25, None], strict=True)
    )


@having(window__lease_seconds=2)
async def test_an_idle_episode_expires_and_its_group_trains_without_it(pool):
    group = await open_group(pool, size=3)
    await score(pool, group)
    await pool.sweep()
    assert await states(pool) == ["open"]
    await asyncio.sleep(2.1)
    await pool.sweep()
    with pytest.raises(Conflict, match="lease_seconds"):
        await pool.episodes.finish(group["episodes"][2]["id"], reward=1.0)
    async with pool.trainer_lock() as lock:
        assert len((await lock.window.take(1)).groups[0].episodes) == 2


@having(window__lease_seconds=2, window__deadline_seconds=4)
async def test_an_active_episode_keeps_its_group_from_idling_but_not_past_the_deadline(pool):
    first, second = (await open_group(pool))["episodes"]
    await asyncio.sleep(2.1)
    await pool.episodes.heartbeat(first["id"])
    await pool.sweep()
    assert (await pool.episodes.heartbeat(second["id"]))["state"] == "open"
    await asyncio.sleep(2)
    await pool.episodes.heartbeat(first["id"])
    await pool.sweep()
    with pytest.raises(Conflict, match="deadline_seconds"):
        await pool.episodes.finish(first["id"], reward=1.0)
    assert await states(pool) == ["too_few"]


@having(train__flush_seconds=0.2)
async def test_a_short_batch_is_trained_only_once_nothing_is_open(pool):
    await score(pool, await open_group(pool))
    slow = await open_group(pool)
    async with pool.trainer_lock() as lock:
        assert await nothing_is_taken(lock, 3)
        await score(pool, slow)
        assert len((await lock.window.take(3)).groups) == 2


async def test_no_step_starts_while_two_versions_wait_to_go_live(pool):
    async with pool.trainer_lock() as lock:
        for _ in range(3):
            await score(pool, await open_group(pool))
        for _ in range(2):
            await commit(pool, lock, await lock.window.take(1))
        assert await nothing_is_taken(lock)
        await publish(pool)
        assert (await lock.window.take(1)).lags == [2]


async def test_a_repeated_commit_is_one_step(pool):
    await score(pool, await open_group(pool))
    async with pool.trainer_lock() as lock:
        batch, weights = await lock.window.take(1), some_weights()
        assert await commit(pool, lock, batch, weights) == await commit(pool, lock, batch, weights)
        assert await commit(pool, lock, batch) is None
        assert await lock.steps.count() == 1


async def test_a_replaced_trainer_cannot_commit_and_its_batch_is_trained_once(pool, settings):
    await score(pool, await open_group(pool))
    async with pool.trainer_lock() as old:
        batch = await old.window.take(1)
    async with open_pool(settings) as other, other.trainer_lock() as new:
        assert (await pool.status())["head"] == 0
        with pytest.raises(Superseded):
            await commit(pool, old, batch)
        await commit(other, new, await new.window.take(1))
        with pytest.raises(ForgewayError, match="already has a trainer"):
            await pool.trainer_lock().__aenter__()
    assert [tuple(row) for row in await pool._database.fetch("SELECT state, step FROM groups")] == [("trained", 1)]


async def test_a_batch_that_keeps_failing_is_tried_group_by_group(pool):
    groups = [await open_group(pool) for _ in range(3)]
    for group in groups:
        await score(pool, group)
    async with pool.trainer_lock() as lock:
        while (await states(pool))[-1] != "trained":
            batch = await lock.window.take(3)
            if any(group.id == groups[1]["id"] for group in batch.groups):
                await lock.window.release(batch, failed=True)
            else:
                await commit(pool, lock, batch)
                await publish(pool)
    assert await states(pool) == ["trained", "failed_step", "trained"]


@having(window__gather_seconds=1)
async def test_episodes_without_a_group_gather_by_task_and_a_single_one_is_reported(pool):
    for task, reward in (("a", 0), ("b", 1), ("a", 1)):
        await score_ungrouped(pool, task, reward)
    await asyncio.sleep(1)
    await pool.sweep()
    assert await states(pool) == ["finished", "too_few"]
    assert "stayed single" in (await pool.status())["warnings"][0]


@having(reward__baseline="domain")
async def test_tasks_that_never_repeat_gather_by_domain(pool):
    for task, domain, reward in (("a", "x", 0), ("b", "y", 0), ("c", "x", 1)):
        await score_ungrouped(pool, task, reward, domain)
    grouped = await pool._database.fetch("SELECT task FROM episodes WHERE group_id IS NOT NULL ORDER BY task")
    assert [task for (task,) in grouped] == ["a", "c"]


async def test_gathered_and_opened_groups_take_turns_to_enter_the_queue(pool):
    for reward in (0, 1) * 3:
        await score_ungrouped(pool, "gathered", reward)
    while await open_group(pool, task="admitted"):
        pass
    order = await pool._database.fetch("SELECT task FROM groups WHERE position IS NOT NULL ORDER BY position")
    assert [task for (task,) in order] == ["gathered", "admitted"] * 2


@having(window__max_lag=0)
async def test_a_gathered_group_that_is_too_old_is_dropped(pool):
    await score(pool, await open_group(pool))
    for reward in (0, 1):
        await score_ungrouped(pool, "old", reward)
    await pool.sweep()
    async with pool.trainer_lock() as lock:
        await commit(pool, lock, await lock.window.take(1))
        assert await nothing_is_taken(lock)
    assert await states(pool) == ["trained", "stale"]


@having(window__feedback_seconds=0.2)
async def test_an_episode_that_nobody_scores_expires(pool):
    await add_call(pool, "forgotten", task="t")
    await asyncio.sleep(0.3)
    await pool.sweep()
    with pytest.raises(Conflict, match="feedback_seconds"):
        await pool.episodes.finish("forgotten", reward=1.0)


@having(train__flush_seconds=0.2)
async def test_slow_and_quick_groups_are_each_trained_once_through_trainer_crashes(pool):
    rng = random.Random(0)

    async def roll_out(seconds):
        while not (group := await open_group(pool)):
            await asyncio.sleep(0.05)
        await asyncio.sleep(seconds)
        await score(pool, group)

    async def train():
        trained = []
        while len(trained) < 16:
            async with pool.trainer_lock() as lock:
                batch = await lock.window.take(3)
                if rng.random() < 0.7 and await commit(pool, lock, batch):
                    trained += [group.position for group in batch.groups]
                    await publish(pool)
        return trained

    trained, *_ = await asyncio.wait_for(asyncio.gather(train(), *(roll_out(s) for s in [0.02, 0.3] * 8)), 120)
    assert sorted(trained) == list(range(16))


async def test_groups_that_are_claimed_ahead_hold_back_admission_until_the_step_is_committed(new_settings):
    async with open_pool(new_settings({"window.capacity": 1})) as pool, pool.trainer_lock() as lock:
        await score(pool, await open_group(pool))
        batch = await lock.window.take(1)
        await score(pool, await open_group(pool))
        ahead = await lock.window.claim_ahead(batch, 1)
        assert ahead and await open_group(pool) is None
        await commit(pool, lock, batch)
        assert (await lock.window.take(1)).groups == ahead
        assert await open_group(pool)
