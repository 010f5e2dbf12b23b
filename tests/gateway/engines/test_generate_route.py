"""Which of the engine's two routes a call takes, and that both give the same reply."""

import pytest

from tests.support.fleet import PROMPT, call
from tests.support.scripted_engine import GENERATE

COMPLETIONS = "/v1/completions"
FULL = {"train.lora_rank": 0}


async def test_adapters_keep_to_the_cheaper_route(start, engine):
    fleet, _ = await start(engine)
    await call(fleet)
    assert engine.requests[-1]["path"] == COMPLETIONS


async def test_full_weights_give_the_same_reply_with_and_without_the_generate_route(start, new_engine):
    sampling = {"temperature": 0.5, "stop": ["c"], "structured_outputs": {"json": {}}, "seed": 4}
    replies = []
    for engine, path in ((new_engine(), GENERATE), (new_engine("no_generate"), COMPLETIONS)):
        fleet, _ = await start(engine, **FULL)
        for stream in (False, True):
            engine.say("a b c d")
            reply = await call(fleet, stream=stream, position=7, top_logprobs=2, **sampling)
            tops = [top for chunk in reply.chunks for top in chunk.top_logprobs]
            replies.append((reply.ids, reply.logprobs, tops, reply.chunks[-1].finish_reason, reply.chunks[-1].suspect))
            sent = engine.requests[-1]
            assert sent.items() >= (sampling | {"path": path, "prompt": PROMPT, "priority": 7}).items()
            assert sent["cache_salt"].endswith("-v0")
    assert len(replies[0][0]) == len(replies[0][2]) == 3 and replies == [replies[0]] * 4


@pytest.mark.parametrize(("top", "path", "asked"), [(19, GENERATE, 20), (20, COMPLETIONS, 20)])
async def test_the_sampled_token_never_takes_the_place_of_one_of_the_likeliest(start, engine, top, path, asked):
    fleet, _ = await start(engine, **FULL)
    await call(fleet, top_logprobs=top)
    assert (engine.requests[-1]["path"], engine.requests[-1]["logprobs"]) == (path, asked)
