"""How a stream's tokens are joined, and what becomes of a client that stops reading."""

import asyncio
import socket
import uuid
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn

from forgeway.gateway import limits
from forgeway.gateway.api.connections import WriteTimeoutProtocol
from forgeway.gateway.engines import joining
from forgeway.jsontext import dumps
from tests.support.in_process import gateway_here
from tests.support.official_sdks import Sdks, body_of
from tests.support.scripted_engine import Scripted, ScriptedEngine

HELLO = [{"role": "user", "content": "Hello"}]
SMALL_BUFFER = 4096


@pytest.fixture
def engine():
    with ScriptedEngine() as engine:
        yield engine


@asynccontextmanager
async def listening(settings):
    """A gateway in this process, on sockets whose buffers fill at once. Yields its address and its pool."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SMALL_BUFFER)
        async with gateway_here(settings) as here:
            config = uvicorn.Config(here.app, http=WriteTimeoutProtocol, lifespan="off", ws="none", log_config=None)
            server = uvicorn.Server(config)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                yield listener.getsockname(), here.pool
            finally:
                server.should_exit = True
                await serving


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_joined_tokens_give_the_whole_reply_and_are_all_stored(gateway, protocol):
    episode, text = uuid.uuid4().hex, "One 𓀀 two. " * 8
    gateway.engine.say(Scripted(text=text, token_delay=0.002))
    seen = Sdks(f"{gateway.url}/e/{episode}").send(protocol, body_of(protocol, HELLO, stream=True))
    [call] = gateway.calls(episode)
    assert (seen.text, call["completion_ids"]) == (text, [*gateway.engine.encode(text), gateway.engine.eos])


async def test_the_first_tokens_wait_for_no_tick_and_later_ones_do(new_settings, engine, monkeypatch):
    monkeypatch.setattr(joining, "JOIN_SECONDS", 3600)
    engine.say(Scripted(text=" word" * 400, token_delay=0.001))
    words = 0
    async with listening(new_settings({"engine.urls": [engine.url]})) as ((host, port), _), httpx.AsyncClient() as http:
        url, body = f"http://{host}:{port}/v1/chat/completions", body_of("chat", HELLO, stream=True)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(60) as waiting, http.stream("POST", url, json=body, timeout=None) as answer:
                async for line in answer.aiter_lines():
                    words += line.count("word")
                    if words >= joining.UNJOINED_TOKENS:
                        waiting.reschedule(asyncio.get_running_loop().time() + 0.2)
    assert joining.UNJOINED_TOKENS <= words < 400


def test_the_engine_may_join_tokens_only_if_the_client_does_not_wait_for_them(gateway):
    for stream in (True, False):
        body = body_of("chat", HELLO, stream=stream, stop=list("12345"))
        gateway.http.post("/v1/chat/completions", json=body).raise_for_status()
    assert [(body["stream"], body["stream_interval"]) for body in gateway.engine.requests] == [(True, 1), (True, 16)]


async def test_a_client_that_stops_reading_is_cut_off_and_frees_its_engine(new_settings, engine, monkeypatch):
    monkeypatch.setattr(limits, "WRITE_SECONDS", 0.2)
    # The longest token fills the buffers soonest. The engine would take 8 s or more for all.
    longest = max(engine.tokenizer.get_vocab().items(), key=lambda item: len(item[0].strip("ĠĊ")))[1]
    engine.say(Scripted(ids=[longest] * 8000, token_delay=0.001))
    body = dumps(body_of("chat", HELLO, stream=True))
    async with listening(new_settings({"engine.urls": [engine.url]})) as (address, pool):
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SMALL_BUFFER)
            client.connect(address)
            client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
            async with asyncio.timeout(60):
                while not (engine.aborted and (calls := await pool._database.fetch("TABLE _calls"))):
                    await asyncio.sleep(0.02)
    assert [(call["finish_reason"], call["delivered"]) for call in calls] == [("abort", False)]
