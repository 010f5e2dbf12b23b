"""Postgres servers that are not set up as the embedded one is."""

import asyncio
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import pytest

from forgeway.errors import ForgewayError
from forgeway.pool import Unavailable, open_pool
from forgeway.pool.db import database as database_module
from forgeway.pool.db.binaries import unprivileged_account
from forgeway.pool.db.database import open_database
from forgeway.up.ports import free_port
from tests.chaos.proxy import Proxy
from tests.support.pool import add_call, commit, open_group, score, states
from tests.support.stack import eventually, query, run_command

PGBOUNCER = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
needs_pgbouncer = pytest.mark.skipif(not PGBOUNCER, reason="apt install pgbouncer")


@contextmanager
def pgbouncer(database_url, *lines):
    url, port, account = urlsplit(database_url), free_port(), unprivileged_account()

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "users").write_text(f'"{url.username}" "{url.password}"\n')
        own = ["listen_addr=127.0.0.1", f"listen_port={port}", "unix_socket_dir=", f"auth_file={folder}/users"]
        sections = ["[databases]", f"* = host=127.0.0.1 port={url.port}", "[pgbouncer]", *own, *lines]
        (folder / "ini").write_text("\n".join(sections))
        if account:
            shutil.chown(folder, account.pw_uid)
        with subprocess.Popen([PGBOUNCER, "-q", folder / "ini"], user=account and account.pw_uid) as process:
            try:
                eventually(listens, 20)
                yield database_url.replace(f":{url.port}/", f":{port}/")
            finally:
                process.terminate()


async def take_a_step(pool):
    """Both episodes of the group finish at once."""
    group = await open_group(pool)
    for episode in group["episodes"]:
        await add_call(pool, episode["id"])
    await asyncio.gather(*(pool.episodes.finish(one["id"], reward=n) for n, one in enumerate(group["episodes"])))
    assert (await states(pool))[-1] == "finished"
    async with pool.trainer_lock() as lock:
        await commit(pool, lock, await lock.window.take(1))


@needs_pgbouncer
@pytest.mark.parametrize("line", ["", "ignore_startup_parameters = search_path,jit,options"])
async def test_behind_pgbouncer_in_session_mode_each_experiment_keeps_to_its_schema(new_settings, database_url, line):
    with pgbouncer(database_url, "pool_mode = session", line) as url:
        first, second = new_settings({"database_url": url}), new_settings({"database_url": url})
        async with open_pool(first) as one, open_pool(second) as other:
            await take_a_step(one)
            await add_call(other, "other", task="t")
            async with one.fleet.session() as leader, one.fleet.session() as follower:
                assert (await leader.try_to_lead(), await follower.try_to_lead()) == (True, False)
        if line:
            assert first.db_schema in run_command("sql", settings=first, input="SELECT current_schema();").stdout
    counts = [query(database_url, one.db_schema, "SELECT count(*) FROM calls") for one in (first, second)]
    assert counts == [[{"count": 2}], [{"count": 1}]]


@needs_pgbouncer
@pytest.mark.parametrize(("mode", "round_robin"), [("transaction", 0), ("transaction", 1), ("statement", 0)])
async def test_a_pooler_that_shares_sessions_is_refused(database_url, mode, round_robin):
    lines = f"pool_mode = {mode}", f"server_round_robin = {round_robin}", "min_pool_size = 2"
    with pgbouncer(database_url, *lines) as url, pytest.raises(ForgewayError, match="pool_mode = session"):
        await open_database(url, "public")


@pytest.fixture
def new_role(database_url):
    """The URL of a new role that may make schemas, after these ALTER ROLE clauses."""

    def make(*clauses):
        name, url = f"r{uuid.uuid4().hex}", urlsplit(database_url)
        query(database_url, "public", f"CREATE ROLE {name} LOGIN PASSWORD 'p@ss/w#rd'")
        query(database_url, "public", f"GRANT CREATE ON DATABASE postgres TO {name}")
        for clause in clauses:
            query(database_url, "public", f"ALTER ROLE {name} {clause}")
        return database_url.replace(f"{url.username}:{url.password}", f"{name}:p@ss/w#rd")

    return make


@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
async def test_the_servers_defaults_do_not_matter(new_settings, new_role, isolation):
    url = new_role(
        f"SET default_transaction_isolation = '{isolation}'",
        "SET statement_timeout = '500ms'",
        "SET lock_timeout = '1ms'",
        "SET timezone = 'Asia/Kathmandu'",
        "SET datestyle = 'German'",
        "SET search_path = 'nowhere'",
        "SET standard_conforming_strings = off",
    )
    async with open_pool(new_settings({"database_url": url})) as pool:
        await take_a_step(pool)
        [(timeout, text)] = await pool._database.fetch(
            "SELECT current_setting('statement_timeout'), _readable($1::json) ->> 0", r'["\\u0000 \u0000"]'
        )
    assert (timeout, text) == ("0", "\\u0000 \ufffd")


async def test_workers_share_the_connections_that_the_server_allows(database_url, new_role):
    async def connections(url, workers):
        return workers * (2 * (await open_database(url, "public", workers=workers)).pool_size + 1)

    assert await connections(database_url, 6) == 78
    assert await connections(database_url, 12) <= 87
    assert await connections(new_role("CONNECTION LIMIT 40"), 6) == 30
    with pytest.raises(
        ForgewayError, match=r"need 110 connections, but the database allows 97; lower gateway\.workers"
    ):
        await connections(database_url, 20)


async def while_locked(database_url, lock, work):
    """Run `work`, and hold it up for longer than a statement may take."""
    holder = await asyncpg.connect(database_url)
    await holder.execute(f"BEGIN; {lock}")
    task = asyncio.create_task(work)
    while not task.done() and not await holder.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"):
        await asyncio.sleep(0.02)
    await asyncio.sleep(1.5 * database_module.STATEMENT_SECONDS)
    await holder.close()
    return await task


async def test_a_migration_and_a_groups_tokens_may_take_any_time(settings, database_url, monkeypatch):
    async def migrate():
        async with open_pool(settings):
            pass

    monkeypatch.setattr(database_module, "STATEMENT_SECONDS", 1)
    lock = f"SELECT pg_advisory_xact_lock(hashtext('forgeway migrate {settings.db_schema}'))"
    await while_locked(database_url, lock, migrate())
    async with open_pool(settings) as pool, pool.trainer_lock() as trainer:
        await score(pool, await open_group(pool))
        batch = await while_locked(database_url, f"LOCK {settings.db_schema}._rewards", trainer.window.take(1))
    assert len(batch.groups[0].episodes) == 2


async def test_a_long_transaction_ends_when_the_server_goes_silent(database_url, monkeypatch):
    monkeypatch.setattr(database_module, "STATEMENT_SECONDS", 0.2)
    async with Proxy(urlsplit(database_url).port) as network:
        database = await open_database(database_url.replace(f":{network.ports[0]}/", f":{network.port}/"), "public")
        with pytest.raises(Unavailable):
            async with asyncio.timeout(20), database.long_transaction() as tx:
                network.flowing.clear()
                await tx.run("SELECT")
        await database.close()


def test_a_table_that_a_quota_keeps_from_growing_is_a_full_disk_and_not_a_bug():
    database = database_module.Database("postgresql://db/forgeway", "public")
    database.raise_if_lost(asyncpg.PostgresError.new({"C": "XX000", "M": "cache lookup failed", "R": "other"}))
    with pytest.raises(Unavailable, match="disk of the database at db is full"):
        database.raise_if_lost(asyncpg.PostgresError.new({"C": "XX000", "M": "could not extend file", "R": "mdextend"}))
