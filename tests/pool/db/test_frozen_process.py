"""A process that freezes inside a transaction holds up nobody for long."""

from forgeway.pool import open_pool
from forgeway.pool.db import database


async def test_a_process_that_froze_while_preparing_a_statement_loses_the_windows_lock(settings, monkeypatch):
    async with open_pool(settings) as frozen_pool, frozen_pool._database.session() as frozen:
        await frozen.execute("BEGIN; SELECT FROM _experiment FOR UPDATE")
        await frozen.prepare("SELECT $1::int")  # no idle timeout of Postgres' runs from here on

        monkeypatch.setattr(database, "STATEMENT_SECONDS", 1)
        async with open_pool(settings) as pool, pool.retrying(10).trainer_lock() as lock:
            assert await lock.steps.count() == 0
        assert frozen.is_closed()
