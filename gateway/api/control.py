"""The control API: opening groups, and scoring, rescoring and erasing episodes.

`auth.py` has checked the admin key before any of these routes runs.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Header, Query, Request
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from forgeway import jsontext
from forgeway.client.requests import SCORER_HEADER
from forgeway.pool import Correction, GroupRequest, Pool
from forgeway.settings.window import MAX_GROUP_SIZE
from forgeway.types import LARGEST_REWARD

from .. import limits
from ..conversation import Refusal
from ..engines import Fleet
from .keys import Keys

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


def _check_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    if limits.too_deep(metadata) or len(jsontext.dumps(metadata)) > limits.METADATA_BYTES:
        raise ValueError(f"keep it within {limits.METADATA_BYTES // 1024} KiB and {limits.NESTING} levels")
    return metadata


def _check_depth(row: dict[str, Any]) -> dict[str, Any]:
    if limits.too_deep(row):
        raise ValueError(f"keep it within {limits.NESTING} levels")
    return row


def _as_text(value: object) -> object:
    """Accept a number too, since tasks are often numbered."""
    return jsontext.storable(str(value)) if type(value) in (int, str) else value


Metadata = Annotated[dict[str, Any], AfterValidator(_check_metadata)]
Task = Annotated[str, Field(min_length=1, max_length=4096), BeforeValidator(_as_text)]
Name = Annotated[str, Field(min_length=1, max_length=256), BeforeValidator(_as_text)]
Reward = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-LARGEST_REWARD, le=LARGEST_REWARD)]
Count = Annotated[int, Field(strict=True, le=2**31 - 1)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class OpenGroup(_Body):
    task: Task
    size: Annotated[int, Field(strict=True, ge=1, le=MAX_GROUP_SIZE)] | None = None
    domain: Name | None = None
    split: Literal["train", "eval"] | None = None
    version: Annotated[Count, Field(ge=0)] | Literal["live"] | None = None
    max_calls: Annotated[Count, Field(ge=1)] | None = None
    task_row: Annotated[dict[str, Any], AfterValidator(_check_depth)] | None = None
    metadata: Metadata | None = None

    @model_validator(mode="after")
    def _only_evaluation_is_pinned(self) -> Self:
        if self.version is not None and self.split != "eval":
            raise ValueError('only an evaluation group is pinned to a version; add "split": "eval"')
        return self


class Finish(_Body):
    reward: Reward | None = None
    error: Annotated[str, Field(min_length=1), BeforeValidator(_as_text)] | None = None
    task: Task | None = None
    domain: Name | None = None
    metadata: Metadata | None = None

    @model_validator(mode="after")
    def _one_outcome(self) -> Self:
        if (self.reward is None) == (self.error is None):
            raise ValueError("give either `reward`, a finite number, or `error`, why the infrastructure failed")
        return self


class Rescore(_Body):
    reward: Reward
    reason: Annotated[str, Field(min_length=1, max_length=4096), BeforeValidator(_as_text)]


class CallReward(_Body):
    reward: Reward
    name: Name | None = None


def control_routes(pool: Pool, keys: Keys, fleet: Fleet, clear_cache: Callable[[], None]) -> APIRouter:
    """`clear_cache` drops this gateway's cached text after an erasure. Other gateways see the erasure in Postgres."""
    router = APIRouter(prefix="/api")
    settings = pool.settings
    admission_queue = asyncio.Lock()

    async def describe(group_id: str, request: Request) -> dict[str, Any]:
        group = await pool.admission.describe(group_id)
        base = (settings.gateway.public_url or str(request.base_url)).rstrip("/")
        for episode in group["episodes"]:
            episode |= {"base_url": f"{base}/e/{episode['id']}/v1", "api_key": keys.episode_key(episode["id"])}
        return {**group, "lease_seconds": settings.window.lease_seconds}

    async def admit(group: GroupRequest, key: str | None, wait: float, request: Request) -> str | None:
        """Waiting requests are admitted in order of arrival, and only the first in the queue polls Postgres."""
        if group.split == "eval" or wait == 0:
            return await pool.admission.admit(group, key)
        if key and (known := await pool.admission.find(group, key)):
            return known
        give_up = time.monotonic() + wait
        try:
            await asyncio.wait_for(admission_queue.acquire(), wait)
        except TimeoutError:
            return None
        try:
            while not request.app.state.stopping() and not await request.is_disconnected():
                if (group_id := await pool.admission.admit(group, key)) or time.monotonic() >= give_up:
                    return group_id
                await asyncio.sleep(POLL_SECONDS)
            return None
        finally:
            admission_queue.release()

    async def check_scorer(any_id: str, request: Request) -> None:
        if await pool.runs.drop_if_foreign(any_id, request.headers.get(SCORER_HEADER)):
            message = "only the `forgeway run` that opened this episode may reward it; its group has been dropped"
            raise Refusal(409, "foreign_reward", message)

    @router.post("/groups", status_code=201)
    async def open_group(
        body: OpenGroup,
        request: Request,
        wait: Annotated[float, Query(ge=0, le=86400, allow_inf_nan=False)] = 0,
        idempotency_key: Annotated[str | None, Header(max_length=1024)] = None,
    ) -> dict[str, Any]:
        """Open a group of episodes of one task, waiting up to `wait` seconds for room in the window."""
        group = GroupRequest(
            task=body.task,
            size=body.size or settings.window.group_size,
            domain=body.domain or "default",
            split=body.split or "train",
            version=None if body.version == "live" else body.version,
            max_calls=body.max_calls,
            metadata=body.metadata or {},
            task_row=body.task_row,
            scorer=request.headers.get(SCORER_HEADER),
        )
        group_id = await admit(group, idempotency_key, wait, request)
        if group_id is None:
            cause = (await pool.status())["waiting_for"]
            message = f"the window is full; ask again, or pass ?wait=SECONDS. It waits for {cause}"
            raise Refusal(429, "window_full", message)
        return await describe(group_id, request)

    @router.get("/groups/{group_id}")
    async def read_group(group_id: str, request: Request) -> dict[str, Any]:
        """A group and its episodes as they now stand."""
        return await describe(jsontext.storable(group_id), request)

    @router.post("/episodes/{episode_id}/finish")
    async def finish(episode_id: str, body: Finish, request: Request) -> dict[str, Any]:
        """Score or fail an episode, named by its id or by the id of one of its replies."""
        if body.reward is not None:
            await check_scorer(episode_id, request)
        return await pool.episodes.finish(episode_id, **dict(body))

    @router.post("/episodes/{episode_id}/rescore")
    async def rescore(episode_id: str, body: Rescore) -> dict[str, Any]:
        """Correct the reward of a scored episode. If it was trained on, the answer says how far to roll back."""
        if await pool.runs.is_guarded(episode_id):
            message = (
                "while `forgeway run` has agents running, the admin key alone cannot change a reward that it gave; "
                "use the command `forgeway rescore`, or wait until it has ended"
            )
            log.warning("refused to rescore %r: %s", episode_id[:200], message)
            raise Refusal(409, "run_in_progress", message)
        (rescored,) = await pool.rescoring.rescore([Correction(id=episode_id, reward=body.reward, reason=body.reason)])
        trained = rescored.first_trained_version
        roll_back_to = None if trained is None else await pool.rescoring.roll_back_to([trained])
        return {**asdict(rescored), "roll_back_to": roll_back_to}

    @router.post("/episodes/{episode_id}/heartbeat")
    async def heartbeat(episode_id: str) -> dict[str, Any]:
        """Renew an episode's lease, and its siblings'."""
        return await pool.episodes.heartbeat(episode_id)

    @router.post("/calls/{call_id}/reward")
    async def reward_call(call_id: str, body: CallReward, request: Request) -> dict[str, Any]:
        """Give one call a process reward, before its episode finishes."""
        await check_scorer(call_id, request)
        name = body.name or "process"
        await pool.episodes.reward_call(call_id, body.reward, name)
        return {"id": call_id, "name": name, "reward": body.reward}

    @router.get("/status")
    async def status() -> dict[str, Any]:
        """What is happening and what it waits for."""
        context_limit = None
        with suppress(TimeoutError, Refusal):
            context_limit = await asyncio.wait_for(fleet.context_limit(), 0.05)
        return {**await pool.status(), "context_limit": context_limit, "max_steps": settings.train.max_steps}

    @router.delete("/episodes/{episode_id}")
    async def delete_episode(episode_id: str) -> dict[str, Any]:
        """Erase an episode, named by its id or by the id of one of its replies. Weights do not unlearn it."""
        erased = await pool.erasure.erase_episode(episode_id)
        clear_cache()
        return erased._asdict()

    @router.delete("/subjects/{subject:path}")
    async def delete_subject(subject: str) -> dict[str, Any]:
        """Erase every episode in which a request named this `user`, `safety_identifier` or `metadata.user_id`."""
        erased = await pool.erasure.erase_subject(subject)
        clear_cache()
        return erased._asdict()

    return router
