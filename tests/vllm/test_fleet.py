"""The fleet on real vLLMs with a tiny random model. Every reply is checked against transformers under its label."""

import asyncio
import json
import re
from contextlib import ExitStack

import httpx
import pytest

from forgeway.gateway.doctor.command import Report, examine
from forgeway.up.ports import free_port
from tests.support.fleet import call, codec, commit_version, holding, reaches, release, running_fleet, until
from tests.support.reference_logprobs import assert_true_to_its_spans, load, logprobs_of, probe_of, prompt_of
from tests.support.vllm import running_vllm, save_random_adapter, save_tiny_llama

pytestmark = pytest.mark.vllm

FULL = {"train": {"lora_rank": 0}}
SAMPLING = {"max_tokens": 8, "ignore_eos": True}


def assert_sampled_from(model, prompt, reply, temperature=1.0):
    assert reply.ids and not reply.chunks[-1].suspect
    assert reply.logprobs == pytest.approx(logprobs_of(model, prompt, reply.ids, temperature), abs=1e-3)


def metric(engine, name):
    found = re.findall(rf"^vllm:{name}\S* (\S+)$", httpx.get(f"{engine.url}/metrics", timeout=60).text, re.MULTILINE)
    return sum(map(float, found))


def connector(name, role, **more):
    return "--kv-transfer-config", json.dumps({"kv_connector": name, "kv_role": role, **more})


async def doctor(settings):
    report = Report(quiet=True)
    await examine(settings, report, codec())
    return {line["check"]: line["text"] for line in report.lines if line["result"] != "ok"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("base"))


class TestTwoEnginesWithFullWeights:
    @pytest.fixture(scope="class")
    @staticmethod
    def pair(base):
        def start(role):
            side = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
            nixl = connector("NixlConnector", role, kv_buffer_device="cpu")
            return running_vllm(base, *nixl, settings=FULL, environment={"UCX_NET_DEVICES": "lo", **side}, wait=False)

        with ExitStack() as stack:
            engines = [stack.enter_context(start(role)) for role in ("kv_producer", "kv_consumer")]
            yield [engine.wait_until_healthy() for engine in engines]

    @pytest.fixture
    def both(self, new_settings, base, pair):
        return new_settings({"model": str(base), "engine.urls": [engine.url for engine in pair], **FULL})

    async def test_episodes_spread_over_both_and_each_later_turn_finds_its_prefix(self, both, base, pair):
        async def episode(name):
            prompt, shared, cached = prompt_of(300, name), 0, []
            for turn in range(3):
                reply = await call(fleet, prompt, episode=name, shared=shared, **SAMPLING)
                assert_sampled_from(model, prompt, reply)
                cached.append(reply.chunks[-1].cached_tokens)
                shared = len(prompt) + len(reply.ids)
                prompt = prompt + reply.ids + prompt_of(128, f"{name}{turn}")
            return cached

        model = load(base)
        async with running_fleet(both) as (fleet, _):
            await until(lambda: holding(fleet) == [[0], [0]], 120)
            before = [metric(engine, "prefix_cache_hits_total") for engine in pair]
            cached = await asyncio.gather(*map(episode, "abcd"))
        # The router may move an episode to an engine that has fallen idle, so most later turns hit, not all.
        assert sum(sum(turns) for turns in cached) >= 0.7 * 4 * (256 + 384)
        assert all(metric(engine, "prefix_cache_hits_total") > hits for engine, hits in zip(pair, before, strict=True))

    async def test_weights_roll_under_load_with_no_error_and_no_wrong_label(self, both, base, tmp_path):
        folders = {0: base, 1: save_tiny_llama(tmp_path / "1", 1), 4: save_tiny_llama(tmp_path / "4", 4)}
        models = {version: load(folder) for version, folder in folders.items()}
        probes = {version: probe_of(model, models[0]) for version, model in models.items()}
        prompt, replies, running = prompt_of(200, "load"), [], True

        async def agent(fleet, name, stream):
            while running:
                replies.append(await call(fleet, prompt, episode=name, stream=stream, temperature=0.6, **SAMPLING))
                await asyncio.sleep(0.1)

        async with (
            running_fleet(both) as (fleet, pool),
            running_fleet(both) as (other, _),
            asyncio.TaskGroup() as load_,
        ):
            for one, name, stream in ((fleet, "a", True), (fleet, "b", False), (other, "c", True), (other, "d", False)):
                load_.create_task(agent(one, name, stream))
            await until(lambda: replies, 120)
            await commit_version(pool, lora_rank=0, folder=folders[1], probe=probes[1])
            await until(lambda: holding(other) == [[1], [1]] and replies[-1].version == 1, 120)
            # First a folder that is not there, then one that loads but holds other weights than were trained.
            for folder in (tmp_path / "missing", folders[4]):
                version = await commit_version(pool, lora_rank=0, folder=folder, probe=probes[1])
                await reaches(pool, version, "failed", 120)
            await commit_version(pool, lora_rank=0, folder=folders[4], probe=probes[4])
            await until(lambda: holding(other) == [[4], [4]] and replies[-1].version == 4, 120)
            running = False
        assert {span.version for reply in replies for span in reply.spans} == {0, 1, 4}
        for reply in replies:
            assert_true_to_its_spans(models, prompt, reply, 0.6)

    async def test_split_prefill_gives_the_logprobs_of_one_engine_before_and_after_a_swap(
        self, new_settings, base, pair, tmp_path
    ):
        prefill, decode = pair
        roles = {"engine.urls": [decode.url], "engine.prefill_urls": [prefill.url], "engine.prefill_min_tokens": 256}
        settings = new_settings({"model": str(base), **roles, **FULL})
        prompt, trained = prompt_of(600, "split"), save_tiny_llama(tmp_path, 7)
        async with running_fleet(settings) as (fleet, pool):
            for version, folder in enumerate((base, trained)):
                if version:
                    await commit_version(pool, lora_rank=0, folder=folder, probe=probe_of(load(folder), load(base)))
                await until(lambda version=version: holding(fleet) == [[version]] * 2, 120)
                await until(lambda version=version: fleet.live_version == version)
                fetched = metric(decode, "external_prefix_cache_hits_total")
                reply = await call(fleet, prompt, stream=bool(version), **SAMPLING)
                assert_sampled_from(load(folder), prompt, reply)
                assert metric(decode, "external_prefix_cache_hits_total") - fetched >= 512
            assert await doctor(settings) == {}


async def test_a_draft_is_swapped_with_its_adapter_and_a_rollback_restores_the_logprobs(new_settings, base, tmp_path):
    train = {"train": {"lora_rank": 8, "draft_model": str(save_tiny_llama(tmp_path / "frozen", 9))}}
    models = [load(base), *(save_random_adapter(load(base), tmp_path / f"{n}", n) for n in (1, 2))]
    # The best draft there can be: the policy itself.
    save_random_adapter(load(base), tmp_path / "again", 2).merge_and_unload().save_pretrained(tmp_path / "2" / "draft")
    (tmp_path / "1" / "draft").symlink_to(tmp_path / "frozen")
    prompt = prompt_of(200, "draft")

    async def acceptance(model):
        """Measured greedily: vLLM's draft proposes its likeliest token, which a random model seldom samples."""
        # A new prompt each time: the cache holds the KV of whichever draft first read it.
        prompt[0] += 1
        assert_sampled_from(model, prompt, await call(fleet, prompt, temperature=0.6, **SAMPLING), 0.6)
        names = ("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total")
        before = [metric(engine, name) for name in names]
        await call(fleet, prompt, temperature=0, max_tokens=17, ignore_eos=True)
        accepted, drafted = (metric(engine, name) - was for name, was in zip(names, before, strict=True))
        print(f"version {fleet.live_version}: {accepted:g} of {drafted:g} drafted tokens accepted")
        return accepted / drafted

    async def accepts_most():
        assert fleet.report()["warnings"] == []
        return await acceptance(models[2]) > 0.8

    with running_vllm(base, settings=train) as engine:
        settings = new_settings({"model": str(base), "engine.urls": [engine.url], **train})
        async with running_fleet(settings) as (fleet, pool):
            assert await doctor(settings) == {}
            await release(fleet, pool, folder=tmp_path / "1", probe=probe_of(models[1], models[0]), seconds=120)
            assert await acceptance(models[1]) < 0.3
            await release(fleet, pool, folder=tmp_path / "2", probe=probe_of(models[2], models[0]), seconds=120)
            await until(accepts_most, 60)
            await pool.versions.rollback(1)
            await until(lambda: fleet.live_version == 3, 120)
            await acceptance(models[1])
            assert fleet.report()["warnings"] == []


async def test_a_shared_cache_that_mixes_up_versions_is_caught_and_refused(new_settings, base, tmp_path):
    store = {"shared_storage_path": str(tmp_path / "kv")}
    adapted = save_random_adapter(load(base), tmp_path / "1")
    with running_vllm(base, *connector("ExampleConnector", "kv_both", kv_connector_extra_config=store)) as engine:
        async with running_fleet(new_settings({"model": str(base), "engine.urls": [engine.url]})) as (fleet, pool):
            version = await commit_version(pool, folder=tmp_path / "1", probe=probe_of(adapted, load(base)))
            await reaches(pool, version, "failed", 120)
            assert "across cache salts" in await pool.versions.problem(version)
            assert fleet.live_version == 0
