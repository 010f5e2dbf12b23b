"""`train.init_from`: version 0 is a copy of the source, and the base model never answers in its place."""

import asyncio
import gzip
import json
import shutil

import asyncpg
import httpx
import pytest

from forgeway.errors import ForgewayError
from forgeway.modeling.decoder import load_decoder
from forgeway.pool import GroupRequest, open_pool
from forgeway.pool.window.start import Start
from forgeway.up.stack import running
from tests.formats.sample import SAMPLES
from tests.support.forests import plain_logprobs
from tests.support.in_process import ADMIN, chat, gateway_here
from tests.support.scripted_engine import ScriptedEngine
from tests.support.small_run import output
from tests.support.stack import rows as stack_rows
from tests.support.training import add_group, random_group, rows, run_trainer, save_byte_model, with_train
from tests.trainer.checkpoint.test_initial_weights import ATTENTION, save_adapter
from tests.trainer.checkpoint.test_names import assert_gives

HELLO = [{"role": "user", "content": "Hi"}]


async def trained_once(pool, **train):
    await add_group(pool, random_group(0))
    await run_trainer(pool.settings, groups_per_step=1, max_steps=1, **train)
    return await pool.versions.newest()


async def first_version(pool, **train):
    await run_trainer(pool.settings, max_steps=0, **train)
    return await pool.versions.get(0)


@pytest.fixture
def adapter(tiny_settings, tmp_path):
    save_adapter(tiny_settings.model, tmp_path / "adapter", ATTENTION)
    return str(tmp_path / "adapter")


@pytest.mark.parametrize("rank", [4, pytest.param(0, marks=pytest.mark.slow)])
async def test_an_experiment_owns_its_start_and_trains_on_and_rolls_back_to_it(new_pool, tmp_path, rank):
    other = await new_pool(lora_rank=rank)
    source, name = await trained_once(other), other.settings.experiment
    pool = await new_pool(lora_rank=rank, init_from=f"{name}@1", keep_versions=1)
    start = await first_version(pool)
    assert start.probe == source.probe and start.state == "live"
    assert await rows(pool, "SELECT source_experiment, source_version, source_path FROM lineage") == [
        (name, 1, source.path)
    ]
    assert f"started from {name}@1" in await asyncio.to_thread(output, pool.settings, "status")

    export = ("export", "weights", "--experiment", name, "--version", 1, "--merge", "--to", tmp_path / "reference")
    await asyncio.to_thread(output, pool.settings, *export)
    assert_gives(load_decoder(str(tmp_path / "reference"), "auto"), start.probe)

    shutil.rmtree(source.path)
    assert (await trained_once(pool, learning_rate=1e-9)).probe.logprobs == pytest.approx(
        start.probe.logprobs, abs=1e-3
    )
    await pool.pruning.prune_versions(1, None)
    restored = await pool.versions.rollback(0)
    assert (restored.path, restored.probe) == (start.path, start.probe)


@pytest.mark.parametrize("rank", [4, 0])
async def test_no_call_is_answered_until_the_copy_is_served(new_settings, byte_model, adapter, rank):
    """The gateway was started without the setting, and learns of it from the pool."""
    with ScriptedEngine(model=byte_model) as engine:
        given = {"model": byte_model, "engine.urls": [engine.url], "engine.wait_seconds": 0.5, "train.lora_rank": rank}
        settings = new_settings(given)
        async with gateway_here(settings) as http:

            async def until_health(status):
                async with asyncio.timeout(60):
                    while (await http.get("/health")).status_code != status:
                        await asyncio.sleep(0.03)

            await until_health(200)
            async with open_pool(with_train(settings, init_from=adapter)) as pool:
                await pool.experiment.check_identity()
            await until_health(503)
            for model in ("policy", "policy@0"):
                refused = await chat(http, HELLO, model=model)
                assert refused.status_code == 503 and "train.init_from" in refused.text
            assert await http.pool.admission.admit(GroupRequest(task="a", size=2)) is None
            assert adapter in (await http.get("/api/status", headers=ADMIN)).json()["waiting_for"]

            start = await first_version(http.pool)
            await until_health(200)
            for model in ("policy", "policy@0"):
                (await chat(http, HELLO, model=model)).raise_for_status()
                assert str(engine.adapters.get(engine.requests[-1]["model"], engine.weights)) == start.path


@pytest.mark.slow
async def test_steps_are_replayed_from_the_start_and_not_from_the_base_model(new_pool, adapter, caplog):
    pool = await new_pool(init_from=adapter, checkpoint_every=5, groups_per_step=1)
    await first_version(pool)
    for seed in range(2):
        await add_group(pool, random_group(seed))
    await run_trainer(pool.settings, max_steps=2)
    await pool.versions.rollback(1)
    await add_group(pool, random_group(2))
    with caplog.at_level("INFO", "forgeway"):
        await run_trainer(pool.settings, max_steps=3)
    assert "from the checkpoint of version 0" in caplog.text and "the replay gave the weights" in caplog.text


async def test_a_crash_before_the_commit_leaves_nothing_and_the_next_trainer_copies_again(
    new_pool, adapter, monkeypatch
):
    pool = await new_pool()

    async def crash(*_):
        raise SystemError

    with monkeypatch.context() as patched, pytest.raises(SystemError):
        patched.setattr(Start, "commit", crash)
        await first_version(pool, init_from=adapter)
    assert (await pool.versions.get(0)).path is None
    start = await first_version(pool)  # even if the setting was only a flag of the first start
    assert [str(folder) for folder in pool.settings.weights_dir.iterdir()] == [start.path]


@pytest.mark.slow
async def test_the_setting_may_change_until_it_is_copied_and_may_then_only_be_removed(new_pool, adapter):
    pool = await new_pool()
    with pytest.raises(ForgewayError, match=r"set train\.lora_rank to 2"):
        await first_version(pool, init_from=adapter, lora_rank=1)
    assert "set train.lora_rank to 2" in (await pool.status())["waiting_for"]
    assert (await first_version(pool)).probe is None and await rows(pool, "TABLE lineage") == []

    start = await first_version(pool, init_from=adapter)
    shutil.rmtree(adapter)
    assert await first_version(pool, init_from=adapter) == await first_version(pool) == start
    with pytest.raises(ForgewayError, match=r"was started with train\.init_from"):
        await first_version(pool, init_from="other@1")
    with pytest.raises(ForgewayError, match=r"was started with train\.lora_rank 4"):
        await first_version(pool, lora_rank=8)

    used = await new_pool()
    await add_group(used, random_group(0))
    with pytest.raises(ForgewayError, match="already started from the base model"):
        await first_version(used, init_from=adapter)


@pytest.mark.slow
async def test_a_version_that_cannot_be_the_start_is_refused_with_its_cause(new_pool, tmp_path):
    adapted, full, pool = await new_pool(), await new_pool(lora_rank=0), await new_pool()
    version, name = await trained_once(adapted), adapted.settings.experiment
    await trained_once(full)

    async def refusal(init_from, of=pool):
        with pytest.raises(ForgewayError, match=r"cannot start from train\.init_from") as refused:
            await first_version(of, init_from=init_from)
        return str(refused.value)

    assert "no experiment 'nobody'" in await refusal("nobody@1")
    assert "no such version; the newest that" in await refusal(f"{name}@99999999999")
    assert "this experiment itself" in await refusal(f"{pool.settings.experiment}@0")
    assert "an adapter cannot hold" in await refusal(f"{full.settings.experiment}@1")
    another = await new_pool(model=save_byte_model(tmp_path / "another", seed=1))
    assert "trained on another model" in await refusal(f"{name}@1", another)
    assert "not yet copied its own" in await refusal(f"{another.settings.experiment}@live")
    shutil.rmtree(version.path)
    assert "the folder is missing" in await refusal(f"{name}@1")
    await rows(adapted, "UPDATE _versions SET path = NULL")
    assert "has been pruned" in await refusal(f"{name}@1")


async def test_a_version_of_release_0_1_is_read_without_upgrading_its_experiment(new_pool, database_url, tiny_settings):
    home = shutil.copytree(SAMPLES / "0.1.0", tiny_settings.home)
    dump = gzip.decompress((home / "pool.sql.gz").read_bytes()).decode().replace("sample.", "old_sample.")
    connection = await asyncpg.connect(database_url)
    await connection.execute(dump.replace("SCHEMA sample", "SCHEMA old_sample"))
    await connection.close()
    shutil.move(home / "weights/sample", home / "weights/old_sample")

    pool = await new_pool(model=str(home / "model"), init_from="old_sample@1")
    [(logprobs,)] = await rows(pool, "SELECT probe -> 'logprobs' FROM old_sample._versions WHERE version = 1")
    assert (await first_version(pool)).probe.logprobs == pytest.approx(json.loads(logprobs), abs=1e-4)
    assert await rows(pool, "TABLE old_sample._format") == [("0001",)]


@pytest.mark.slow
def test_a_stack_without_a_trainer_serves_the_start_too(new_settings, byte_model, tmp_path):
    """This is how `forgeway eval` starts one."""
    adapted = save_adapter(byte_model, tmp_path / "adapter", ATTENTION)
    settings = new_settings({"model": byte_model, "engine.urls": [], "train.init_from": str(tmp_path / "adapter")})
    with running(settings, trainer=False) as stack:
        body = {"model": "policy", "messages": HELLO, "max_tokens": 16, "temperature": 1}
        httpx.post(f"{stack.url}/e/first/v1/chat/completions", json=body, timeout=120).raise_for_status()
    [call] = stack_rows(settings, "SELECT version, prompt_ids(id) AS prompt, completion_ids, logprobs FROM calls")
    expected = plain_logprobs(adapted, [(call["prompt"], call["completion_ids"])])[0].tolist()
    assert (call["version"], call["logprobs"]) == (0, pytest.approx(expected, abs=1e-3))
