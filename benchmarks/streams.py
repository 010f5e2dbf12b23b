"""What a streamed token costs the gateway and Postgres, beside rLLM's gateway, and how long it is held back.

    python -m benchmarks.streams [--peers .venv-peers]

64 clients each stream a reply of 400 tokens. The engine sends each stream 50 tokens a second, one to an event, in vLLM's
format. The streams are out of step with each other, so no two tokens arrive together.
"""

import argparse
import asyncio
import itertools
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import orjson
from aiohttp import web

from tests.support.scripted_engine import ScriptedEngine

from .peers import rllm
from .served import Served, cpu_seconds, served

WORD = " word"
LAST_EVENTS = {"chat/completions": b"[DONE]", "responses": b"response.incomplete", "messages": b"message_stop"}
TOOLS = {
    "chat/completions": {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}},
    "responses": {"type": "function", "name": "look", "parameters": {"type": "object"}},
    "messages": {"name": "look", "input_schema": {"type": "object"}},
}
"""A tool is offered, so that the gateway has to watch the text for a call."""
FIRST_TAG = 1000
"""A call's limit on tokens is this plus its number, which tells the engine through any gateway whose stream it is."""

episode_numbers = itertools.count()


class Load(NamedTuple):
    streams: int
    tokens: int
    tokens_a_second: float


STANDARD = Load(streams=64, tokens=400, tokens_a_second=50)
WARM_UP = Load(streams=64, tokens=10, tokens_a_second=50)
MANY_AND_SLOW = Load(streams=1000, tokens=20, tokens_a_second=2)


class PacedEngine(ScriptedEngine):
    """It streams chat completions too, for the peer. `sent` has the time at which each stream's tokens left."""

    load = STANDARD
    sent: dict[int, list[float]]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read() or b"{}")
        if not body.get("stream") or body.get("user") == "forgeway-probe":
            return await super()._handle(request)
        [token], load, sent = self.encode(WORD), self.load, self.sent[body["max_tokens"] - FIRST_TAG]
        is_chat = request.path.endswith("/chat/completions")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        start = time.monotonic()
        for at in range(load.tokens):
            await asyncio.sleep(start + at / load.tokens_a_second - time.monotonic())
            event = _token_event(token, "length" if at == load.tokens - 1 else None, is_chat=is_chat)
            sent.append(time.monotonic())
            await response.write(event)
        await response.write(b"data: [DONE]\n\n")
        return response


def _token_event(token: int, finish_reason: str | None, *, is_chat: bool) -> bytes:
    choice: dict[str, Any] = {"index": 0, "token_ids": [token], "finish_reason": finish_reason}
    if is_chat:
        entry = {"token": WORD, "logprob": -0.25, "bytes": list(WORD.encode()), "top_logprobs": []}
        choice |= {"delta": {"content": WORD}, "logprobs": {"content": [entry]}}
    else:
        logprobs = {"text_offset": [0], "token_logprobs": [-0.25], "tokens": [WORD], "top_logprobs": [{WORD: -0.25}]}
        choice |= {"text": WORD, "logprobs": logprobs, "stop_reason": None, "prompt_token_ids": None}
    kind = "chat.completion.chunk" if is_chat else "text_completion"
    envelope = {"id": "cmpl-0123456789abcdef", "object": kind, "created": 1_800_000_000, "model": "policy"}
    return b"data: %b\n\n" % orjson.dumps({**envelope, "choices": [choice]})


async def stream(session: aiohttp.ClientSession, base_url: str, path: str, number: int, load: Load) -> list[float]:
    """The time at which each token arrived."""
    history, limit = ("input", "max_output_tokens") if path == "responses" else ("messages", "max_tokens")
    body = {"model": "policy", "stream": True, "tools": [TOOLS[path]], limit: FIRST_TAG + number}
    body[history] = [{"role": "user", "content": "Go"}]
    await asyncio.sleep(number / load.streams * (1 + 1 / load.tokens_a_second))
    arrived: list[float] = []
    parts = []
    async with session.post(f"{base_url}/{path}", json=body, raise_for_status=True) as answer:
        async for part in answer.content.iter_any():
            parts.append(part)
            arrived += [time.monotonic()] * part.count(WORD.encode())
    if len(arrived) < load.tokens or LAST_EVENTS[path] not in b"".join(parts):
        raise RuntimeError(f"a stream of {path} ended after {len(arrived)} of {load.tokens} tokens")
    return arrived[: load.tokens]  # Responses repeats the text in its last events


def measure(engine: PacedEngine, url: str, path: str, load: Load, cpu: Callable[[], float]) -> tuple[float, str]:
    """The microseconds of CPU for each token, and a row that also says how long the tokens took from the engine."""

    async def run() -> list[list[float]]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            urls = [url.format(next(episode_numbers)) for _ in range(load.streams)]
            return await asyncio.gather(*(stream(session, one, path, at, load) for at, one in enumerate(urls)))

    engine.load, engine.sent = load, {number: [] for number in range(load.streams)}
    before = cpu()
    arrivals = asyncio.run(run())
    time.sleep(0.3)  # rLLM stores a call after its stream has ended
    cost = 1e6 * (cpu() - before) / (load.streams * load.tokens)
    delays = [
        [1000 * (arrived - sent) for sent, arrived in zip(engine.sent[number], times, strict=True)]
        for number, times in enumerate(arrivals)
    ]
    first, every = sorted(one[0] for one in delays), sorted(itertools.chain(*delays))
    median, worst = every[len(every) // 2], every[len(every) * 99 // 100]
    return cost, f"{cost:.0f} µs | {first[len(first) // 2]:.1f} ms | {median:.0f} ms | {worst:.0f} ms"


def measure_forgeway(stack: Served, path: str, load: Load) -> tuple[float, str]:
    url = f"{stack.gateway.url}/e/s{{}}/v1"
    return measure(stack.gateway.engine, url, path, load, lambda: sum(stack.cpu()))


def measure_rllm(environment: Path, engine: PacedEngine) -> float:
    with rllm(environment, engine.url) as peer:
        for load in (WARM_UP, STANDARD):
            url = f"{peer.url}/sessions/s{{}}/v1"
            cost, row = measure(engine, url, "chat/completions", load, lambda: cpu_seconds(peer.pid))
    print(f"| rLLM, chat/completions | {row} | |")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, help="an environment with rllm-model-gateway")
    peers = parser.parse_args().peers
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    print("| Gateway | CPU per token | Delay of the first | Median delay | 99th percentile | Of rLLM's CPU |")
    with PacedEngine() as engine:
        theirs = peers and measure_rllm(peers, engine)
        with served(engine) as stack:
            measure_forgeway(stack, "chat/completions", WARM_UP)
            for path in LAST_EVENTS:
                ours, row = measure_forgeway(stack, path, STANDARD)
                print(f"| Forgeway, {path} | {row} |", f"{ours / theirs:.0%} |" if theirs else "|")
            _, row = measure_forgeway(stack, "chat/completions", MANY_AND_SLOW)
            print(f"| Forgeway, {MANY_AND_SLOW.streams:,} slow streams | {row} | |")


if __name__ == "__main__":
    main()
