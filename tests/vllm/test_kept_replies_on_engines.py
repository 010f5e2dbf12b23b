"""Long replies through swaps of full weights on real engines. Each span is checked against transformers."""

import asyncio

import pytest

from tests.support.fleet import call, commit_version, reaches, release, running_fleet, until
from tests.support.reference_logprobs import assert_true_to_its_spans, load, probe_of, prompt_of
from tests.support.vllm import running_builtin, running_vllm, save_tiny_llama

FULL = {"train": {"lora_rank": 0}}
CONTEXT = 2048
LONG = {"max_tokens": 1500, "ignore_eos": True, "temperature": 0.7}


def on_vllm(model):
    return running_vllm(model, "--max-model-len", str(CONTEXT), settings=FULL)


@pytest.mark.parametrize(
    "running",
    [
        pytest.param(running_builtin, id="built-in", marks=pytest.mark.slow),
        pytest.param(on_vllm, id="vllm", marks=pytest.mark.vllm),
    ],
)
async def test_long_replies_go_on_through_good_and_bad_swaps_and_a_new_call_does_not_wait_for_them(
    running, new_settings, tmp_path
):
    folders = {n: save_tiny_llama(tmp_path / str(n), n, max_position_embeddings=CONTEXT) for n in (0, 1, 4)}
    models = {version: load(folder) for version, folder in folders.items()}
    probes = {version: probe_of(model, models[0]) for version, model in models.items()}
    prompt = prompt_of(300, "kept")

    async def start_long_replies():
        chunks = []
        unstreamed = asyncio.create_task(call(fleet, prompt, **LONG))
        streamed = asyncio.create_task(call(fleet, prompt, stream=True, chunks=chunks, **LONG))
        await until(lambda: len(chunks) > 2)
        return [streamed, unstreamed]

    with running(folders[0]) as engine:
        settings = new_settings({"model": str(folders[0]), "engine.urls": [engine.url], **FULL})
        async with running_fleet(settings) as (fleet, pool):
            await until(lambda: fleet.ready and not fleet.report()["waiting_for"], 120)
            long = await start_long_replies()
            await commit_version(pool, lora_rank=0, folder=folders[1], probe=probes[1])
            await until(lambda: "to load" in str(fleet.report()["waiting_for"]) or fleet.live_version == 1)
            new = await call(fleet, prompt, max_tokens=4, ignore_eos=True, temperature=0.7)
            assert new.version == 1 and not any(task.done() for task in long)
            swapped = await asyncio.gather(*long)

            # First a folder that is not there, then one that loads but holds other weights than were trained.
            long = await start_long_replies()
            for folder in (tmp_path / "missing", folders[4]):
                await reaches(pool, await commit_version(pool, lora_rank=0, folder=folder, probe=probes[1]), "failed")
                await call(fleet, prompt, max_tokens=1)
            await release(fleet, pool, lora_rank=0, folder=folders[4], probe=probes[4])
            rescued = await asyncio.gather(*long)

    for reply in (new, *swapped, *rescued):
        assert_true_to_its_spans(models, prompt, reply, 0.7)
    assert {len(reply.ids) for reply in (*swapped, *rescued)} == {LONG["max_tokens"]}
    assert [[span.version for span in reply.spans] for reply in swapped] == [[0, 1]] * 2
    assert [span.version for span in rescued[0].spans] == [1, 4]
