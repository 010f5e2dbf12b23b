import asyncio
import signal
from pathlib import Path

import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from forgeway.errors import ForgewayError
from tests.support.forests import plain_logprobs
from tests.support.training import (
    add_group,
    exit_status,
    random_group,
    rows,
    run_trainer,
    saved_weights,
    trainer_process,
    until,
)

METRICS = "reward_mean no_signal_fraction grad_norm entropy logprob_diff clip_fraction lag_mean truncated_fraction"


async def test_the_command_trains_to_max_steps_and_leaves_versions_that_peft_loads(new_pool):
    pool = await new_pool(max_steps=2)
    for seed in range(5):
        await add_group(pool, random_group(seed))
    with trainer_process(pool.settings) as process:
        assert await exit_status(process) == 0, process.output()
        assert process.output().count(": reward ") == 2

    assert await rows(pool, "SELECT step FROM groups ORDER BY position") == [(1,), (1,), (2,), (2,), (None,)]
    assert await rows(pool, "SELECT count(advantage) FROM calls") == [(24,)]
    metrics = (await pool.status())["metrics"]
    assert metrics.keys() >= {*METRICS.split(), "tree_ratio", "seconds", "learning_rate", "mismatch_kl"}
    assert metrics["tokens_per_second"] == pytest.approx(metrics["tokens"] / metrics["seconds"])
    assert metrics["tree_ratio"] > 1.5

    version = await pool.versions.newest()
    pair = (version.probe.ids[:1], version.probe.ids[1:])
    base = AutoModelForCausalLM.from_pretrained(pool.settings.model)
    assert plain_logprobs(base, [pair])[0].tolist() == pytest.approx(version.probe.base_logprobs, abs=1e-4)
    adapted = plain_logprobs(PeftModel.from_pretrained(base, version.path), [pair])[0]
    assert adapted.tolist() == pytest.approx(version.probe.logprobs, abs=1e-4)
    assert (adapted - torch.tensor(version.probe.base_logprobs)).abs().max() > 0.01
    for path in (Path(version.path).parent, Path(version.path), *Path(version.path).rglob("*")):
        assert path.stat().st_mode & 0o7 == (0o5 if path.is_dir() else 0o4), "another user cannot read it"


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
async def test_a_signal_ends_it_with_0_and_frees_its_batch_without_blame(new_pool, number):
    pool = await new_pool()
    pool.settings.weights_dir.parent.mkdir(parents=True)
    pool.settings.weights_dir.touch()  # the save cannot end, so the signal finds the trainer holding its batch
    for seed in range(2):
        await add_group(pool, random_group(seed))
    with trainer_process(pool.settings) as process:
        await until(pool, "EXISTS (SELECT FROM _processes WHERE report ->> 'problem' IS NOT NULL)")
        process.send_signal(number)
        assert await exit_status(process) == 0, process.output()
        assert "Traceback" not in process.output()
    assert await rows(pool, "SELECT state, attempts FROM _groups") == [("finished", 0)] * 2
    assert await rows(pool, "SELECT count(*) FROM _processes") == [(0,)]


@pytest.mark.slow
async def test_killed_again_and_again_it_reaches_the_weights_of_a_trainer_left_alone(new_pool):
    calm, killed = [await new_pool(groups_per_step=1, max_steps=24) for _ in range(2)]
    for pool in (calm, killed):
        for seed in range(24):
            await add_group(pool, random_group(seed))
    await run_trainer(calm.settings)
    for pause in (0, 0.03, 0.07, 0.12):
        [(steps,)] = await rows(killed, "SELECT count(*) FROM steps")
        with trainer_process(killed.settings) as process:
            await until(killed, f"count(*) > {steps} FROM steps")
            await asyncio.sleep(pause)
            process.kill()
    with trainer_process(killed.settings) as process:
        assert await exit_status(process) == 0, process.output()
    assert torch.equal(*[saved_weights((await pool.versions.newest()).path) for pool in (calm, killed)])
    assert len(list(killed.settings.weights_dir.iterdir())) == 24


async def test_a_missing_model_is_named_before_anything_is_started(tiny_settings, tmp_path):
    with pytest.raises(ForgewayError, match=r"cannot load the model .* Set `model`"):
        await run_trainer(tiny_settings.model_copy(update={"model": str(tmp_path)}))
    assert not tiny_settings.home.exists()


@pytest.mark.slow
async def test_with_stay_a_trainer_past_its_last_step_idles_until_it_is_stopped(new_pool):
    pool = await new_pool(max_steps=0)
    with trainer_process(pool.settings, "-m", "forgeway.trainer", "--stay") as process:
        while process.poll() is None and "-c" not in psutil.Process(process.pid).cmdline():
            await asyncio.sleep(0.1)
        assert await rows(pool, "SELECT count(*) FROM _processes") == [(0,)]
        await asyncio.sleep(0.5)
        assert process.poll() is None, process.output()
        process.terminate()
        assert await exit_status(process) == 0
