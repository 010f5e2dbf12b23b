"""Routes are stored with their call, loaded with its group, and deleted once no step can need them."""

from forgeway.types import Routes
from tests.support.pool import add_call, commit, open_group, score, score_ungrouped

ROUTES = Routes(0, 4, b"\x93NUMPY\x00")


async def kept(pool):
    """The tasks whose episodes still have routes after a sweep."""
    await pool.routes.drop_spent()
    rows = await pool._database.fetch("SELECT e.task FROM _routes JOIN _episodes e ON e.id = episode_id")
    return {task for (task,) in rows}


async def test_a_group_has_its_routes_until_it_is_trained(pool):
    await score(pool, await open_group(pool), routes=ROUTES)
    async with pool.trainer_lock() as lock:
        batch = await lock.window.take(1)
        assert [call.routes for episode in batch.groups[0].episodes for call in episode.calls] == [ROUTES] * 2
        assert await kept(pool) == {"task"}
        await commit(pool, lock, batch)
    assert await kept(pool) == set()


async def test_routes_are_deleted_once_they_cannot_be_trained_on(pool):
    await score(pool, await open_group(pool, task="finished"), routes=ROUTES)
    await score(pool, await open_group(pool, task="open"), [1.0], routes=ROUTES)
    await score(pool, await open_group(pool, size=30, task="no signal"), [1.0] * 30, routes=ROUTES)
    await score(pool, await open_group(pool, task="eval", split="eval"), routes=ROUTES)
    await score_ungrouped(pool, "gathering", 1.0, routes=ROUTES)
    await score_ungrouped(pool, "all excluded", 1.0, routes=ROUTES, excluded="bad_logprobs")
    for name in ("unscored", "failed", "expired", "erased"):
        await add_call(pool, name, task=name, routes=ROUTES)
    await pool.episodes.finish("failed", error="it broke")
    await pool.erasure.erase_episode("erased")
    await pool._database.fetch(
        "UPDATE _episodes SET active_at = '2000-01-01', swept_at = '2000-01-01' WHERE id = 'expired'"
    )
    await pool.sweep()
    assert await kept(pool) == {"finished", "open", "gathering", "unscored"}


async def test_a_call_tells_how_far_its_routes_reach_and_a_late_one_adds_none(pool):
    own = await add_call(pool, "episode", task="task", routes=ROUTES, rewards={"format": 1.0})
    passing_on = await add_call(pool, "episode", routes=Routes(3, 3))
    without = await add_call(pool, "episode")
    await pool.episodes.finish("episode", reward=1.0)
    late = await add_call(pool, "episode", routes=ROUTES)
    assert [await pool.routes.covered_tokens(call) for call in (own, passing_on, without, late)] == [4, 3, 0, 0]
