"""`forgeway doctor`, against engines with known faults."""

import json

import pytest

from forgeway.gateway.doctor.command import Report, examine
from forgeway.up.ports import free_port
from tests.support.fleet import codec, release
from tests.support.stack import run_command
from tests.support.vllm import running_builtin, save_tiny_llama


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


async def findings(settings):
    report = Report(quiet=True)
    await examine(settings, report, codec())
    return {line["check"]: (line["result"], line["text"]) for line in report.lines if line["result"] != "ok"}


@pytest.mark.parametrize(
    ("fault", "check", "fix"),
    [
        ("raw_logprobs", "logprobs", "--logprobs-mode processed_logprobs"),
        ("other_tokenizer", "tokenizer", "the same model"),
        ("bad_speculation", "speculation", "--speculative-config"),
        ("leaky_cache", "cache", "KV connector"),
        ("no_lora", "adapter", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ("blind", "adapter", "must see the trainer's weights folder"),
        ("inert", "adapter", "changes nothing"),
    ],
)
async def test_each_fault_is_found_by_its_own_check_and_named_with_its_fix(
    new_settings, new_engine, model, fault, check, fix
):
    engine = new_engine(fault, model=model)
    settings = new_settings({"model": str(model), "engine.urls": [engine.url]})
    ((found, (result, text)),) = (await findings(settings)).items()
    assert (found, result) == (check, "warning") and fix in text and engine.url in text
    assert not engine.adapters and not list(settings.weights_dir.iterdir())


@pytest.mark.parametrize(
    ("faults", "fix"), [((), None), (("leaky_cache",), "KV connector"), (("no_cache",), "--enable-prefix-caching")]
)
async def test_the_cache_probe_holds_with_the_large_blocks_of_hybrid_models(start, new_engine, faults, fix):
    fleet, _ = await start(new_engine(*faults, block=4320))
    assert [fix in warning for warning in fleet.report()["warnings"]] == [True] * len(faults)


async def test_once_a_version_is_trained_a_finding_is_a_failure(start, new_engine, model):
    engine = new_engine(model=model)
    fleet, pool = await start(engine, model=str(model))
    await release(fleet, pool)
    assert await findings(pool.settings) == {}
    engine.adapters = dict.fromkeys(engine.adapters, "other weights")
    assert (await findings(pool.settings))["version"][0] == "failed"


async def test_the_shared_cache_and_the_prefill_handshake_are_tried_across_engines(new_settings, new_engine):
    store = set()
    decode, prefill, apart = (new_engine(shared_cache=cache, block=528) for cache in (store, store, None))
    split = {"engine.prefill_urls": [prefill.url], "engine.shared_cache": True, "train.lora_rank": 0}
    assert await findings(new_settings({"engine.urls": [decode.url], **split})) == {}
    assert any(body.get("kv_transfer_params") for body in decode.probes)
    assert list(await findings(new_settings({"engine.urls": [apart.url], **split}))) == ["shared cache"]


async def test_an_engine_with_only_the_three_routes_gets_warnings_and_what_is_unreachable_fails(
    new_settings, new_engine, model
):
    bare = await findings(new_settings({"model": str(model), "engine.urls": [new_engine("bare", model=model).url]}))
    assert {result for result, _ in bare.values()} == {"warning"}
    nowhere = f"127.0.0.1:{free_port()}"
    down = await findings(
        new_settings({"engine.urls": [f"http://{nowhere}"], "database_url": f"postgresql://{nowhere}/x"})
    )
    assert {check: result for check, (result, _) in down.items()} == {"database": "failed", "engine": "failed"}


@pytest.mark.slow
def test_the_built_in_engine_passes_every_check(new_settings, model):
    with running_builtin(model) as engine:
        settings = new_settings({"model": str(model), "engine.urls": [engine.url]})
        done = run_command("doctor", "--strict", "--json", settings=settings)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {"adapter", "cache", "speculation", "tokenizer"} < {line["check"] for line in json.loads(done.stdout)}
