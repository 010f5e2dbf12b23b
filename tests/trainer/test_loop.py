import asyncio
import errno
import math
import shutil
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import torch

from forgeway.errors import ForgewayError
from forgeway.pool import GroupRequest, Unavailable
from forgeway.pool.db import Database
from forgeway.pool.window.steps import Steps
from forgeway.trainer import loop, versions
from forgeway.trainer.checkpoint import folders
from forgeway.trainer.learner import Learner
from tests.support.training import (
    Died,
    add_group,
    before_call,
    die,
    publish,
    random_group,
    rows,
    run_trainer,
    saved_weights,
    until,
)

ALL_LIVE = "NOT EXISTS (SELECT FROM versions WHERE state = 'pending')"


@pytest.fixture
def filled(new_pool):
    async def fill(seeds, **options):
        pool = await new_pool(groups_per_step=1, **options)
        for seed in seeds:
            await add_group(pool, random_group(seed))
        return pool

    return fill


@pytest.fixture
def undisturbed(filled):
    """The weights after these groups, a step each."""

    async def train(seeds):
        pool = await filled(seeds)
        await run_trainer(pool.settings, max_steps=len(seeds))
        return await newest_weights(pool)

    return train


async def newest_weights(pool):
    return saved_weights((await pool.versions.newest()).path)


async def assert_only_committed_folders(pool):
    paths = await rows(pool, "SELECT DISTINCT path FROM versions WHERE path IS NOT NULL")
    assert sorted(pool.settings.weights_dir.iterdir()) == sorted(Path(path) for (path,) in paths)


async def test_a_trainer_that_dies_at_any_point_reaches_the_same_weights(filled, undisturbed, monkeypatch):
    points = [(Learner, "gradient"), (Learner, "snapshot"), (folders, "seal"), (Steps, "commit"), (loop, "_summary")]
    seeds = range(len(points) + 2)
    pool = await filled(seeds)
    for owner, name in points:
        with monkeypatch.context() as patch, pytest.raises(Died):
            before_call(patch, owner, name, 2, die)
            await run_trainer(pool.settings)
    await run_trainer(pool.settings, max_steps=len(seeds))
    assert torch.equal(await newest_weights(pool), await undisturbed(seeds))
    assert await rows(pool, "SELECT step - 1 FROM groups ORDER BY position") == [(seed,) for seed in seeds]
    await assert_only_committed_folders(pool)


async def test_at_max_steps_already_it_ends_without_loading_the_model(filled, monkeypatch):
    pool = await filled([0])
    before_call(monkeypatch, Learner, "restore", 1, die)
    await run_trainer(pool.settings, max_steps=0)
    assert await rows(pool, "SELECT state FROM groups") == [("finished",)]


async def test_folders_that_are_not_this_experiments_are_left_alone(filled):
    pool = await filled([0])
    others = [pool.settings.weights_dir / name for name in ("step-000001-0badc0de-12345678", "mine")]
    for folder in others:
        folder.mkdir(parents=True)
    await run_trainer(pool.settings, max_steps=1)
    assert all(folder.exists() for folder in others)


async def test_another_lora_rank_or_alpha_is_refused(filled):
    pool = await filled([0])
    await run_trainer(pool.settings, max_steps=1)
    with pytest.raises(ForgewayError, match="lora_rank 4, not 8"):
        await run_trainer(pool.settings, lora_rank=8)
    with pytest.raises(ForgewayError, match="lora_alpha 8, not 4"):
        await run_trainer(pool.settings, lora_alpha=4)
    await run_trainer(pool.settings, lora_alpha=8, max_steps=1)


async def test_each_step_uses_records_and_logs_its_scheduled_rate_across_a_restart(filled, monkeypatch, caplog):
    pool = await filled(range(4), warmup_steps=2, schedule="linear", max_steps=4)
    used, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda learner, rate: (used.append(rate), update(learner, rate)))
    caplog.set_level("INFO", loop.log.name)
    with monkeypatch.context() as patch, pytest.raises(Died):
        before_call(patch, loop, "_summary", 1, die)
        await run_trainer(pool.settings)
    await run_trainer(pool.settings)

    assert used == [0.005, 0.01, 0.01, 0.005]
    recorded = await rows(pool, "SELECT (metrics ->> 'learning_rate')::float8 FROM steps ORDER BY step")
    assert [rate for (rate,) in recorded] == used
    assert "step 2: loss cispo, learning rate 0.01, warm-up until step 2, linear decay until step 4" in caplog.text
    assert ", learning rate 0.005, " in next(line for line in caplog.messages if line.startswith("step 4: "))


async def test_a_commit_whose_answer_is_lost_counts_once(filled, undisturbed, monkeypatch):
    transaction, lost = Database.transaction, []

    @asynccontextmanager
    async def lose_the_answer_to_the_first_step(database):
        async with transaction(database) as tx:
            yield tx
            wrote_step = await tx.value(
                "SELECT count(*) FROM _steps WHERE xmin = pg_current_xact_id_if_assigned()::xid"
            )
        if wrote_step and not lost:
            lost.append(True)
            raise Unavailable("lost")

    pool = await filled([0, 1])
    with monkeypatch.context() as patch:
        patch.setattr(Database, "transaction", lose_the_answer_to_the_first_step)
        await run_trainer(pool.settings, max_steps=2)
    assert lost
    assert torch.equal(await newest_weights(pool), await undisturbed([0, 1]))


async def test_a_rollback_during_a_step_withdraws_it_and_the_batch_starts_from_the_old_weights(
    filled, undisturbed, monkeypatch
):
    pool, events = await filled([0, 1, 2]), asyncio.get_running_loop()

    def roll_back():
        asyncio.run_coroutine_threadsafe(pool.versions.rollback(1), events).result()

    before_call(monkeypatch, Learner, "update", 3, roll_back)
    await run_trainer(pool.settings, max_steps=3)
    assert torch.equal(await newest_weights(pool), await undisturbed([0, 2]))
    await assert_only_committed_folders(pool)


def flip_a_bit(folder):
    [path] = (folder / "state").iterdir()
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize("harm", [flip_a_bit, shutil.rmtree], ids=["bit", "missing"])
async def test_a_damaged_checkpoint_is_rolled_back_to_the_last_intact_one(filled, undisturbed, harm, caplog):
    pool = await filled([0, 1, 2])
    await run_trainer(pool.settings, max_steps=2)
    harm(Path((await pool.versions.newest()).path))
    await run_trainer(pool.settings, max_steps=3)
    assert torch.equal(await newest_weights(pool), await undisturbed([0, 2]))
    assert await rows(pool, "SELECT parent FROM _versions WHERE version > 1 ORDER BY version") == [(1,), (1,), (3,)]
    assert "the checkpoint of version 2 in" in caplog.text


async def test_with_all_folders_gone_it_says_what_to_do_and_changes_nothing(filled):
    pool = await filled([0, 1])
    await run_trainer(pool.settings, max_steps=1)
    shutil.rmtree(pool.settings.weights_dir)
    with pytest.raises(ForgewayError, match=r"Mount or restore that folder.*forgeway rollback 0"):
        await run_trainer(pool.settings, max_steps=2)
    assert (await pool.versions.newest()).version == 1


@pytest.mark.parametrize("cut", [0, 30, 100, -10])
def test_a_truncated_checksum_file_counts_as_damage(tmp_path, cut):
    (tmp_path / "state").mkdir()
    for name in ("adapter_model.safetensors", "state/rank-00000.safetensors", "state/rank-00001.safetensors"):
        (tmp_path / name).write_text(name)
    folders.seal(tmp_path, {})
    assert folders.damage(tmp_path, state=True) is None
    (tmp_path / "SHA256SUMS").write_text((tmp_path / "SHA256SUMS").read_text()[:cut])
    assert folders.damage(tmp_path, state=True)


async def test_a_full_disk_is_reported_and_waited_out_without_blaming_the_batch(filled, undisturbed, monkeypatch):
    sync, room = folders.sync, threading.Event()

    def sync_if_there_is_room(path):
        if not room.is_set():
            raise OSError(errno.ENOSPC, "No space left on device")
        return sync(path)

    monkeypatch.setattr(folders, "sync", sync_if_there_is_room)
    monkeypatch.setattr(versions, "RETRY_SECONDS", 0.1)
    pool = await filled([0])
    trainer = asyncio.create_task(run_trainer(pool.settings, max_steps=1))
    await until(pool, "EXISTS (SELECT FROM _processes WHERE report ->> 'problem' IS NOT NULL)")
    assert "No space left on device" in (await pool.status())["waiting_for"]
    room.set()
    await trainer
    assert await rows(pool, "SELECT state, attempts FROM _groups") == [("trained", 1)]
    assert torch.equal(await newest_weights(pool), await undisturbed([0]))
    await assert_only_committed_folders(pool)


async def test_a_group_that_no_step_can_take_is_dropped_and_its_neighbours_are_trained(new_pool):
    pool, bad = await new_pool(), random_group(0)
    bad.episodes[0].calls[0].completion_ids[0] = 9999
    for group in (bad, *map(random_group, (1, 2, 3))):
        await add_group(pool, group)
    await run_trainer(pool.settings, max_steps=2)
    assert await rows(pool, "SELECT drop_reason, step FROM groups ORDER BY position") == [
        ("failed_step", None),
        (None, 1),
        (None, 2),
        (None, 2),
    ]


async def test_an_update_that_breaks_the_weights_is_undone(filled, undisturbed, monkeypatch):
    expected, pool = await undisturbed([0, 1]), await filled([0, 1])
    update, rates = Learner.update, iter([1e-2, math.inf, 1e-2])
    monkeypatch.setattr(Learner, "update", lambda learner, _: update(learner, next(rates)))
    await run_trainer(pool.settings, max_steps=2)
    assert torch.equal(await newest_weights(pool), expected)


async def test_the_next_gradient_is_computed_while_a_slow_save_goes_on(filled, undisturbed, monkeypatch):
    expected, pool = await undisturbed([0, 1, 2]), await filled([0, 1, 2])
    computing, waited = threading.Event(), []
    before_call(monkeypatch, Learner, "gradient", 3, computing.set)
    before_call(monkeypatch, Learner, "gradient", 4, die)
    before_call(monkeypatch, folders, "seal", 2, lambda: waited.append(computing.wait(60)))
    await run_trainer(pool.settings, max_steps=3)
    assert waited == [True]
    assert torch.equal(await newest_weights(pool), expected)


async def test_old_folders_are_pruned_but_not_one_that_an_evaluation_has_pinned(filled):
    pool = await filled(range(7), keep_versions=2, keep_every=3, published=False)
    await run_trainer(pool.settings, max_steps=1)
    await pool.admission.admit(GroupRequest(task="held out", size=1, split="eval", version=1))
    gateway = asyncio.create_task(publish(pool))
    await run_trainer(pool.settings, max_steps=6)
    await until(pool, ALL_LIVE)
    await run_trainer(pool.settings, max_steps=7)
    gateway.cancel()
    assert await rows(pool, "SELECT version FROM versions WHERE path IS NOT NULL ORDER BY 1") == [
        (1,),
        (3,),
        (6,),
        (7,),
    ]
    await assert_only_committed_folders(pool)
