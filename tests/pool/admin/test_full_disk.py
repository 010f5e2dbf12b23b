import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace

import pytest

from benchmarks.big_pool import fill
from forgeway.pool import EmbeddedPostgres, open_pool
from forgeway.pool.db import disk
from tests.support.in_process import gateway_here
from tests.support.pool import commit, open_group, publish, score, some_weights
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import make_settings, run_command

MIB = 2**20


async def take_steps(pool, count, checkpoint_bytes, suffix=""):
    async with pool.trainer_lock() as lock:
        for _ in range(count):
            await score(pool, await open_group(pool))
            batch = await lock.window.take(1)
            folder = pool.settings.weights_dir / f"step-{batch.step}{suffix}"
            folder.mkdir(parents=True)
            (folder / "weights").write_bytes(bytes(checkpoint_bytes))
            await commit(pool, lock, batch, replace(some_weights(), path=folder))
            await publish(pool)


@pytest.mark.parametrize(
    ("keep_versions", "keep_every", "steps"), [(None, None, 9), (2, None, 90), (20, None, 9), (2, 10, 49)]
)
def test_the_steps_that_fit_follow_from_what_is_kept(keep_versions, keep_every, steps):
    growth = disk.Growth(checkpoint=10, episodes=1, folders=2, keep_versions=keep_versions, keep_every=keep_every)
    assert growth.steps_that_fit(100, horizon=200) == steps
    assert growth.steps_that_fit(100, horizon=steps) is None


async def test_status_warns_long_before_the_disk_fills_and_prune_deletes_checkpoints(pool, monkeypatch):
    await take_steps(pool, 3, MIB)
    assert not any("disk" in warning for warning in (await pool.status())["warnings"])
    monkeypatch.setattr(disk, "free_bytes", lambda _: disk.FULL_BYTES + 150 * MIB)
    assert "will be full in about 150 steps" in (await pool.status())["warnings"][0]
    assert (await pool.pruning.prune_versions(1, None, dry_run=True)).sizes == [MIB, MIB]
    assert (await pool.pruning.prune_versions(1, None)).sizes == [MIB, MIB]
    assert [folder.name for folder in pool.settings.weights_dir.iterdir()] == ["step-3"]


async def test_prune_keeps_the_checkpoints_that_the_trainers_keep_every_kept(pool):
    await take_steps(pool, 3, 1)
    await pool._database.fetch("""UPDATE _steps SET config = '{"train": {"keep_every": 2}}'""")
    assert "deleted 1 checkpoints" in run_command("prune", "--keep-versions", "1", settings=pool.settings).stdout
    assert sorted(folder.name for folder in pool.settings.weights_dir.iterdir()) == ["step-2", "step-3"]


async def test_a_restored_dump_in_its_originals_home_deletes_only_the_checkpoints_that_it_wrote(pool):
    await take_steps(pool, 2, 1)
    await pool._database.fetch("UPDATE _experiment SET place = '1/1'")  # as in a dump of another database
    pruned = run_command("prune", "--keep-versions", "1", settings=pool.settings)
    assert f"gave up {pool.settings.weights_dir}/step-1 without deleting it" in pruned.stdout
    token = await pool.experiment.token()
    await take_steps(pool, 2, 1, suffix=f"-{token}-0")
    await pool.pruning.prune_versions(1, None)
    kept = sorted(folder.name for folder in pool.settings.weights_dir.iterdir())
    assert kept == ["step-1", "step-2", f"step-4-{token}-0"]


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "small", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a file system is not allowed here")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill_up(folder):
    with suppress(OSError), (folder / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(MIB))


@pytest.mark.slow
async def test_a_full_disk_is_named_and_prune_makes_room_on_it(small_disk):
    with ScriptedEngine() as engine:
        settings = make_settings({"home": small_disk / "home", "engine.urls": [engine.url]})
        with EmbeddedPostgres(settings.home) as postgres:
            fill(postgres.url, "big", 40_000)
            async with open_pool(settings) as pool:
                await take_steps(pool, 3, 10 * MIB)
        async with gateway_here(settings.model_copy(update={"experiment": "served"})) as http:
            assert (await http.get("/health")).is_success
            fill_up(small_disk)
            health = await http.get("/health")
            assert health.status_code == 503 and "disk" in health.text
    fill_up(small_disk)
    status = run_command("status", settings=settings)
    assert "is full; free some space, or run `forgeway prune`" in status.stdout + status.stderr

    assert "deleted 2 checkpoints" in run_command("prune", "--keep-versions", "1", settings=settings).stdout
    fill_up(small_disk)
    pruned = run_command("prune", "--max-size", "1MB", "--experiment", "big", settings=settings)
    assert (pruned.returncode, pruned.stderr) == (0, "")
    assert shutil.disk_usage(small_disk).free > 2 * disk.FULL_BYTES
    assert (settings.home / "postgres" / "reserve").stat().st_size > disk.RESERVE_BYTES / 2
    async with open_pool(settings) as pool:
        await take_steps(pool, 1, MIB)
        assert (await pool.status())["step"] == 4
