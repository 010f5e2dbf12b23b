"""The load: agents on the official SDKs, and a record of what they saw.

Half of them retry as the SDKs do by default. The others give up at the first error or lost connection, and are scored
for it.
"""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import anthropic
import httpx
import openai

from forgeway import AsyncClient, ControlError
from tests.support.stack import ADMIN_KEY

TOKENS = 5
ATTEMPTS = 5
BLAMED = -1.0
"""What a careless scorer gives an agent that gave up after the gateway's error. No other reward is this low."""
CUT_OFF = -0.5
"""What it gives an agent that gave up after it lost its connection."""


class Reply(NamedTuple):
    id: str
    text: str
    tokens: int
    episode: str
    version: int


@dataclass
class Seen:
    replies: list[Reply] = field(default_factory=list)
    groups: dict[str, str] = field(default_factory=dict)
    """By the name under which each was asked for."""
    rewards: dict[str, float] = field(default_factory=dict)
    call_rewards: dict[str, float] = field(default_factory=dict)
    statuses: Counter = field(default_factory=Counter)
    blamed: set[str] = field(default_factory=set)
    """The episodes that were given `BLAMED`."""
    cut_off: set[str] = field(default_factory=set)
    """The episodes that were given `CUT_OFF`."""
    killed_in_call: set[str] = field(default_factory=set)
    """Those of them whose call was certainly in a gateway when it was killed."""


class Broken(Exception):
    """A stream ended without its last event."""


class GaveUp(Exception):
    """The gateway answered with a 5xx, or with an error event, and the agent does not try again."""


class CutOff(Exception):
    """The connection was refused or broke, and the agent does not try again."""


def _reply(response, call_id, text, tokens):
    headers = response.headers
    return Reply(call_id, text, tokens, headers["x-forgeway-episode"], int(headers["x-forgeway-version"]))


async def _chat(sdks, history):
    raw = await sdks[0].chat.completions.with_raw_response.create(model="policy", messages=history, max_tokens=TOKENS)
    answer = raw.parse()
    return _reply(raw, answer.id, answer.choices[0].message.content or "", answer.usage.completion_tokens)


async def _chat_stream(sdks, history):
    options = {"max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}}
    async with await sdks[0].chat.completions.create(model="policy", messages=history, **options) as stream:
        chunks = [chunk async for chunk in stream]
    if not chunks or not chunks[-1].usage:
        raise Broken
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    return _reply(stream.response, chunks[-1].id, text, chunks[-1].usage.completion_tokens)


async def _responses(sdks, history):
    raw = await sdks[0].responses.with_raw_response.create(model="policy", input=history, max_output_tokens=TOKENS)
    answer = raw.parse()
    return _reply(raw, answer.id, answer.output_text, answer.usage.output_tokens)


async def _messages_stream(sdks, history):
    async with await sdks[1].messages.create(
        model="policy", messages=history, max_tokens=TOKENS, stream=True
    ) as stream:
        events = [event async for event in stream]
    if not events or events[-1].type != "message_stop":
        raise Broken
    text = "".join(event.delta.text for event in events if event.type == "content_block_delta")
    return _reply(stream.response, events[0].message.id, text, events[-2].usage.output_tokens)


class Agents:
    def __init__(self, url, seed):
        self.seen = Seen()
        self._url = url
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._stopping = False
        self._impatient_since = {}
        self._openai = openai.AsyncOpenAI(base_url=url, api_key="none")
        self._anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="none")

    @asynccontextmanager
    async def working(self):
        """On exit, the episodes in progress are finished."""
        async with AsyncClient(self._url, ADMIN_KEY) as self._forge, self._openai, self._anthropic:
            while True:
                with suppress(ControlError):
                    await self._forge.status()
                    break
                await asyncio.sleep(0.2)
            async with asyncio.TaskGroup() as tasks:
                for job in (self._play_group, self._play_group, self._play_alone):
                    tasks.create_task(self._repeat(job))
                yield self
                self._stopping = True

    def impatient_in_call(self, seconds):
        """The episodes whose agent has waited this long for a reply, and will give up if it gets none."""
        return {episode for episode, since in self._impatient_since.items() if time.monotonic() - since > seconds}

    async def vanish(self):
        """Open a group, and never be heard from again. Returns its id."""
        name = f"group-{next(self._numbers)}"
        headers = {"authorization": f"Bearer {ADMIN_KEY}", "idempotency-key": name}
        async with httpx.AsyncClient(base_url=self._url, headers=headers, timeout=60, trust_env=False) as http:
            while name not in self.seen.groups:
                with suppress(httpx.HTTPError):
                    answer = await http.post("/api/groups?wait=5", json={"task": name})
                    self.seen.groups[name] = answer.raise_for_status().json()["id"]
                await asyncio.sleep(0.1)
        return self.seen.groups[name]

    async def stop_reading(self, seconds):
        """Ask for a long stream, and hold its connection open without reading."""
        body = {"model": "policy", "messages": [{"role": "user", "content": "Go on"}], "max_tokens": 60, "stream": True}
        async with httpx.AsyncClient(base_url=self._url, timeout=60, trust_env=False) as http:
            with suppress(httpx.TransportError):
                async with http.stream("POST", f"/e/deaf-{next(self._numbers)}/v1/chat/completions", json=body):
                    await asyncio.sleep(seconds)

    async def count_tokens(self, text):
        """The status of the answer."""
        body = {"model": "policy", "messages": [{"role": "user", "content": text}]}
        async with httpx.AsyncClient(base_url=self._url, timeout=60, trust_env=False) as http:
            return (await http.post("/v1/messages/count_tokens", json=body)).status_code

    async def _repeat(self, job):
        while not self._stopping:
            await job()

    async def _play_group(self):
        name = f"group-{next(self._numbers)}"
        group = await self._forge.open_group(name, size=self._random.choice([2, 2, 3]))
        self.seen.groups[name] = group.id
        await asyncio.gather(*(self._play(one.base_url, one.api_key, one.id) for one in group.episodes))

    async def _play_alone(self):
        await self._play(f"{self._url}/v1", "none", None)
        await asyncio.sleep(1)

    async def _play(self, base_url, api_key, episode_id):
        patient = self._random.random() < 0.5
        retries = {} if patient else {"max_retries": 0}
        sdks = (
            self._openai.with_options(base_url=base_url, api_key=api_key, **retries),
            self._anthropic.with_options(base_url=base_url.removesuffix("/v1"), api_key=api_key, **retries),
        )
        speak = self._random.choice([_chat, _chat_stream, _responses, _messages_stream])
        history, reply, known_as = [], None, episode_id
        try:
            try:
                for turn in range(self._random.randint(1, 2)):
                    history.append({"role": "user", "content": f"Turn {turn} of {next(self._numbers)}"})
                    if (reply := await self._ask(speak, sdks, history, patient, known_as)) is None:
                        break
                    self.seen.replies.append(reply)
                    history.append({"role": "assistant", "content": reply.text})
                    known_as = reply.episode
            except GaveUp:
                if known_as:
                    self.seen.blamed.add(known_as)
                    await self._forge.finish(known_as, BLAMED)
            except CutOff:
                if known_as:
                    self.seen.cut_off.add(known_as)
                    await self._forge.finish(known_as, CUT_OFF)
            else:
                await self._score(episode_id, reply)
        except ControlError as error:
            self.seen.statuses[error.status] += 1

    async def _ask(self, speak, sdks, history, patient, known_as):
        for _ in range(ATTEMPTS):
            try:
                if known_as and not patient:
                    self._impatient_since[known_as] = time.monotonic()
                return await speak(sdks, history)
            except (openai.APIStatusError, anthropic.APIStatusError) as error:
                self.seen.statuses[error.status_code] += 1
                if 400 <= error.status_code < 500:
                    return None
            except (openai.APIConnectionError, anthropic.APIConnectionError, Broken, httpx.TransportError):
                self.seen.statuses["cut"] += 1
                if not patient:
                    raise CutOff from None
            except (openai.APIError, anthropic.APIError):  # an error event in an open stream
                self.seen.statuses[200] += 1
            finally:
                self._impatient_since.pop(known_as, None)
            if not patient:
                raise GaveUp
        return None

    async def _score(self, episode_id, reply):
        if reply is None:
            if episode_id:
                await self._forge.finish(episode_id, error="the agent got no reply")
            return
        if self._random.random() < 0.3:
            await self._forge.reward_call(reply.id, bonus := self._random.random())
            self.seen.call_rewards[reply.id] = bonus
        reward = self._random.random()
        await self._forge.finish(episode_id or reply.id, reward, task=None if episode_id else "alone")
        self.seen.rewards[reply.episode] = reward
