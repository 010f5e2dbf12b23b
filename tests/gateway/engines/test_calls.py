"""Dispatching calls to an engine: retries, failures and logprobs."""

import asyncio
import itertools
import math
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgeway.gateway.conversation import Refusal
from forgeway.gateway.engines import state
from forgeway.gateway.engines.completions import ChunkReader
from forgeway.up import children
from tests.support.fleet import PROMPT, call, generation, until
from tests.support.scripted_engine import Scripted, scripted_logprobs

both_ways = pytest.mark.parametrize("stream", [False, True])


async def test_streamed_and_whole_replies_hold_the_same_ids_and_logprobs(start, engine):
    fleet, _ = await start(engine)
    assert fleet.ready and await fleet.context_limit() == engine.max_model_len
    assert fleet.report()["problem"] is None and fleet.report()["warnings"] == []
    engine.script = lambda body: Scripted(text="one two three", token_delay=0.02)
    whole, streamed = await call(fleet, position=7), await call(fleet, stream=True)
    assert whole.ids == streamed.ids == [*engine.encode("one two three"), engine.eos]
    assert whole.logprobs == streamed.logprobs == scripted_logprobs(PROMPT, whole.ids)
    assert len(streamed.chunks) > 1 and [chunk.finish_reason for chunk in streamed.chunks][-2:] == [None, "stop"]
    assert (whole.chunks[-1].cached_tokens, streamed.chunks[-1].cached_tokens) == (0, 32)
    assert not any(chunk.suspect for chunk in whole.chunks + streamed.chunks)
    assert [body["priority"] for body in engine.requests] == [7, 0]


@both_ways
async def test_aborts_and_failures_before_the_first_token_are_retried(start, engine, stream):
    fleet, _ = await start(engine)
    abort = Scripted(ids=[] if stream else [5, 6], finish_reason="abort")
    engine.say(abort, Scripted(status=503), Scripted(cut_after=0), "whole")
    assert (await call(fleet, stream=stream)).ids == [*engine.encode("whole"), engine.eos]


@pytest.mark.parametrize("failure", [{"cut_after": 2}, {"finish_reason": "abort"}])
async def test_a_failure_after_the_first_token_is_an_error_and_never_a_second_sample(start, engine, failure):
    fleet, _ = await start(engine)
    engine.say(Scripted(text="a b c d", token_delay=0.1, **failure))
    with pytest.raises(Refusal, match=engine.url) as refused:
        await call(fleet, stream=True)
    assert refused.value.status == 502 and len(engine.requests) == 1


async def test_a_request_that_the_engine_refuses_is_not_retried(start, engine):
    fleet, _ = await start(engine)
    engine.say(Scripted(status=400))
    with pytest.raises(Refusal, match="scripted failure") as refused:
        await call(fleet)
    assert refused.value.status == 400 and len(engine.requests) == 1


async def test_an_engine_that_fails_every_call_is_named_until_it_recovers(start, engine):
    fleet, _ = await start(engine)
    engine.script = lambda body: Scripted(status=500)
    with pytest.raises(Refusal, match=engine.url) as refused:
        await call(fleet)
    assert refused.value.status == 503 and engine.url in fleet.report()["problem"]
    engine.script = lambda body: "ok"
    await call(fleet)
    assert fleet.report()["problem"] is None


async def test_closing_the_stream_aborts_the_generation(start, engine):
    fleet, _ = await start(engine)
    engine.script = lambda body: Scripted(ids=[5] * 60, token_delay=0.2)
    async with fleet.dispatch(None) as dispatch:
        chunks = dispatch.generate(generation(stream=True))
        await anext(chunks)
        await chunks.aclose()
    waiting = asyncio.create_task(call(fleet))
    await until(lambda: len(engine.requests) == 2)
    waiting.cancel()
    await until(lambda: engine.aborted == 2)
    assert fleet.report()["engines"][0]["calls"] == 0


@both_ways
async def test_missing_logprobs_are_nan(start, engine, stream):
    fleet, _ = await start(engine)
    engine.say(Scripted(ids=[5, 6], logprobs=[-1.0, None]), Scripted(ids=[5, 6], logprobs=[-1.0]))
    null, short = await call(fleet, stream=stream), await call(fleet, stream=stream)
    assert null.logprobs[0] == -1 and math.isnan(null.logprobs[1])
    assert len(short.logprobs) == 2 and short.chunks[-1].suspect


async def test_an_engine_that_fails_every_probe_still_serves_trainable_calls(start, new_engine):
    engine = new_engine("bare")
    fleet, _ = await start(engine)
    assert not (await call(fleet, temperature=0.6)).chunks[-1].suspect
    assert fleet.report()["problem"] is None and "could not be probed" in fleet.report()["warnings"][0]


async def test_raw_logprobs_are_suspect_where_the_temperature_matters(start, new_engine):
    fleet, _ = await start(new_engine("raw_logprobs"))
    assert "--logprobs-mode processed_logprobs" in fleet.report()["warnings"][0]
    assert [(await call(fleet, temperature=t)).chunks[-1].suspect for t in (1.0, 0.5)] == [False, True]


async def test_probes_whose_connection_breaks_are_asked_again(start, new_engine):
    fleet, _ = await start(new_engine("cut_probe", "raw_logprobs"))
    (warning,) = fleet.report()["warnings"]
    assert "raw logprobs" in warning


async def test_with_no_engine_a_call_gets_503_with_the_fix(start, engine):
    engine.stop()
    fleet, _ = await start(engine, **{"engine.wait_seconds": 0.1})
    expected = f"engine {engine.url} does not answer (connection refused); start it, or correct engine.urls"
    assert not fleet.ready and fleet.report()["problem"] == expected
    for waiting in (fleet.context_limit(), call(fleet)):
        with pytest.raises(Refusal) as refused:
            await waiting
        assert (refused.value.status, refused.value.message) == (503, expected)


async def test_a_call_waits_through_a_restart(start, engine):
    fleet, _ = await start(engine)
    engine.say(Scripted(delay=60), "again")
    waiting = asyncio.create_task(call(fleet))
    await until(lambda: engine.running)
    engine.stop()
    await until(lambda: not fleet.ready)
    engine.start()
    assert (await waiting).ids[:-1] == engine.encode("again")


async def test_a_call_leaves_an_engine_that_stays_down_with_its_connection_open(start, new_engine, monkeypatch):
    monkeypatch.setattr(state, "STALL_SECONDS", 0.1)
    hung, other = new_engine(), new_engine("down")
    fleet, _ = await start(hung, other)
    hung.say(Scripted(delay=600))
    waiting = asyncio.create_task(call(fleet))
    await until(lambda: hung.running)
    hung.faults, other.faults = {"down"}, set()
    assert (await waiting).ids and len(other.requests) == 1


async def test_no_connection_limit_queues_calls(start, engine):
    fleet, _ = await start(engine)
    engine.script = lambda body: Scripted(ids=body["prompt"], delay=600)
    calls = [asyncio.create_task(call(fleet, [1000 + n], stream=True)) for n in range(300)]
    await until(lambda: engine.running == len(calls))
    for one in calls:
        one.cancel()
    await until(lambda: engine.aborted == len(calls))


STREAM = (
    b': comment\r\n\r\ndata: {"choices":[{"token_ids":[1,2],"logprobs":{"token_logprobs":[-1,-Infinity]}}]}\r\n\r\n'
    b'data:{"choices":[{"token_ids":[3],"logprobs":{"token_logprobs":[-3.5]},"finish_reason":"length"}]}\n\n'
    b'data: {"choices":[],"usage":{"prompt_tokens":4,"completion_tokens":3}}\n\ndata: [DONE]\n\n'
)


@given(st.lists(st.integers(0, len(STREAM)), max_size=6))
def test_a_stream_reads_the_same_wherever_it_is_cut(cuts):
    reader, edges = ChunkReader(4, list), [0, *sorted(cuts), len(STREAM)]
    chunks = [*filter(None, (reader.feed(STREAM[a:b]) for a, b in itertools.pairwise(edges))), reader.end()]
    assert [pair for c in chunks for pair in zip(c.ids, c.logprobs, strict=True)] == [
        (1, -1),
        (2, -math.inf),
        (3, -3.5),
    ]
    assert (chunks[-1].finish_reason, chunks[-1].suspect) == ("length", False)


def test_a_reply_that_lost_ids_is_served_from_its_text_but_suspect():
    lost = ChunkReader(4, lambda text: [9])
    lost.read(b'{"choices":[{"text":"hi","finish_reason":"stop"}]}')
    assert (lost.end().ids, lost.end().suspect) == ([9], True)
    miscounted = ChunkReader(4, list)
    miscounted.feed(STREAM.replace(b'"completion_tokens":3', b'"completion_tokens":4'))
    assert miscounted.end().suspect


async def test_the_engine_that_the_stack_starts_is_said_to_be_starting(start, engine, monkeypatch):
    monkeypatch.setattr(children.has_parent, "is_set", lambda: True)
    engine.stop()
    fleet, _ = await start(**{"engine.port": urlsplit(engine.url).port})
    assert fleet.report()["problem"] is None and not fleet.ready
    assert fleet.report()["waiting_for"].startswith(f"engine {engine.url} to start and load the model")
