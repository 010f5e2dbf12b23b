"""The JSON that the dashboard's pages read. The viewer's key opens these routes, so none of them may write. Private."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import asdict
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Response

from forgeway import jsontext
from forgeway.diagnose.rules import find
from forgeway.pool import CallTexts, NotFound, Pool, Record, Search
from forgeway.settings import RewardSettings

from ..conversation import Refusal
from ..text import Codec
from .parts import message_parts, offered_tool_parts, preview
from .search import find_in_call
from .transcript import ShownCall, ShownMessage, Transcripts

DATA_PREFIX = "/api/dashboard/"
MAX_CALLS = 5000
MAX_HITS = 200
MAX_SEARCH_CHARACTERS = 500

Place = int | Literal["reply", "tools"]


def data_routes(pool: Pool, codec: Codec, viewer_key: str) -> APIRouter:
    router = APIRouter(prefix=DATA_PREFIX.rstrip("/"), include_in_schema=False)
    transcripts = Transcripts(pool)

    @router.get("/key")
    async def key() -> Response:
        """A browser exchanges the admin key for this read-only one, and stores only that."""
        return await _json({"key": viewer_key})

    @router.get("/live")
    async def live() -> Response:
        status = await pool.status()
        groups, versions = await pool.dashboard.window(status["head"]), await pool.dashboard.versions()
        return await _json({**status, "groups": groups, "versions": versions})

    @router.get("/curves")
    async def curves(experiment: str | None = None) -> Response:
        return await _json(await pool.dashboard.curves(experiment))

    @router.get("/settings")
    async def settings(experiment: str | None = None) -> Response:
        history = await pool.dashboard.settings(experiment)
        return await _json({name: [list(one) for one in values] for name, values in history.items()})

    @router.get("/findings")
    async def findings() -> Response:
        return await _json(
            [asdict(finding) for finding in await asyncio.to_thread(find, await pool.diagnosis.evidence())]
        )

    @router.get("/experiments")
    async def experiments() -> Response:
        return await _json({"own": pool.settings.experiment, "all": await pool.dashboard.experiments()})

    @router.get("/episodes")
    async def episodes(search: Annotated[Search, Depends()]) -> Response:
        if any(not 0 <= (number or 0) < 2**31 for number in (search.step, search.version)):
            raise Refusal(422, "invalid_request", "a step or a version is a whole number from 0 to 2,147,483,647")
        return await _json(await pool.dashboard.episodes(search))

    @router.get("/episode")
    async def episode(id: str) -> Response:
        found, calls, group, config, speed = await pool.dashboard.episode(id, max_calls=MAX_CALLS)
        # Show the weights that were in force at the step that trained on the episode.
        weights = RewardSettings.model_construct(**config["reward"]) if "reward" in config else pool.settings.reward
        parts = _reward_parts(found, calls, speed, weights)
        previews = [one async for one in transcripts.read(calls, _call_preview)]
        return await _json({**found, "calls": previews, "group": group and group | {"episodes": None}, "parts": parts})

    @router.get("/group")
    async def group(id: str) -> Response:
        found = await pool.records.group(id)
        if found is None:
            raise NotFound(f"there is no group {id!r}")
        return await _json(
            found | {"episodes": [{"id": one["id"], "reward": one["reward"]} for one in found["episodes"]]}
        )

    @router.get("/progress")
    async def progress(id: str) -> Response:
        return await _json(await pool.dashboard.progress(id))

    @router.get("/message")
    async def message(call: str, place: Place) -> Response:
        (texts,) = await pool.dashboard.texts([call])
        return await _json(await asyncio.to_thread(_whole_message, texts, place))

    @router.get("/search")
    async def search(id: str, text: Annotated[str, Query(min_length=1, max_length=MAX_SEARCH_CHARACTERS)]) -> Response:
        """Search the episodes of a group, or one episode."""
        group = await pool.records.group(id)
        hits: list[Record] = []
        for episode_id in [one["id"] for one in group["episodes"]] if group else [id]:
            page = await pool.dashboard.episode(episode_id, max_calls=MAX_CALLS)
            async with aclosing(transcripts.read(page.calls, partial(find_in_call, text))) as hits_by_call:
                async for found in hits_by_call:
                    hits += [{"episode": page.episode["id"], **hit} for hit in found]
                    if len(hits) > MAX_HITS:
                        return await _json({"hits": hits[:MAX_HITS], "more": True})
        return await _json({"hits": hits, "more": False})

    @router.get("/tokens")
    async def tokens(call: str) -> Response:
        sampled = await pool.records.sampled_tokens(call)
        texts = await asyncio.to_thread(token_texts, sampled["completion_ids"], codec.decode)
        return await _json({**sampled, "texts": texts})

    return router


def token_texts(ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> list[str]:
    """What each token adds to the text. A character of several tokens goes to the last of them."""
    texts, context, start = [], 0, 0
    for end in range(1, len(ids) + 1):
        text = decode(ids[context:end])
        if text.endswith("\ufffd") and end - start < 4 and end < len(ids):
            texts.append("")
        else:
            # Some tokenizers drop the space that starts a text, so each piece is read after the one before it.
            texts.append(text[len(decode(ids[context:start])) :])
            context, start = start, end
    return texts


def _call_preview(call: ShownCall) -> Record:
    counts = {"offered_tools": call.offered_tools, "repeated": call.repeated, "removed": call.removed}
    return {**call.facts, **counts, "messages": [_message_preview(message) for message in call.messages]}


def _message_preview(message: ShownMessage) -> Record:
    # Tool results are most of a long episode's bytes, and are read the least.
    lines, characters = (4, 240) if message.role == "tool" else (10, 600)
    about = {"place": message.place, "role": message.role, "answers": message.answers, "rewritten": message.rewritten}
    return {**about, "digest": message.digest, **preview(message.parts, lines=lines, characters=characters)}


def _whole_message(texts: CallTexts, place: Place) -> list[Record]:
    if place == "tools":
        parts = offered_tool_parts(jsontext.loads(texts.tools or "[]"))
    elif place == "reply":
        parts = message_parts(jsontext.loads(texts.reply))
    else:
        messages = jsontext.loads(texts.new_messages)
        if not 0 <= place < len(messages):
            raise NotFound(f"the call stores {len(messages)} messages, and none at index {place}")
        parts = message_parts(messages[place])
    return [part._asdict() for part in parts]


def _reward_parts(episode: Record, calls: list[Record], speed: float | None, weights: RewardSettings) -> list[Record]:
    process: dict[str, float] = {}
    for call in calls:
        for name, reward in (call["rewards"] or {}).items():
            process[name] = process.get(name, 0) + reward
    parts = [("outcome", episode["reward"], 1.0)] if episode["reward"] is not None else []
    own = weights.of_domain(episode["domain"])
    for name, total in process.items():
        parts.append((f"process: {name}", total, own.process_weight * own.checks.get(name, 1)))
    if speed is not None:
        parts.append(("speed", speed, own.speed_weight))
    return [{"name": name, "value": value, "weight": weight} for name, value, weight in parts]


async def _json(value: object) -> Response:
    """It is written in a thread, since an episode's page has thousands of values."""
    body = await asyncio.to_thread(lambda: jsontext.dumps(jsontext.map_leaves(value, _time_as_text)))
    return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")


def _time_as_text(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else value
