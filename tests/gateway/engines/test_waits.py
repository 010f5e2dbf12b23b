"""Engines that are slow to load, to drain or to answer: each wait is named and ends, and a hang is told from load."""

import asyncio

import pytest

from forgeway.gateway.conversation import Refusal
from forgeway.gateway.engines import client, reconciler, watchdog
from forgeway.pool import processes
from tests.support.fleet import call, commit_version, holding, release, until
from tests.support.scripted_engine import Scripted

HANG_SECONDS = 0.5
QUICK = {"engine.hang_seconds": HANG_SECONDS}
FULL = {"train.lora_rank": 0}
LONG_REPLY = Scripted(ids=[5] * 60, token_delay=3 * HANG_SECONDS / 60)


def states(fleet):
    return [engine["state"] for engine in fleet.report()["engines"]]


def paths(engine):
    return [path for path, _ in engine.log]


async def test_a_reload_that_outlasts_every_check_is_named_and_goes_live(start, engine, monkeypatch, caplog):
    fleet, pool = await start(engine, **FULL, **QUICK, **{"engine.wait_seconds": 0.1})
    engine.may_load = False
    await commit_version(pool, lora_rank=0)
    await until(lambda: engine.loading)
    monkeypatch.setattr(client, "ANSWER_SECONDS", HANG_SECONDS)
    waiting = asyncio.create_task(call(fleet))
    await asyncio.sleep(3 * HANG_SECONDS)
    assert fleet.ready and fleet.report()["waiting_for"].startswith(f"engine {engine.url} to load version 1")
    engine.may_load = True
    assert (await waiting).version == 1
    assert paths(engine).count("/collective_rpc") == 1 and not caplog.records


async def test_a_gateway_that_starts_during_a_reload_says_so_and_then_serves(start, engine, monkeypatch):
    monkeypatch.setattr(client, "ANSWER_SECONDS", HANG_SECONDS)
    engine.loading = True
    fleet, _ = await start(engine, **FULL)
    await until(lambda: "it is loading weights, or it hangs" in fleet.report()["problem"])
    engine.loading = False
    assert (await call(fleet)).ids


async def test_an_adapter_whose_load_blocks_the_core_for_long_goes_live(start, engine):
    fleet, pool = await start(engine, **QUICK)
    engine.may_load = False
    await commit_version(pool)
    engine.say(Scripted(delay=600))
    moved = asyncio.create_task(call(fleet))
    await until(lambda: states(fleet) == ["down"])
    assert "to load version 1" in fleet.report()["engines"][0]["waiting_for"]
    engine.may_load = True
    await until(lambda: fleet.live_version == 1)
    assert (await moved).ids and paths(engine).count("/v1/load_lora_adapter") == 1


async def test_a_stream_that_holds_the_drain_is_named_in_status_and_aborted_in_the_end(start, new_engine, monkeypatch):
    engine = new_engine("no_generate")
    monkeypatch.setattr(processes, "REPORT_SECONDS", 0.05)
    monkeypatch.setattr(reconciler, "DRAIN_SECONDS", 1.5)
    fleet, pool = await start(engine, **FULL)
    engine.say(Scripted(ids=[5] * 6000, token_delay=0.05))
    stream = asyncio.create_task(call(fleet, stream=True, max_tokens=6000))
    await until(lambda: engine.running)
    await commit_version(pool, lora_rank=0)

    async def is_named():
        return (await pool.status())["waiting_for"].startswith(f"engine {engine.url} to drain for version 1")

    async with pool.reporting("gateway", fleet.report):
        await until(is_named)
    assert fleet.report()["problem"] is None and "to drain" in fleet.outage()
    with pytest.raises(Refusal, match="aborted"):
        await stream
    assert (await call(fleet)).version == 1


@pytest.mark.parametrize("lora_rank", [8, 0])
async def test_calls_and_releases_leave_a_hung_core_until_it_samples_again(start, new_engine, lora_rank):
    hung, other = new_engine(), new_engine("down")
    fleet, pool = await start(hung, other, **QUICK, **{"train.lora_rank": lora_rank})
    hung.faults.add("hung")
    waiting = asyncio.gather(call(fleet), call(fleet, stream=True))
    await until(lambda: hung.running == 2)
    other.faults.clear()
    await release(fleet, pool, lora_rank=lora_rank)
    assert all(reply.ids for reply in await waiting) and len(other.requests) == 2
    assert states(fleet) == ["down", "up"] and "has sampled no token" in fleet.report()["warnings"][0]
    hung.faults.clear()
    await until(lambda: [1 in versions for versions in holding(fleet)] == [True, True])


async def test_the_only_engine_hangs_and_its_calls_fail_as_the_gateways_fault(start, engine):
    fleet, _ = await start(engine, **{"engine.hang_seconds": 1.5, "engine.wait_seconds": 0.1})
    engine.faults.add("hung")
    waiting = asyncio.create_task(call(fleet))
    # This keeps an agent that gives up before the verdict from being scored for it.
    await until(lambda: "had stopped sampling" in str(fleet.outage()))
    with pytest.raises(Refusal, match="answers /health, but has sampled no token") as refused:
        await waiting
    assert refused.value.status == 503 and not fleet.ready


@pytest.mark.parametrize(("faults", "stream"), [((), False), (("no_metrics",), True)])
async def test_an_engine_too_busy_to_answer_a_probe_is_not_taken_for_hung(start, new_engine, faults, stream, caplog):
    engine = new_engine(*faults, slots=1)
    fleet, _ = await start(engine, **QUICK)
    engine.say(LONG_REPLY)
    replies = await asyncio.gather(*(call(fleet, stream=stream) for _ in range(3)))
    assert max(len(reply.ids) for reply in replies) == 60
    assert not engine.aborted and not caplog.records


async def test_a_long_step_of_the_built_in_engine_is_not_taken_for_a_hang(start, new_engine, monkeypatch):
    monkeypatch.setattr(watchdog, "HANG_SECONDS", HANG_SECONDS)
    monkeypatch.setattr(watchdog, "TICK_SECONDS", HANG_SECONDS / 8)
    engine = new_engine("built_in")
    fleet, _ = await start(engine)
    engine.faults.add("hung")
    waiting = asyncio.create_task(call(fleet))
    await asyncio.sleep(3 * HANG_SECONDS)
    assert states(fleet) == ["up"]
    engine.faults.remove("hung")
    assert (await waiting).ids and len(engine.requests) == 1
