import asyncio
from dataclasses import replace

import pytest

from forgeway.advantages import batch_advantages
from forgeway.pool import open_pool
from forgeway.pool.window.rescoring import Correction
from forgeway.types import Routes
from tests.support.pool import add_call, open_group, publish, score, some_weights


@pytest.fixture
async def pool(settings):
    train = settings.train.model_copy(update={"checkpoint_every": 3})
    async with open_pool(settings.model_copy(update={"train": train})) as opened:
        yield opened


async def take_steps(pool, count):
    """Every third is a checkpoint. Returns the last batch."""
    async with pool.trainer_lock() as lock:
        for _ in range(count):
            await score(pool, await open_group(pool), routes=Routes(0, 4, b"routes"))
            batch = await asyncio.wait_for(lock.window.take(1), 60)
            await lock.steps.commit(
                batch,
                replace(some_weights(), checkpoint=batch.step % 3 == 0),
                advantages=batch_advantages(batch.groups, pool.settings.reward),
                metrics={"learning_rate": 1e-5 / 3},
                config={"train": {"loss": "ppo"}},
            )
            await publish(pool)
    return batch


async def column(pool, sql):
    return [value for (value,) in await pool._database.fetch(sql)]


async def test_a_step_is_read_back_as_it_was_trained_whatever_has_changed_since(pool):
    [group] = (await take_steps(pool, 1)).groups
    first, second = group.episodes
    await add_call(pool, first.id)
    await pool._database.fetch("UPDATE _calls SET delivered = false WHERE episode_id = $1", second.id)
    await pool.rescoring.rescore([Correction(id=first.id, reward=7.0, reason="wrong")])

    step = await pool.committed_steps.load(1)
    assert [episode.calls for episode in step.groups[0].episodes] == [first.calls, second.calls]
    assert step.advantages == batch_advantages([group], pool.settings.reward)
    assert (step.learning_rate, step.train, step.lost_calls) == (1e-5 / 3, {"loss": "ppo"}, 0)

    await pool.erasure.erase_episode(first.id)
    step = await pool.committed_steps.load(1)
    assert ([episode.id for episode in step.groups[0].episodes], step.lost_calls) == ([second.id], 1)


async def test_the_episodes_that_a_replay_needs_are_pruned_only_once_a_checkpoint_covers_them(pool):
    steps_with_episodes = "SELECT DISTINCT step FROM groups g JOIN episodes e ON e.group_id = g.id ORDER BY 1"
    await take_steps(pool, 5)
    await pool.pruning.prune(seconds=0, max_bytes=0, dry_run=False)
    assert await column(pool, steps_with_episodes) == [4, 5]
    await pool.versions.note_checkpoint((await pool.versions.newest()).path)
    await pool.pruning.prune(seconds=0, max_bytes=0, dry_run=False)
    assert await column(pool, steps_with_episodes) == []


async def test_routes_outlive_their_step_until_a_checkpoint_covers_it(pool):
    async def steps_with_routes():
        await pool.routes.drop_spent()
        steps = {number: await pool.committed_steps.load(number) for number in range(1, 6)}
        return [number for number, step in steps.items() if step.groups[0].episodes[0].calls[0].routes]

    await take_steps(pool, 5)
    assert await steps_with_routes() == [4, 5]
    await pool.versions.note_checkpoint((await pool.versions.newest()).path)
    assert await steps_with_routes() == []


async def test_a_checkpoint_is_kept_for_as_long_as_a_kept_version_needs_it(pool):
    async def kept_after_pruning(keep, every=None):
        await pool.versions.prune(keep, every)
        return await column(pool, "SELECT version FROM versions WHERE path IS NOT NULL ORDER BY 1")

    await take_steps(pool, 8)
    assert await kept_after_pruning(1, every=5) == [3, 5, 6, 8]
    copy = await pool.versions.rollback(5)
    await publish(pool)
    assert not copy.checkpoint
    assert await kept_after_pruning(1) == [3, 9]
    await pool.versions.note_checkpoint(copy.path)
    assert await kept_after_pruning(1) == [9]
