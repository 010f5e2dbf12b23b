"""Replies that go on through swaps of full weights, and those that must not."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from forgeway.gateway.conversation import Refusal
from forgeway.gateway.engines import reconciler
from forgeway.gateway.engines.state import FleetView
from forgeway.pool import open_pool
from tests.support.fleet import PROMPT, call, commit_version, holding, reaches, release, running_fleet, until
from tests.support.in_process import chat, gateway_here
from tests.support.scripted_engine import Scripted, save_scripted_version, scripted_logprobs_of

FULL = {"train.lora_rank": 0}
IDS = list(range(200, 220))
HALF = len(IDS) // 2


class Long:
    """Calls whose replies wait halfway until `go_on`. A request that goes on with a reply gets the rest of it."""

    def __init__(self, *engines):
        self.may_end = False
        self._tasks = []
        for engine in engines:
            engine.script = self._script

    def _script(self, body):
        if body["max_tokens"] == 1:
            return Scripted(ids=IDS)
        return Scripted(ids=IDS[-body["max_tokens"] :], token_delay=0.001, may_end=lambda: self.may_end)

    async def start(self, fleet, engine, stream=True, **options):
        chunks, running = [], engine.running
        asked = call(fleet, stream=stream, chunks=chunks, max_tokens=len(IDS), **options)
        self._tasks.append(asyncio.create_task(asked))
        await until(lambda: received(chunks) == HALF if stream else engine.running > running)
        await asyncio.sleep(0 if stream else 0.1)
        return chunks

    async def go_on(self):
        self.may_end = True
        replies = await asyncio.gather(*self._tasks)
        for reply in replies:
            assert reply.ids == IDS and reply.logprobs == scripted_logprobs_of(reply.spans, PROMPT, IDS)
        return [reply.spans for reply in replies]


def received(chunks):
    return sum(len(chunk.ids) for chunk in chunks)


def spans(first, second):
    return [(first, 0, HALF), (second, HALF, len(IDS))]


def whole(version):
    return [(version, 0, len(IDS))]


def is_draining(fleet):
    return "to drain" in str(fleet.report()["waiting_for"])


async def test_replies_on_two_gateways_go_on_through_swaps_and_a_new_call_overtakes_them(start, engine):
    fleet, pool = await start(engine, **FULL)
    other, _ = await start(like=pool)
    long = Long(engine)
    await long.start(fleet, engine)
    await long.start(other, engine, stream=False)
    await long.start(other, engine)
    engine.may_load = False
    await commit_version(pool, lora_rank=0)
    await until(lambda: engine.loading)
    new = asyncio.create_task(call(other, max_tokens=1))
    engine.may_load = True
    assert (await new).spans == [(1, 0, 1)]
    await release(fleet, pool, lora_rank=0)
    assert await long.go_on() == [spans(0, 2)] * 3
    assert len(engine.requests) == 4


@pytest.mark.parametrize("verdict", ["good", "damaged"])
async def test_tokens_are_held_back_until_their_weights_pass_and_are_sampled_again_if_not(start, engine, verdict):
    fleet, pool = await start(engine, **FULL)
    long = Long(engine)
    chunks = await long.start(fleet, engine)
    await long.start(fleet, engine, stream=False)
    engine.may_score = False
    folder = pool.settings.home / "checkpoint"
    probe = save_scripted_version(folder, "v1")
    save_scripted_version(folder, "v1" if verdict == "good" else "damaged")
    await commit_version(pool, lora_rank=0, folder=folder, probe=probe)
    await until(lambda: "to score the probe" in str(fleet.report()["waiting_for"]))
    long.may_end = True
    await until(lambda: not engine.running)
    await asyncio.sleep(0.15)
    assert received(chunks) == HALF
    engine.may_score = True
    assert await long.go_on() == [spans(0, 1) if verdict == "good" else whole(0)] * 2
    assert fleet.report()["problem"] is None


async def test_replies_go_on_after_a_reload_fails_and_after_the_leader_dies_in_a_pause(start, engine, new_settings):
    async with AsyncExitStack() as first:
        _, pool = await first.enter_async_context(running_fleet(new_settings({"engine.urls": [engine.url], **FULL})))
        fleet, pool = await start(like=pool)
        long = Long(engine)
        chunks = await long.start(fleet, engine)
        probe = save_scripted_version(pool.settings.home / "meant")
        await commit_version(pool, lora_rank=0, folder=pool.settings.home / "missing", probe=probe)
        await until(lambda: received(chunks) > HALF)
        engine.may_load = False
        await commit_version(pool, lora_rank=0)
        await until(lambda: engine.loading)
    engine.may_load = True
    await until(lambda: fleet.live_version == 2)
    [found] = await long.go_on()
    assert [span.version for span in found] == [0, 2] and not engine.faults
    assert engine.requests[1]["prompt"] == PROMPT + IDS[:HALF]


@pytest.mark.parametrize("bound", [{"version": 0}, {"presence_penalty": 1.0}])
async def test_a_call_that_must_keep_its_version_holds_up_the_swap_but_no_other_call(start, engine, bound):
    fleet, pool = await start(engine, **FULL)
    long = Long(engine)
    await long.start(fleet, engine, **bound)
    await commit_version(pool, lora_rank=0)
    await until(lambda: is_draining(fleet))
    assert (await call(fleet, max_tokens=1)).version == 0
    assert await long.go_on() == [whole(0)]
    await until(lambda: fleet.live_version == 1)


@pytest.mark.parametrize(
    ("setting", "from_0_1"),
    [({"gateway.promote": "manual"}, False), ({"engine.shared_cache": True}, False), ({}, True)],
)
async def test_an_engine_is_drained_for_an_unapproved_version_a_shared_cache_and_an_experiment_from_0_1(
    start, engine, new_settings, setting, from_0_1
):
    async with open_pool(new_settings({"engine.urls": [engine.url], **FULL, **setting})) as created:
        await created._database.fetch("UPDATE _experiment SET from_0_1 = $1", from_0_1)
    fleet, pool = await start(like=created)
    long = Long(engine)
    await long.start(fleet, engine)
    await commit_version(pool, lora_rank=0)
    await until(lambda: is_draining(fleet) and holding(fleet) == [[]])
    assert await long.go_on() == [whole(0)]


async def test_an_unstreamed_reply_outlasts_the_tries_of_a_version_that_keeps_failing(start, engine, monkeypatch):
    monkeypatch.setitem(reconciler.RETRY_SECONDS, "full", 0.5)
    fleet, pool = await start(engine, **FULL)
    long = Long(engine)
    await long.start(fleet, engine, stream=False)
    probe = save_scripted_version(pool.settings.home / "meant")
    await commit_version(pool, lora_rank=0, folder=pool.settings.home / "missing", probe=probe)
    await until(lambda: len(engine.requests) > 1)
    await until(lambda: "its calls get" in str(fleet.report()["waiting_for"]) or len(engine.requests) > 2)
    assert await long.go_on() == [whole(0)]
    assert len(engine.requests) == 2


async def test_a_split_call_holds_up_the_swap_until_its_kv_has_been_fetched(start, new_engine):
    decoder, prefiller = new_engine(), new_engine()
    split = {"engine.prefill_urls": [prefiller.url], "engine.prefill_min_tokens": 1}
    fleet, pool = await start(decoder, **FULL, **split)
    long = Long(decoder)
    decoder.say(Scripted(ids=IDS, delay=0.5, token_delay=0.001, may_end=lambda: long.may_end))
    await long.start(fleet, decoder, stream=False)
    await release(fleet, pool, lora_rank=0)
    [(before, after)] = await long.go_on()
    assert decoder.requests[0]["kv_transfer_params"] and (before.version, after.version) == (0, 1)


async def test_a_gateway_whose_lease_lapsed_holds_its_streams_until_their_weights_are_named(start, engine, monkeypatch):
    fleet, _ = await start(engine, **FULL)
    long = Long(engine)
    chunks = await long.start(fleet, engine)
    monkeypatch.setattr(FleetView, "has_lease_since", lambda *_: False)
    assert await long.go_on() == [whole(0)]
    assert len(chunks[-1].ids) == HALF


async def test_a_stream_without_labels_fails_if_its_weights_change_while_the_lease_is_lapsed(
    start, engine, monkeypatch
):
    fleet, _ = await start(engine, **FULL)
    long = Long(engine)
    chunks = await long.start(fleet, engine, top_logprobs=20)
    monkeypatch.setattr(FleetView, "has_lease_since", lambda *_: False)
    await fleet._view.engines[engine.url].client.post("/update_weight_version", {"new_version": "forgeway:unproven"})
    with pytest.raises(Refusal, match="no longer holds"):
        await long.go_on()
    assert received(chunks) == HALF


async def test_the_spans_are_stored_and_overlap_if_the_reply_is_cut_short(new_settings, engine):
    async def ask(**fields):
        reply = await chat(http, [{"role": "user", "content": str(fields)}], **fields)
        sql = "SELECT version, version_spans::text FROM calls WHERE id = $1"
        [(version, found)] = await http.pool._database.fetch(sql, reply.json()["id"])
        assert reply.headers["x-forgeway-version"] == str(version)
        return version, found and [(span["version"], span["start"], span["end"]) for span in json.loads(found)]

    long = Long(engine)
    async with gateway_here(new_settings({"engine.urls": [engine.url], **FULL})) as http:
        ended = asyncio.create_task(ask(max_tokens=len(IDS)))
        await until(lambda: engine.running == 1)
        # The engine is told of only four stop strings, so it is the gateway that ends this reply, long before its end.
        engine.say(Scripted(ids=[5] * 100 + IDS + [5] * 80, token_delay=0.004, may_end=lambda: long.may_end))
        cut = asyncio.create_task(ask(stop=[*"\x01\x02\x03\x04", engine.tokenizer.decode(IDS[:4])]))
        await until(lambda: engine._sampled > 50 + HALF)
        await reaches(http.pool, await commit_version(http.pool, lora_rank=0), "live")
        long.may_end = True
        assert await ended == (0, spans(0, 1))
        version, (older, newer) = await cut
        assert (version, older, newer[::2]) == (0, (0, 0, 104), (1, 104)) and 0 < newer[1] <= 100
        assert await ask(max_tokens=1) == (1, None)
