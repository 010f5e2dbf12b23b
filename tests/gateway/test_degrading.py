"""The gateway under a database outage, a stall, SIGTERM and overload."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest

from forgeway.gateway import background, limits
from forgeway.pool import open_pool
from tests.chaos.proxy import Proxy
from tests.support.in_process import ADMIN, chat, gateway_here
from tests.support.scripted_engine import Scripted, ScriptedEngine
from tests.support.stack import eventually, query

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def engine():
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture
async def network(database_url):
    async with Proxy(urlsplit(database_url).port) as proxy:
        yield proxy


@pytest.fixture
def settings(new_settings, engine, network, database_url):
    url = database_url.replace(f":{network.ports[0]}/", f":{network.port}/")
    return new_settings({"engine.urls": [engine.url], "database_url": url})


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def test_while_postgres_is_down_a_reply_is_held_back_until_it_is_stored(settings, engine, network, database_url):
    async with gateway_here(settings) as http:
        engine.say(Scripted(delay=0.5))
        sampled = asyncio.create_task(chat(http, HELLO))
        await until(lambda: engine.running)
        ports, network.ports = network.ports, ()
        network.cut_all()
        new = asyncio.create_task(chat(http, HELLO, "/e/new/v1"))
        reward = await http.post("/api/episodes/any/finish", json={"reward": 1}, headers=ADMIN)
        assert (reward.status_code, reward.headers["retry-after"]) == (503, "1")
        await until(lambda: not engine.running)
        assert [call.result().text for call in (await asyncio.wait([sampled, new], timeout=1))[0]] == []
        network.ports = ports
        replies = {(await call).json()["id"] for call in (sampled, new)}
        stored = query(database_url, settings.db_schema, "SELECT id FROM calls")
        assert {row["id"] for row in stored} == replies


@pytest.mark.slow
async def test_when_postgres_hangs_every_request_ends_in_a_retryable_error(
    settings, engine, network, database_url, caplog
):
    async with gateway_here(settings) as http:
        assert (await chat(http, HELLO, "/e/first/v1")).is_success
        engine.say(Scripted(delay=0.5))
        streamed = asyncio.create_task(chat(http, HELLO, stream=True))
        await until(lambda: engine.running)
        network.flowing.clear()
        try:
            async with asyncio.timeout(120):
                waiting = chat(http, HELLO, "/e/second/v1"), http.get("/api/status", headers=ADMIN)
                assert [answer.status_code for answer in await asyncio.gather(*waiting)] == [503, 503]
                events = (await streamed).text
                await until(lambda: f"database at 127.0.0.1:{network.port}" in caplog.text)
            assert "database_unavailable" in events and '"finish_reason":"stop"' not in events
            assert query(database_url, settings.db_schema, "SELECT episode_id FROM calls") == [{"episode_id": "first"}]
        finally:
            network.flowing.set()
        assert (await chat(http, HELLO, "/e/third/v1")).is_success


async def test_a_stall_is_named_in_status_and_in_the_log(settings, monkeypatch, caplog):
    assert background.STALL_SECONDS + 2 * background.WATCH_SECONDS <= 60
    caplog.set_level("INFO", background.log.name)
    monkeypatch.setattr(background, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(background, "WATCH_SECONDS", 0.1)
    async with gateway_here(settings) as http:
        await until(lambda: "training waits for a trainer: none is running" in caplog.text)
        async with open_pool(settings) as pool, pool.trainer_lock():
            group = (await http.post("/api/groups", json={"task": "t"}, headers=ADMIN)).json()
            await until(lambda: f"training waits for the group at the head ({group['id']}" in caplog.text)
            assert group["id"] in (await http.get("/api/status", headers=ADMIN)).json()["waiting_for"]
    levels = {record.message[:28]: record.levelname for record in caplog.records}
    assert (levels["training waits for a trainer"], levels["training waits for the group"]) == ("WARNING", "INFO")


def test_sigterm_takes_no_new_call_and_ends_those_in_flight(start_gateway):
    gateway = start_gateway()

    def refuses():
        try:
            return not httpx.get(f"{gateway.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return True

    def ask(stream):
        return gateway.http.post("/v1/chat/completions", json={"model": "policy", "messages": HELLO, "stream": stream})

    gateway.engine.script = lambda _: Scripted(text="one two three", token_delay=0.75)
    with ThreadPoolExecutor() as threads:
        answers = threads.map(ask, [False, True])
        eventually(lambda: gateway.engine.running == 2)
        gateway.process.send_signal(signal.SIGTERM)
        eventually(refuses)
        whole, streamed = answers
    assert "one two three" in whole.text and streamed.text.endswith("data: [DONE]\n\n")
    assert gateway.process.wait(60) == 0
    assert gateway.sql("SELECT finish_reason, excluded FROM calls") == [{"finish_reason": "stop", "excluded": None}] * 2


async def test_a_call_past_the_limit_in_flight_is_refused_while_the_others_go_on(settings, engine, monkeypatch):
    monkeypatch.setattr(limits, "CALLS_IN_FLIGHT", 1)
    async with gateway_here(settings) as http:
        engine.say(Scripted(delay=1))
        first = asyncio.create_task(chat(http, HELLO))
        await until(lambda: engine.running)
        refused = await chat(http, HELLO)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1") and "in flight" in refused.text
        assert (await first).is_success and (await chat(http, HELLO)).is_success


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"size": 1025}, 422, "1024"),
        ({"task": "x" * 4097}, 422, "4096"),
        ({"metadata": {"a": "x" * 2**16}}, 422, "64 KiB"),
        ({"metadata": {"a": json.loads("[" * 65 + "]" * 65)}}, 422, "64 levels"),
        ({"metadata": {"a": "x" * 2**20}}, 413, "1 MiB"),
    ],
)
def test_a_group_past_a_limit_is_refused_with_that_limit(gateway, fields, status, words):
    answer = gateway.admin.post("/api/groups", json={"task": "t", **fields})
    assert answer.status_code == status and words in answer.text
