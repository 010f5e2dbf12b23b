import asyncio
import subprocess
from pathlib import Path

import psutil
import pytest

from forgeway.errors import ForgewayError
from forgeway.home import gateway_url, lacks_own_gateway, local_url, publishing_url
from forgeway.pool import EmbeddedPostgres, RunLockRequest, open_pool
from forgeway.pool.db import disk
from forgeway.trainer import versions
from tests.support.stack import make_settings, query
from tests.support.training import add_group, publish, random_group, rows, run_trainer, save_byte_model, until


def copy_home(settings, to, how="-a"):
    subprocess.run(["cp", how, settings.home, to], check=True)
    return settings.model_copy(update={"home": to})


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def train(pool, steps):
    gateway = asyncio.create_task(publish(pool))
    await run_trainer(pool.settings, max_steps=steps)
    gateway.cancel()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A home whose database is running, with one step trained and three groups waiting."""
    folder = tmp_path_factory.mktemp("original")
    values = {"model": save_byte_model(folder / "model"), "train.groups_per_step": 1, "train.keep_versions": 1}
    settings = make_settings(values | {"home": folder / "home"})

    async def fill():
        async with open_pool(settings) as pool:
            for seed in range(4):
                await add_group(pool, random_group(seed))
            await train(pool, 1)
            await pool.runs.lock("run", RunLockRequest(holder="original", host="", pid=1, pid_namespace=""))
            await pool._database.fetch("CHECKPOINT")

    with EmbeddedPostgres(settings.home):
        asyncio.run(fill())
        yield settings


@pytest.mark.parametrize("shared_weights", [False, True])
async def test_training_a_copy_of_a_running_home_leaves_the_original_as_it_was(original, tmp_path, shared_weights):
    before, copy = files_in(original.weights_dir), copy_home(original, tmp_path / "copy")
    if shared_weights:
        (copy.home / "weights").rename(tmp_path / "unused")
        (copy.home / "weights").symlink_to(original.home / "weights")
    async with open_pool(original) as first:
        async with open_pool(copy, create=False) as second:
            assert second.address != first.address
            [(inherited,)] = await rows(second, "SELECT path FROM versions WHERE version = 1")
            assert Path(inherited).parent == copy.weights_dir
            assert (await second.versions.get(1)).name != (await first.versions.get(1)).name
            lock = await second.runs.lock("run", RunLockRequest(holder="copy", host="", pid=2, pid_namespace=""))
            assert lock["holder"] == "copy"
            await train(second, 4)
            assert await rows(second, "SELECT path FROM versions WHERE version IN (1, 2)") == [(None,), (None,)]
        assert (await first.versions.newest()).version == 1
    assert Path(inherited).exists() == shared_weights
    assert not list(copy.weights_dir.glob("step-000002-*"))
    assert before.items() <= files_in(original.weights_dir).items()


async def test_the_trainer_leaves_the_last_room_on_the_disk_to_the_database(original, tmp_path, monkeypatch):
    free = [2 * disk.FULL_BYTES]
    monkeypatch.setattr(disk, "free_bytes", lambda _: free[0])
    monkeypatch.setattr(versions, "RETRY_SECONDS", 0.05)
    async with open_pool(copy_home(original, tmp_path / "copy")) as pool:
        trainer = asyncio.create_task(train(pool, 2))
        await until(pool, "EXISTS (SELECT FROM _processes WHERE report ->> 'problem' LIKE '%too full for another%')")
        assert len(list(pool.settings.weights_dir.glob("step-*"))) == len(list(original.weights_dir.glob("step-*")))
        free[0] = disk.LOW_BYTES
        await trainer


def test_a_copy_tells_its_originals_server_from_its_own_without_looking_into_it(original, tmp_path, monkeypatch):
    def denied(process):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "cwd", denied)
    with EmbeddedPostgres(original.home) as first:
        with EmbeddedPostgres(copy_home(original, tmp_path / "copy").home) as second:
            assert first.url != second.url
        assert query(first.url, "public", "SELECT 1 AS one") == [{"one": 1}]


def test_a_copy_made_of_hard_links_is_refused(original, tmp_path):
    copy = copy_home(original, tmp_path / "copy", "-al")
    with pytest.raises(ForgewayError, match="hard links"), EmbeddedPostgres(copy.home):
        pass
    (copy.home / "postgres/data/global/pg_control").unlink()


def test_a_copy_does_not_find_its_originals_gateway(tmp_path):
    (tmp_path / "home" / "postgres").mkdir(parents=True)
    settings = make_settings({"home": tmp_path / "home"})
    serving = make_settings({"home": settings.home, "gateway.port": 1234})
    with publishing_url(serving):
        with publishing_url(serving):  # a second worker, which ends first
            copy = copy_home(settings, tmp_path / "copy")
        assert (gateway_url(settings), lacks_own_gateway(settings)) == (local_url(serving), False)
        assert (gateway_url(copy), lacks_own_gateway(copy)) == (local_url(copy), True)
    assert not list(settings.home.glob("*.url"))
