"""A process that freezes inside a transaction holds up nobody for long."""

import pytest

from forgeway.pool import open_pool
from forgeway.pool.db import database


@pytest.mark.parametrize("preparing", [True, False])
async def test_a_frozen_process_loses_the_windows_lock_where_postgres_does_not_end_it(settings, monkeypatch, preparing):
    async with open_pool(settings) as frozen_pool, frozen_pool._database.session() as frozen:
        await frozen.execute("SET idle_in_transaction_session_timeout = 0; BEGIN; SELECT FROM _experiment FOR UPDATE")
        if preparing:
            await frozen.prepare("SELECT $1::int")

        monkeypatch.setattr(database, "STATEMENT_SECONDS", 1)
        async with open_pool(settings) as pool, pool.retrying(10).trainer_lock() as lock:
            assert await lock.steps.count() == 0
        assert frozen.is_closed()
