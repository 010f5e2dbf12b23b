"""What the gateway costs under many streams, and on a very long history.

python -m benchmarks.streams
"""

import asyncio
import resource

import aiohttp
import orjson

from tests.support.scripted_engine import Scripted, ScriptedEngine

from .served import Served, served

TOKENS = 60
TOKENS_A_SECOND = 1500
"""Over all streams. Held equal, so that tokens reach the gateway one by one however many streams there are."""
FEW, MANY = 32, 1000
HISTORY_TOKENS = 190_000


async def stream(session: aiohttp.ClientSession, url: str) -> bool:
    body = {"model": "policy", "messages": [{"role": "user", "content": "Go"}], "stream": True}
    async with session.post(url, json=body) as answer:
        events = await answer.read()
    return answer.ok and events.count(b"word") == TOKENS - 1 and events.endswith(b"data: [DONE]\n\n")


async def cpu_per_token(stack: Served, streams: int, rounds: int) -> float:
    engine, most = stack.gateway.engine, 0

    def reply(_: object) -> Scripted:
        nonlocal most
        most = max(most, engine.running)
        return Scripted(text=" word" * (TOKENS - 1), token_delay=streams / TOKENS_A_SECOND)

    async def client(number: int) -> int:
        url = f"{stack.gateway.url}/e/s{streams}-{number}-{{}}/v1/chat/completions"
        return sum([not await stream(session, url.format(turn)) for turn in range(rounds)])

    engine.script = reply
    before = sum(stack.cpu())
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        failed = sum(await asyncio.gather(*map(client, range(streams))))
    cost = 1e6 * (sum(stack.cpu()) - before) / (streams * rounds * TOKENS)
    print(
        f"{streams:>5} streams ({most} seen at once): {failed} of {streams * rounds} failed, {cost:.0f} µs of CPU a token"
    )
    return cost


def long_history(stack: Served) -> None:
    gateway, turns = stack.gateway, 20
    gateway.engine.script = lambda _: "ok"

    def call(text: str) -> float:
        messages.append({"role": "user", "content": text})
        body, before = orjson.dumps({"model": "policy", "messages": messages}), sum(stack.cpu())
        answer = gateway.http.post("/e/long/v1/chat/completions", content=body).raise_for_status()
        messages.append(answer.json()["choices"][0]["message"])
        return 1000 * (sum(stack.cpu()) - before)

    messages: list[dict[str, str]] = []
    first = call(" ".join(f"{number % 10}" for number in range(HISTORY_TOKENS // 2)))
    later = sum(call(" word" * 100) for _ in range(turns)) / turns
    [last] = gateway.sql(
        """SELECT prompt_tokens, cardinality(new_ids) AS stored FROM _calls
           WHERE episode_id = 'long' ORDER BY created_at DESC LIMIT 1"""
    )
    print(f"100 tokens more on a prompt of {last['prompt_tokens']:,}: {last['stored']} ids stored, and", end=" ")
    print(f"{later:.0f} ms of CPU against {first:.0f} ms for the call that brought the history")


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    with ScriptedEngine(max_model_len=262_144) as engine, served(engine) as stack:
        few = asyncio.run(cpu_per_token(stack, FEW, rounds=16))
        many = asyncio.run(cpu_per_token(stack, MANY, rounds=1))
        print(f"CPU per token at {MANY} streams is {many / few:.2f} times that at {FEW}")
        long_history(stack)


if __name__ == "__main__":
    main()
