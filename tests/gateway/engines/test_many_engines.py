"""Several engines: failover, the list of engines, split prefill and routing."""

import asyncio
import random
from collections import Counter

import pytest

from forgeway.errors import ForgewayError
from forgeway.gateway.engines.addresses import read_addresses
from forgeway.gateway.engines.routing import Load, Router
from forgeway.settings import EngineSettings
from tests.support.fleet import call, generation, holding, release, until
from tests.support.scripted_engine import Scripted

LONG = list(range(1000, 4000))


async def test_a_call_that_one_engine_fails_is_served_by_another(start, new_engine):
    failing, sound = new_engine(), new_engine()
    failing.script = lambda body: Scripted(status=500)
    fleet, _ = await start(failing, sound)
    await asyncio.gather(*(call(fleet, episode=f"e{n}") for n in range(8)))
    assert len(sound.requests) == 8 and failing.requests
    assert fleet.report()["problem"] is None and failing.url in fleet.report()["warnings"][0]


async def test_an_engine_that_fails_a_versions_probe_gets_none_of_its_calls(start, new_engine):
    inert, sound = new_engine("inert"), new_engine()
    fleet, pool = await start(inert, sound)
    await release(fleet, pool)
    await asyncio.gather(*(call(fleet, episode=f"e{n}") for n in range(8)))
    assert not inert.requests and inert.url in fleet.report()["warnings"][0]


async def test_engines_join_and_leave_through_the_file_and_running_calls_finish(start, new_engine, tmp_path):
    old, new, listed = new_engine(), new_engine(), tmp_path / "engines.txt"
    listed.write_text(old.url)
    fleet, pool = await start(**{"engine.urls_file": listed})
    await release(fleet, pool)
    old.say(Scripted(ids=[5] * 20, token_delay=0.1))
    running = asyncio.create_task(call(fleet, stream=True))
    await until(lambda: old.running)
    listed.write_text("not a URL")
    await until(lambda: "line 1" in str(fleet.report()["warnings"]))
    listed.write_text(f"# replaced\n{new.url}/v1\n")
    await until(lambda: holding(fleet)[1:] == [[1]] or fleet.report()["engines"][0]["url"] == new.url)
    assert (await call(fleet)).version == 1 and [body["weights"] for body in new.requests] == ["v1"]
    assert (await running).ids == [5] * 20
    await until(lambda: [engine["url"] for engine in fleet.report()["engines"]] == [new.url])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    listed = tmp_path / "engines.txt"
    listed.write_bytes("http://a:1/ # é\r\n\r\n\tprefill  http://b:2/v1\r\nhttp://a:1".encode(encoding))
    assert read_addresses(EngineSettings(urls_file=listed)) == {"http://a:1": "decode", "http://b:2": "prefill"}


@pytest.mark.parametrize("text", ["gpu-1:8000", "prefill", "http://a:1 http://b:2", "http://a:99999", "http://u:p@a"])
def test_a_line_that_names_no_engine_is_refused(tmp_path, text):
    (tmp_path / "engines.txt").write_text(f"http://a:1\n{text}\n")
    with pytest.raises(ForgewayError, match="line 2"):
        read_addresses(EngineSettings(urls_file=tmp_path / "engines.txt"))


async def test_long_prompts_go_through_the_prefill_engine_and_either_role_stands_in_for_the_other(start, new_engine):
    prefill, decode = new_engine(), new_engine()
    fleet, _ = await start(decode, **{"engine.prefill_urls": [prefill.url]})
    await call(fleet, episode="short")
    await call(fleet, LONG, stream=True)
    await call(fleet, [*LONG, 5, 6], shared=len(LONG))
    handover = {"do_remote_prefill": True, "remote_port": prefill.port}
    assert [body.get("kv_transfer_params") for body in decode.requests] == [None, handover, None]
    ((_, asked),) = prefill.log
    assert (asked["max_tokens"], asked["stream"], asked["cache_salt"]) == (1, False, decode.requests[1]["cache_salt"])

    prefill.stop()
    await call(fleet, LONG[::-1], episode="other")
    assert "kv_transfer_params" not in decode.requests[3]
    prefill.start()
    decode.stop()
    await call(fleet, LONG)
    assert len(prefill.requests) == 1


def send(router, loads, *prompt, version=0, finish=True, **options):
    asked = generation(*prompt, **options)
    route = router.choose(asked, version, loads)
    router.begin(route, loads[route.url], len(asked.prompt_ids))
    if finish:
        router.end(route, loads[route.url])
    return route


def test_a_call_follows_its_cache_until_the_queue_there_costs_more():
    router, loads = Router(), {name: Load() for name in "abcd"}
    first = send(router, loads, LONG)
    later = {"shared": len(LONG)}
    loads[first.url].calls = 3
    near = send(router, loads, LONG + [5] * 10, **later)
    assert (near.url, near.uncached_tokens) == (first.url, 10)
    assert send(router, loads, LONG + [5] * 10, version=1, **later).url != first.url
    loads[first.url].calls = 100
    assert send(router, loads, LONG + [5] * 20, **later).url != first.url


def test_a_shared_cache_lets_a_call_move_sooner():
    router, loads = Router(shared_cache=True), {name: Load() for name in "ab"}
    first = send(router, loads, LONG)
    loads[first.url].calls = 8
    assert send(router, loads, [*LONG, 5], shared=len(LONG)).url != first.url


def test_a_groups_episodes_share_an_engine_and_unrelated_ones_spread_out():
    router, loads = Router(), {name: Load() for name in "abcd"}
    assert len({send(router, loads, LONG, episode=f"e{n}", group="g", finish=False).url for n in range(8)}) == 1
    loads = {name: Load() for name in "abcd"}
    assert len({send(router, loads, [n] * 3000, episode=f"s{n}", finish=False).url for n in range(4)}) == 4


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("differing", [7, 301])
def test_long_prompts_that_differ_in_one_early_token_are_spread(differing, at_once):
    router, loads, noise = Router(), {name: Load() for name in "abc"}, random.Random(0)
    routes = []
    for n in range(24):
        prompt = [n if at == differing else 1000 + at for at in range(9000)]
        routes.append(route := send(router, loads, prompt, episode=f"e{n}", finish=not at_once))
        if not at_once:
            seconds = noise.uniform(1, 1.5) * (3 if n == 0 else 1)
            router.learn(route, loads[route.url], prompt_tokens=9000, tokens=5, seconds=seconds)
    assert all(route.uncached_tokens >= 9000 - differing for route in routes)
    calls = Counter(route.url for route in routes)
    assert min(calls[name] for name in loads) >= 4


def test_gateways_that_share_nothing_send_an_episode_to_the_same_engine():
    homes = []
    for n in range(200):
        first = send(Router(), {name: Load() for name in "abcd"}, LONG, episode=f"e{n}")
        later = send(Router(), {name: Load() for name in "dcba"}, [*LONG, 5], episode=f"e{n}", shared=len(LONG))
        assert first.url == later.url
        homes.append(first.url)
    assert min(map(homes.count, "abcd")) > 30
