"""`train.checkpoint_every`. The moments are compared too: unlike the weights, only a replay can bring them back."""

import asyncio
import errno
import gc
import os
import shutil
import signal
import sys
import weakref
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file

from forgeway.errors import ForgewayError
from forgeway.pool.versions import Versions
from forgeway.pool.window.rescoring import Correction
from forgeway.pool.window.steps import Steps
from forgeway.trainer import loop
from forgeway.trainer.checkpoint import folders
from forgeway.trainer.checkpoint.export import export_weights
from forgeway.trainer.learner import Learner
from forgeway.trainer.main import run_process
from forgeway.trainer.sft import Recipe, fine_tune
from forgeway.up.ports import free_port
from tests.support.mixtures import mixture_settings
from tests.support.training import (
    Died,
    add_group,
    before_call,
    die,
    new_learner,
    random_group,
    read_state,
    rows,
    run_trainer,
    trainer_forks,
    until,
    with_train,
)

slow = pytest.mark.slow


@pytest.fixture
def filled(new_pool):
    async def fill(seeds, **train):
        pool = await new_pool(**{"groups_per_step": 1, "checkpoint_every": 5} | train)
        for seed in seeds:
            await add_group(pool, random_group(seed))
        return pool

    return fill


@pytest.fixture
def undisturbed(filled):
    """A pool that was trained on these groups, with a checkpoint at every step."""

    async def train(seeds, **settings):
        pool = await filled(seeds, checkpoint_every=1, **settings)
        await run_trainer(pool.settings, max_steps=len(seeds))
        return pool

    return train


async def crash_after(steps, pool, **train):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Died):
        before_call(patch, loop, "_summary", steps, die)
        await run_trainer(pool.settings, **train)


async def folder_of(pool, version=None):
    return Path((await (pool.versions.get(version) if version else pool.versions.newest())).path)


async def state_of(pool, version=None, subfolder=""):
    return read_state(await folder_of(pool, version) / "state" / subfolder)


async def assert_same_state(pool, expected_pool, subfolder=""):
    found, expected = [await state_of(each, subfolder=subfolder) for each in (pool, expected_pool)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


async def assert_state_has_the_served_weights(pool, version):
    served, state = (
        load_file(await folder_of(pool, version) / "adapter_model.safetensors"),
        await state_of(pool, version),
    )
    for name, weight in served.items():
        assert torch.equal(state[f"weight:{name.removesuffix('.weight')}.default.weight"], weight)
    return state


async def checkpoints(pool):
    """Their numbers. What the pool says must be what the folders hold."""
    found = await rows(pool, "SELECT version, path, checkpoint FROM versions WHERE path IS NOT NULL ORDER BY 1")
    for _, path, checkpoint in found:
        assert folders.damage(Path(path), state=checkpoint) is None
        assert Path(path, "state").exists() == checkpoint
    return [version for version, _, checkpoint in found if checkpoint]


def flip_a_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


async def test_after_a_crash_the_steps_since_the_checkpoint_are_replayed_and_make_no_version(
    filled, undisturbed, caplog
):
    caplog.set_level("INFO", "forgeway")
    pool = await filled(range(6), checkpoint_every=3, warmup_steps=5)
    await crash_after(5, pool)
    assert await checkpoints(pool) == [3]
    [(episode,), *_] = await rows(pool, "SELECT e.id FROM episodes e JOIN groups g ON g.id = group_id AND step = 4")
    await pool.rescoring.rescore([Correction(id=episode, reward=50.0, reason="after it was trained on")])
    await run_trainer(pool.settings, max_steps=6)

    assert "replaying steps 4, 5 from the checkpoint of version 3" in caplog.messages
    assert "the replay gave the weights of version 5" in caplog.messages
    assert await checkpoints(pool) == [3, 5, 6]
    await assert_same_state(pool, await undisturbed(range(6), warmup_steps=5))


@slow
async def test_a_step_whose_episodes_are_erased_is_not_lost(filled, caplog):
    pool = await filled(range(4))
    await crash_after(3, pool)
    of_step = "SELECT e.id FROM episodes e JOIN groups g ON g.id = group_id AND step = {}"
    for (episode,) in [*await rows(pool, of_step.format(1)), (await rows(pool, of_step.format(2)))[0]]:
        await pool.erasure.erase_episode(episode)
    await run_trainer(pool.settings, max_steps=4)

    assert "step 1 cannot be replayed" in caplog.text and "2 calls of step 2 have been erased" in caplog.text
    assert "No step is lost, but AdamW's moments are approximate" in caplog.text
    assert (await assert_state_has_the_served_weights(pool, 3))["updates"] == 2
    assert await rows(pool, "SELECT version, parent FROM _versions WHERE version > 3") == [(4, 3)]


async def test_a_stop_during_a_save_finishes_the_step_and_makes_it_a_checkpoint(filled, monkeypatch, tmp_path):
    pool, events = await filled(range(3)), asyncio.get_running_loop()
    trainer = asyncio.create_task(run_trainer(pool.settings))
    before_call(monkeypatch, folders, "seal", 2, lambda: events.call_soon_threadsafe(trainer.cancel))
    with pytest.raises(asyncio.CancelledError):
        await trainer
    assert await checkpoints(pool) == [2]
    assert (await assert_state_has_the_served_weights(pool, 2))["updates"] == 2

    export_weights(pool.settings.model, await pool.versions.get(1), tmp_path / "out", merge=False, dtype="float32")
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()


# Each trainer goes on from where the one before was killed. The last number is the steps that are committed by then.
KILLS = [
    (loop, "_summary", 4, 4),  # four steps past the base model
    (Learner, "update", 3, 4),  # in the replay
    (Learner, "align", 1, 4),
    (folders, "seal_added_state", 1, 4),  # while the replayed version is made a checkpoint
    (Versions, "note_checkpoint", 1, 4),
    (folders, "sync", 1, 4),  # in the save of step 5, which is a checkpoint
    (Steps, "commit", 1, 4),
    (loop, "_summary", 1, 5),  # at a checkpoint
    (folders, "seal", 4, 8),  # three past one, in a save that is none
    (Learner, "update", 3 + 4, 11),  # one past
    (Learner, "snapshot", 7, 17),  # two past
]


def run_until_killed(settings, point):
    owner, name, number, _ = KILLS[point]
    before_call(pytest.MonkeyPatch(), owner, name, number, lambda: os.kill(os.getpid(), signal.SIGKILL))
    run_process(settings, loop.train, status_if_stopped=0)


@slow
@pytest.mark.parametrize("kind", ["lora_and_draft", "full_weights_in_bfloat16"])
async def test_a_trainer_that_is_killed_at_any_point_reaches_the_same_weights_and_moments(
    filled, undisturbed, byte_model, kind
):
    train = {"draft_model": byte_model} if kind == "lora_and_draft" else {"lora_rank": 0, "dtype": "bfloat16"}
    pool = await filled(range(18), max_steps=18, **train)
    for point, (*_, committed) in enumerate(KILLS):
        process = trainer_forks().Process(target=run_until_killed, args=(pool.settings, point))
        process.start()
        await asyncio.to_thread(process.join, 300)
        assert process.exitcode == -signal.SIGKILL
        assert await rows(pool, "SELECT count(*) FROM steps") == [(committed,)]
    await run_trainer(pool.settings)

    expected = await undisturbed(range(18), **train)
    await assert_same_state(pool, expected)
    if kind == "lora_and_draft":
        await assert_same_state(pool, expected, "draft")
    assert await checkpoints(pool) == [4, 5, 8, 10, 11, 15, 17, 18]
    assert len(list(pool.settings.weights_dir.iterdir())) == 18


@slow
async def test_a_rollback_to_a_version_between_checkpoints_goes_on_as_from_a_checkpoint(filled, undisturbed):
    pool = await filled(range(6), checkpoint_every=2)
    await run_trainer(pool.settings, max_steps=5)
    await pool.versions.rollback(3)
    await run_trainer(pool.settings, max_steps=6)
    await assert_same_state(pool, await undisturbed([0, 1, 2, 5]))


@slow
async def test_each_step_is_replayed_with_its_own_settings_and_the_next_is_taken_with_the_new(filled, monkeypatch):
    old = {"loss": "ppo", "kl_weight": 0.5, "weight_decay": 0.1, "max_grad_norm": 0.01, "learning_rate": 3e-3}
    pool, expected = await filled(range(4)), await filled(range(4), checkpoint_every=1)
    await crash_after(2, pool, **old)
    with monkeypatch.context() as patch:  # a full disk after the replay, so that the next one spans both settings
        patch.setattr(folders, "seal_added_state", fill_the_disk)
        await crash_after(1, pool, trust_region=1e-3)
    assert await checkpoints(pool) == []
    await run_trainer(pool.settings, max_steps=4, checkpoint_every=1)

    await run_trainer(expected.settings, max_steps=2, **old)
    await run_trainer(expected.settings, max_steps=3, trust_region=1e-3)
    await run_trainer(expected.settings, max_steps=4)
    await assert_same_state(pool, expected)


@slow
async def test_the_draft_is_replayed_at_the_learning_rate_that_it_had(filled, byte_model):
    pools = [await filled(range(3), checkpoint_every=every, draft_model=byte_model) for every in (5, 1)]
    for pool in pools:
        await crash_after(2, pool, draft_learning_rate=1e-2)
        await run_trainer(pool.settings, max_steps=3)
    await assert_same_state(*pools, "draft")


@slow
async def test_an_adapter_on_experts_is_replayed_from_the_base_model(filled, undisturbed, tmp_path):
    model = mixture_settings(tmp_path).model
    pool = await filled(range(3), model=model)
    await crash_after(2, pool)
    await run_trainer(pool.settings, max_steps=3)
    await assert_same_state(pool, await undisturbed(range(3), model=model))


@slow
def test_a_replay_frees_the_draft_and_the_teacher_that_it_replaces(tiny_settings, byte_model, tmp_path):
    learner = new_learner(with_train(tiny_settings, lora_rank=0, kl_weight=1.0, draft_model=byte_model))
    learner.snapshot()
    assert learner.write(tmp_path / "version") is None
    teacher = weakref.ref(learner.microbatches._reference._model.layers.modules[0])
    draft = weakref.ref(learner.draft.model.layers.modules[0])
    gc.disable()  # or it might run by chance
    try:
        learner.restore(str(tmp_path / "version"))
        assert draft() is None
        learner.use_step_settings({"kl_weight": 0.5})
        assert teacher() is None
    finally:
        gc.enable()


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@slow
async def test_a_loss_that_fails_in_a_replay_stops_the_trainer_unless_it_has_been_replaced(filled, monkeypatch, caplog):
    mine = ModuleType("mine")
    mine.loss = lambda tokens: -tokens.logprobs * tokens.advantages
    monkeypatch.setitem(sys.modules, "mine", mine)
    pool = await filled(range(2))
    await crash_after(1, pool, loss="mine:loss")
    mine.loss = lambda tokens: None
    with pytest.raises(ForgewayError, match="correct the function and start again"):
        await run_trainer(pool.settings, loss="mine:loss")
    assert await checkpoints(pool) == []

    del mine.loss
    await run_trainer(pool.settings, max_steps=2)
    assert "step 1 cannot be replayed: its loss or its reference model cannot be loaded" in caplog.text
    await assert_state_has_the_served_weights(pool, 1)


@slow
async def test_a_replay_that_is_not_exact_ends_with_the_served_weights(filled, monkeypatch, caplog):
    pool = await filled(range(3))
    await crash_after(2, pool)
    update = Learner.update
    monkeypatch.setattr(Learner, "update", lambda learner, rate: update(learner, rate * 1.001))
    await run_trainer(pool.settings, max_steps=3)
    assert "the replay differs from version 2 by up to" in caplog.text
    assert (await assert_state_has_the_served_weights(pool, 2))["updates"] == 2


@slow
@pytest.mark.parametrize("steps", [4, 5], ids=["the_newest", "an_earlier_one"])
async def test_a_damaged_checkpoint_is_replayed_from_the_one_before(filled, undisturbed, steps, caplog):
    pool = await filled(range(6), checkpoint_every=2)
    await crash_after(steps, pool)
    flip_a_bit(next((await folder_of(pool, 4) / "state").iterdir()))
    await run_trainer(pool.settings, max_steps=6)
    assert "the checkpoint of version 4 in" in caplog.text
    await assert_same_state(pool, await undisturbed(range(6)))


@slow
async def test_with_no_checkpoint_left_only_the_moments_are_lost(filled, byte_model, caplog):
    pool = await filled(range(6), checkpoint_every=2, draft_model=byte_model)
    await crash_after(5, pool)
    for version in (2, 4):
        shutil.rmtree(await folder_of(pool, version))
    await run_trainer(pool.settings, max_steps=6)
    assert "no checkpoint before version 5 is left" in caplog.text
    assert (await assert_state_has_the_served_weights(pool, 5))["updates"] == 0
    draft = await state_of(pool, 5, "draft")
    for name, served in load_file(await folder_of(pool, 5) / "draft" / "model.safetensors").items():
        assert torch.equal(draft[f"weight:{name}"], served)


@slow
async def test_a_version_whose_weights_are_damaged_loses_only_its_own_step(filled, undisturbed):
    pool = await filled(range(4))
    await crash_after(3, pool)
    flip_a_bit(await folder_of(pool) / "adapter_model.safetensors")
    await run_trainer(pool.settings, max_steps=4)
    await assert_same_state(pool, await undisturbed([0, 1, 3]))


@slow
async def test_fine_tuning_starts_from_the_replayed_version_and_no_replay_crosses_it(filled):
    pools = [await filled(range(2), checkpoint_every=every) for every in (5, 1)]
    for pool in pools:
        await crash_after(2, pool)
        await run_trainer(pool.settings, partial(fine_tune, Recipe(min_reward=2, held_out=0)))
        for seed in (2, 3):
            await add_group(pool, random_group(seed))
        await crash_after(1, pool)
        await run_trainer(pool.settings, max_steps=4)
    assert (await state_of(pools[0]))["updates"] == 2
    await assert_same_state(*pools)


def run_rank(settings, rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    run_process(settings, loop.train, status_if_stopped=0)


@slow
async def test_two_ranks_replay_after_a_kill_and_save_a_checkpoint_when_they_are_stopped(filled, undisturbed):
    pool = await filled([], lora_rank=0, learning_rate=1e-3)
    for seeds, number, status in (([0, 1], signal.SIGKILL, -signal.SIGKILL), ([2], signal.SIGTERM, 0)):
        port = free_port()
        ranks = [trainer_forks().Process(target=run_rank, args=(pool.settings, rank, port)) for rank in range(2)]
        try:
            for process in ranks:
                process.start()
            for seed in seeds:
                await add_group(pool, random_group(seed))
            await until(pool, f"count(*) = {seeds[-1] + 1} FROM steps", 240)
        finally:
            for process in reversed(ranks):
                os.kill(process.pid, number)
            for process in ranks:
                await asyncio.to_thread(process.join, 120)
        assert [process.exitcode for process in ranks] == [status, status]
    assert await checkpoints(pool) == [2, 3]
    expected = await state_of(await undisturbed(range(3), lora_rank=0, learning_rate=1e-3))
    torch.testing.assert_close(await state_of(pool), expected, rtol=1e-3, atol=1e-4)
