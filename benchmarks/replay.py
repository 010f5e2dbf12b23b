"""Replay tau-bench through the gateway: is every call stored exactly, in how much space, and for how much CPU?

    python -m benchmarks.replay gpt-4o-airline.json [--peers .venv-peers]

32 clients each send their whole history, as recorded. The engine answers at once with the recorded reply.
"""

import argparse
import asyncio
import json
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from aiohttp import web

from tests.support.scripted_engine import Scripted, ScriptedEngine
from tests.support.stack import ADMIN_KEY

from .peers import PEERS
from .served import Served, cpu_seconds, served

CLIENTS = 32
FIRST_TAG = 10_000
"""A call's `max_tokens` is this plus its number, which tells the engine what to reply through any gateway."""


@dataclass
class Turn:
    body: bytes
    message: dict[str, Any]
    ids: list[int]
    logprobs: list[float]
    prompt: list[int] = field(default_factory=list)
    call_id: str = ""


@dataclass
class Episode:
    task: str
    reward: float
    turns: list[Turn]


class ReplayEngine(ScriptedEngine):
    """It serves chat completions too, with the same tokens, for the peers, which leave tokenizing to the engine."""

    turns: Sequence[Turn] = ()

    def reply(self, body: dict[str, Any]) -> Scripted:
        turn = self.turns[body["max_tokens"] - FIRST_TAG]
        turn.prompt = body["prompt"]
        self.requests.clear()
        return Scripted(ids=turn.ids, logprobs=list(turn.logprobs))

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if request.path != "/v1/chat/completions":
            return await super()._handle(request)
        turn = self.turns[orjson.loads(await request.read())["max_tokens"] - FIRST_TAG]
        texts = self.tokenizer.decode_batch([[token] for token in turn.ids])
        content = [
            {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
            for text, logprob in zip(texts, turn.logprobs, strict=True)
        ]
        choice = {"index": 0, "message": turn.message, "finish_reason": "stop", "token_ids": turn.ids}
        answer = {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "model": "policy",
            "choices": [{**choice, "logprobs": {"content": content}}],
            "prompt_token_ids": turn.prompt,
            "usage": {"prompt_tokens": len(turn.prompt), "completion_tokens": len(turn.ids)},
        }
        return web.Response(body=orjson.dumps(answer), content_type="application/json")


def read_episodes(path: Path, engine: ReplayEngine) -> list[Episode]:
    records = json.loads(path.read_text())
    calls = [call for record in records for message in record["traj"] for call in message.get("tool_calls") or ()]
    # The file has no tool definitions, so each tool is offered by its name alone.
    tools = [
        {"type": "function", "function": {"name": name}} for name in sorted({c["function"]["name"] for c in calls})
    ]
    rng, episodes, turns = random.Random(0), [], []
    for record in records:
        episodes.append(Episode(str(record["task_id"]), record["reward"], []))
        for at, message in enumerate(record["traj"]):
            if message["role"] == "assistant":
                body = {"model": "policy", "messages": record["traj"][:at], "tools": tools}
                ids = [*engine.encode(_as_sampled(message)), engine.eos]
                logprobs = [-rng.expovariate(2) for _ in ids]  # as hard to compress as real ones
                turns.append(Turn(orjson.dumps({**body, "max_tokens": FIRST_TAG + len(turns)}), message, ids, logprobs))
                episodes[-1].turns.append(turns[-1])
    engine.turns = turns
    return episodes


def _as_sampled(message: dict[str, Any]) -> str:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [
        f'<tool_call>{{"name": "{one["name"]}", "arguments": {one["arguments"]}}}</tool_call>' for one in functions
    ]
    return "\n".join(filter(None, [message["content"], *calls]))


async def post(session: aiohttp.ClientSession, url: str, body: Any, key: str = ADMIN_KEY) -> Any:
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    async with session.post(
        url, data=body if isinstance(body, bytes) else orjson.dumps(body), headers=headers
    ) as answer:
        if not answer.ok:
            raise RuntimeError(f"{url} answered {answer.status}: {await answer.text()}")
        return await answer.json(loads=orjson.loads)


async def play_forgeway(url: str, episodes: Sequence[Episode]) -> None:
    """Opening the groups and scoring the episodes is part of the cost."""
    clients = asyncio.Semaphore(CLIENTS)

    async def play(episode: Episode, opened: dict[str, str]) -> None:
        async with clients:
            for turn in episode.turns:
                reply = await post(session, f"{opened['base_url']}/chat/completions", turn.body, opened["api_key"])
                turn.call_id = reply["id"]
            await post(session, f"{url}/api/episodes/{opened['id']}/finish", {"reward": episode.reward})

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as running:
        for task in dict.fromkeys(episode.task for episode in episodes):
            members = [episode for episode in episodes if episode.task == task]
            group = await post(session, f"{url}/api/groups", {"task": task, "size": len(members)})
            for episode, opened in zip(members, group["episodes"], strict=True):
                running.create_task(play(episode, opened))


async def play_peer(peer: Any, episodes: Sequence[Episode]) -> None:
    clients = asyncio.Semaphore(CLIENTS)

    async def play(number: int, episode: Episode) -> None:
        async with clients:
            base_url = await peer.open_episode(lambda url, body: post(session, url, body), number)
            for turn in episode.turns:
                await post(session, f"{base_url}/chat/completions", turn.body)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(play(number, episode) for number, episode in enumerate(episodes)))


def check_stored(stack: Served, episodes: Sequence[Episode]) -> bool:
    sql = "SELECT id, parent_id, prompt_ids(id) AS prompt, completion_ids FROM calls"
    stored = {row["id"]: row for row in stack.gateway.sql(sql)}
    turns = [turn for episode in episodes for turn in episode.turns]
    pairs = [pair for episode in episodes for pair in zip(episode.turns, episode.turns[1:], strict=False)]
    extending = sum(
        stored[turn.call_id]["parent_id"] == before.call_id
        and turn.prompt[: len(before.prompt) + len(before.ids)] == before.prompt + before.ids
        for before, turn in pairs
    )
    exact = sum((stored[t.call_id]["prompt"], stored[t.call_id]["completion_ids"]) == (t.prompt, t.ids) for t in turns)
    print(f"calls stored                         {len(stored)} of {len(turns)}")
    print(f"later calls that extend their parent {extending} of {len(pairs)}")
    print(f"prompt_ids() as the engine got it    {exact} of {len(turns)}")
    return (len(stored), extending, exact) == (len(turns), len(pairs), len(turns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="tau-bench's historical_trajectories/gpt-4o-airline.json")
    parser.add_argument("--peers", type=Path, help="an environment with agentlightning and rllm-model-gateway")
    arguments = parser.parse_args()
    with ReplayEngine(max_model_len=65_536) as engine:
        engine.script = engine.reply
        episodes = read_episodes(arguments.path, engine)
        calls = len(engine.turns)
        with served(engine) as stack:
            size, before = stack.database_bytes(), stack.cpu()
            asyncio.run(play_forgeway(stack.gateway.url, episodes))
            gateway, postgres = (1000 * (now - was) / calls for was, now in zip(before, stack.cpu(), strict=True))
            print(f"the database grew by                 {(stack.database_bytes() - size) / 1e6:.2f} MB")
            exact = check_stored(stack, episodes)
        ours = gateway + postgres
        print(f"CPU per call, Forgeway               {ours:.2f} ms ({gateway:.2f} gateway, {postgres:.2f} Postgres)")
        for start in PEERS if arguments.peers else ():
            with start(arguments.peers, engine.url) as peer:
                was = cpu_seconds(peer.pid)
                asyncio.run(play_peer(peer, episodes))
                theirs = 1000 * (cpu_seconds(peer.pid) - was) / calls
            print(f"CPU per call, {peer.name:<22} {theirs:.2f} ms; Forgeway uses {ours / theirs:.2f} of that")
    sys.exit(0 if exact else "the pool does not hold what the engine saw")


if __name__ == "__main__":
    main()
