"""A gateway reads the fleet's state only when it may have changed."""

import asyncio

import pytest

from forgeway.pool import Unavailable, fleet, open_pool
from tests.support.pool import commit, open_group, publish, score


@pytest.fixture(autouse=True)
def only_notifications(monkeypatch):
    monkeypatch.setattr(fleet, "LEASE_SECONDS", 7200.0)
    monkeypatch.setattr(fleet, "_REREAD_SECONDS", 3600.0)


async def until_read(session, condition):
    async with asyncio.timeout(60):
        while not condition(await session.read()):
            await asyncio.sleep(0.01)


async def test_a_session_hears_of_versions_leases_and_engines_without_asking(pool):
    async with open_pool(pool.settings) as other, pool.fleet.session() as ours, other.fleet.session() as theirs:
        assert await ours.read() is await ours.read()
        await theirs.renew_lease([0], "a lease")
        await until_read(ours, lambda state: state.leases == ["a lease"])
        await theirs.publish('{"url": {}}', [0])
        await until_read(ours, lambda state: "url" in state.engines)
        await score(pool, await open_group(pool))
        async with pool.trainer_lock() as lock:
            await commit(pool, lock, await lock.window.take(1))
        await until_read(ours, lambda state: state.unreleased)
        await publish(pool)
        await until_read(ours, lambda state: state.live == 1)
        await theirs.leave()
        await until_read(ours, lambda state: not state.leases)


async def test_a_session_that_has_lost_its_connection_gives_no_old_state(pool):
    with pytest.raises(Unavailable, match="closed"):
        async with pool.fleet.session() as session:
            await session.read()
            await pool._database.fetch("SELECT pg_terminate_backend($1)", session._connection.get_server_pid())
            await until_read(session, lambda _: False)
