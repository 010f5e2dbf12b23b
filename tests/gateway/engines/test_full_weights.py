"""Swapping full weights across engines while calls run."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgeway.gateway.conversation import Refusal
from forgeway.gateway.engines.swaps.swap_order import EngineWeights, next_swap, quorum
from tests.support.fleet import PROMPT, call, commit_version, holding, reaches, release, running_fleet, until
from tests.support.scripted_engine import Scripted, save_scripted_version, scripted_logprobs_of

FULL = {"train.lora_rank": 0}


def is_true_to_its_label(reply):
    return reply.logprobs == scripted_logprobs_of(reply.spans, PROMPT, reply.ids)


@asynccontextmanager
async def load(fleets, engines):
    """Agents that call without a pause, streamed and not. Yields their replies."""
    replies, running = [], True
    for engine in engines:
        engine.script = lambda body: Scripted(text="a b c", token_delay=0.02)

    async def agent(fleet, number):
        while running:
            replies.append(await call(fleet, stream=number % 2 == 0, episode=f"e{number}"))

    async with asyncio.TaskGroup() as agents:
        for number, fleet in enumerate(fleets * 3):
            agents.create_task(agent(fleet, number))
        yield replies
        running = False
    assert all(map(is_true_to_its_label, replies))


@pytest.mark.parametrize(("count", "drained"), [(1, True), (3, True), (2, False)])
async def test_weights_roll_under_two_gateways_load_and_survive_bad_checkpoints(start, new_engine, count, drained):
    engines = [new_engine("no_generate") if drained else new_engine() for _ in range(count)]
    fleet, pool = await start(*engines, **FULL)
    other, _ = await start(like=pool)
    home = pool.settings.home
    async with load([fleet, other], engines) as replies:
        await release(fleet, pool, lora_rank=0)
        await until(lambda: replies and replies[-1].version == 1)
        probe = save_scripted_version(home / "meant", "meant")
        save_scripted_version(home / "damaged", "damaged")
        for folder in ("missing", "damaged"):
            await reaches(pool, await commit_version(pool, lora_rank=0, folder=home / folder, probe=probe), "failed")
        await release(fleet, pool, lora_rank=0)
        await until(lambda: holding(other) == [[4]] * count and replies[-1].version == 4)
    assert {span.version for reply in replies for span in reply.spans} - {0} == {1, 4}
    assert not any("down" in engine.faults or engine.aborted for engine in engines)
    if not drained:  # The replies that a bad checkpoint interrupted went on in second requests.
        return
    assert sum(len(engine.requests) for engine in engines) == len(replies)
    # Not even a discarded attempt may write one version's KV under another's salt.
    assert len({(b["cache_salt"], b["weights"]) for e in engines for b in e.requests}) == len(
        {reply.version for reply in replies}
    )


async def test_an_engine_that_restarted_unnoticed_never_answers_for_trained_weights(start, engine):
    fleet, pool = await start(engine, **FULL)
    await release(fleet, pool, lora_rank=0)
    engine.stop()
    engine.start()
    replies = await asyncio.gather(call(fleet), call(fleet, stream=True))
    assert [reply.version for reply in replies] == [1, 1] and all(map(is_true_to_its_label, replies))


async def test_a_swap_that_its_leader_left_half_done_is_completed_before_any_request(start, engine, new_settings):
    async with AsyncExitStack() as first:
        settings = new_settings({"engine.urls": [engine.url], **FULL})
        fleet, pool = await first.enter_async_context(running_fleet(settings))
        await release(fleet, pool, lora_rank=0)
    engine.paused, engine.weights, engine._label = True, None, "forgeway:unproven"
    fleet, _ = await start(like=pool)
    assert is_true_to_its_label(await call(fleet)) and not engine.faults


@pytest.mark.parametrize("count", [1, 2])
async def test_a_pinned_version_borrows_an_engine_and_gives_it_back(start, new_engine, count):
    engines = [new_engine() for _ in range(count)]
    fleet, pool = await start(*engines, **FULL)
    await release(fleet, pool, lora_rank=0)
    await until(lambda: holding(fleet) == [[1]] * count)
    async with load([fleet], engines):
        pinned = await call(fleet, version=0)
        assert pinned.version == 0 and is_true_to_its_label(pinned)
        await until(lambda: holding(fleet) == [[1]] * count)


async def test_a_ready_version_is_verified_and_then_swapped_out_until_it_is_promoted(start, engine):
    fleet, pool = await start(engine, **FULL, **{"gateway.promote": "manual"})
    await reaches(pool, await commit_version(pool, lora_rank=0), "ready")
    assert (await call(fleet)).version == 0 and engine.requests[-1]["weights"] == "base"
    await pool.versions.promote(1)
    await until(lambda: fleet.live_version == 1)
    assert is_true_to_its_label(await call(fleet))


async def test_an_engine_without_the_swap_routes_is_named_and_keeps_serving(start, new_engine):
    fleet, pool = await start(new_engine("bare"), **FULL)
    await reaches(pool, await commit_version(pool, lora_rank=0), "failed")
    assert "VLLM_SERVER_DEV_MODE=1" in await pool.versions.problem(1)
    assert (await call(fleet)).version == 0


async def test_another_experiments_weights_never_pass_for_the_base_model(start, engine):
    engine.weights, engine._label = "theirs", "forgeway:other-12345678-v3"
    fleet, _ = await start(engine, **{"engine.wait_seconds": 0.1})
    with pytest.raises(Refusal, match="another experiment's weights"):
        await call(fleet)


@given(st.lists(st.sampled_from([None, 0, 1, 2]), min_size=1, max_size=8), st.sets(st.sampled_from([0, 1])))
def test_swapping_ends_with_the_release_on_half_the_engines_and_none_without_weights(versions, pinned):
    held = dict(enumerate(versions))
    for _ in range(3 * len(held)):
        holders = [EngineWeights(url=url, version=version, seconds_held=60) for url, version in held.items()]
        move = next_swap(holders, live=2, release=(3, quorum(len(held))), pinned=pinned, waiting=[])
        if move is None:
            break
        held[move[0]] = move[1]
    assert move is None and set(held.values()) <= {2, 3, *pinned}
    assert list(held.values()).count(3) == quorum(len(held))
