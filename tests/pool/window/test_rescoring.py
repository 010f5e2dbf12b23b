"""Corrected rewards, in every state that their group can be in."""

import pytest

from forgeway.pool import Conflict, Correction, NotFound, open_pool
from forgeway.settings import WindowSettings
from tests.support.in_process import whole_database
from tests.support.pool import commit, open_group, publish, score, states


@pytest.fixture
def settings(new_settings):
    return new_settings({"window.max_lag": 1})


async def scored_group(pool, rewards, **fields):
    group = await open_group(pool, **fields)
    await score(pool, group, rewards)
    return [episode["id"] for episode in group["episodes"]]


async def rescore(pool, episode_id, reward, reason="a bug"):
    (rescored,) = await pool.rescoring.rescore([Correction(id=episode_id, reward=reward, reason=reason)])
    return rescored


async def train_a_step(pool, lock, version=0):
    group = await open_group(pool)
    await score(pool, group, version=version)
    await commit(pool, lock, await lock.window.take(1))
    await publish(pool)
    return group["episodes"][0]["id"]


def rewards(batch):
    return [[episode.reward for episode in group.episodes] for group in batch.groups]


async def test_a_step_in_progress_is_taken_again_with_the_new_reward(pool):
    first, _ = await scored_group(pool, [0, 1])
    async with pool.trainer_lock() as lock:
        batch = await lock.window.take(1)
        rescored = await rescore(pool, first, 2)
        assert (rescored.old_reward, rescored.group_state, rescored.first_trained_version) == (0, "claimed", None)
        assert await commit(pool, lock, batch) is None
        again = await lock.window.take(1)
        assert rewards(again) == [[2, 1]]
        assert await commit(pool, lock, again)


async def test_a_group_loses_or_regains_its_signal_and_returns_at_the_tail(pool):
    equal, _ = await scored_group(pool, [1, 1])
    differing, _ = await scored_group(pool, [0, 1])
    await scored_group(pool, [0, 3])
    assert (await rescore(pool, differing, 1)).drop_reason == "no_signal"
    assert (await rescore(pool, equal, 0)).group_state == "finished"
    async with pool.trainer_lock() as lock:
        assert rewards(await lock.window.take(2)) == [[0, 3], [0, 1]]


async def test_a_dropped_group_returns_only_within_the_staleness_limit(pool):
    early, _ = await scored_group(pool, [1, 1])
    late, _ = await scored_group(pool, [1, 1])
    async with pool.trainer_lock() as lock:
        await train_a_step(pool, lock)
        await score(pool, await open_group(pool), version=1)
        assert (await rescore(pool, early, 0)).group_state == "finished"
        await commit(pool, lock, await lock.window.take(1))
        await publish(pool)
        assert (await rescore(pool, late, 0)).drop_reason == "stale"
        assert await lock.window._fill(1) == "waiting"
    assert await states(pool) == ["stale", "trained", "trained", "stale"]


async def test_a_trained_episode_names_its_version_and_one_that_can_still_be_rolled_back_to(pool):
    async with pool.trainer_lock() as lock:
        episodes = [await train_a_step(pool, lock, version) for version in range(3)]
    assert (await rescore(pool, episodes[1], 5)).first_trained_version == 2
    assert await states(pool) == ["trained"] * 3
    assert await pool.rescoring.roll_back_to([2, 3]) == 1
    await pool.versions.prune(keep=2, every=None)
    assert await pool.rescoring.roll_back_to([2]) == 0
    await pool.versions.rollback(2)
    assert await pool.rescoring.roll_back_to([3]) is None


async def test_a_repeated_correction_is_stored_once_and_all_are_erased_with_their_episode(pool):
    first, second = await scored_group(pool, [0, 1], task_row={"answer": "a secret row"})
    answers = [await rescore(pool, first, reward, "a secret reason") for reward in (2, 2, 3)]
    assert answers[0] == answers[1]
    history = await pool.rescoring.history(first)
    assert [(one["old_reward"], one["new_reward"]) for one in history] == [(0, 2), (2, 3)]
    await pool.erasure.erase_episode(first)
    left = await whole_database(pool)
    assert "a secret reason" not in left and "a secret row" in left
    await pool.erasure.erase_episode(second)
    assert "a secret" not in await whole_database(pool)


async def test_pruning_a_groups_episodes_frees_its_row(pool):
    await scored_group(pool, [1, 1], task_row={"answer": "pruned"})
    await scored_group(pool, [0, 1], task_row={"answer": "queued"})
    await pool.pruning.prune(seconds=0, max_bytes=None, dry_run=False)
    rows = await pool._database.fetch("SELECT task_row ->> 'answer' FROM groups ORDER BY position")
    assert [row[0] for row in rows] == [None, "queued"]


async def test_only_a_scored_episode_can_be_rescored(pool):
    failed, still_open = (await open_group(pool))["episodes"]
    await pool.episodes.finish(failed["id"], reward=1)  # it made no call
    for episode_id, error in ((failed["id"], Conflict), (still_open["id"], Conflict), ("nothing", NotFound)):
        with pytest.raises(error):
            await rescore(pool, episode_id, 0)


async def test_a_corrected_group_is_judged_by_the_gateways_settings_and_not_the_callers(pool):
    first, _ = await scored_group(pool, [1, 1])
    async with pool.trainer_lock() as lock:
        await train_a_step(pool, lock)
    strict = pool.settings.model_copy(update={"window": WindowSettings(max_lag=0)})
    async with open_pool(strict) as gateways:
        await gateways.rescoring.record_rules()
    assert (await rescore(pool, first, 0)).drop_reason == "stale"
