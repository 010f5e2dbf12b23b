"""One run's use of a gateway: it opens groups, has the executor play their episodes, and posts their rewards.

Invariants:
- At most `concurrency` episodes run at once, training and evaluation together.
- A failure of the infrastructure is posted as an error, never as a reward of 0.
- A reward that someone else posted stops the command.
"""

import asyncio
import fnmatch
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from forgeway import ControlError, ForgewayError, jsontext
from forgeway.settings import Settings

from ..verdict import Verdict
from .display import Display
from .executors import Context, Executor, Outcome, WorkerLost
from .gateway import Gateway, LauncherClient, Status
from .rollout import Episode
from .tasks.files import Task

T = TypeVar("T")

MAX_ERRORS_IN_A_ROW = 10
POLL_SECONDS = 0.5
ENGINE_WAIT_SECONDS = 600
MAX_STORED_ROW_BYTES = 900_000
"""A request to open a group may have 1 MiB."""


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    executor: Executor
    settings: Settings
    concurrency: int
    max_calls: int | None


class Session:
    def __init__(self, options: SessionOptions, gateway: Gateway, client: LauncherClient, display: Display) -> None:
        self.options = options
        self.gateway = gateway
        self.client = client
        self.display = display
        self.status: Status = {}
        self.training = False
        self.hit_by_lost_worker: set[str] = set()
        """The ids of the groups that lost an episode in that way."""
        self._slots = asyncio.Semaphore(options.concurrency)
        self._errors_in_a_row = 0
        self._model = _trained_model(options.settings.gateway.trained_models)
        self._context_limit = 0

    async def run(self, check: Callable[["Session"], Awaitable[None]], work: Callable[["Session"], Awaitable[T]]) -> T:
        """Once the gateway can serve calls, does `check` and `work`. Meanwhile shows progress and supervises the stack."""
        await self.refresh()
        async with asyncio.TaskGroup() as background:
            # Two tasks, because a request for the status waits for a gateway that only the supervisor can restart.
            helpers = [background.create_task(self._supervise()), background.create_task(self._show_progress())]
            if not await self.wait_until(lambda status: status["context_limit"], ENGINE_WAIT_SECONDS):
                raise ForgewayError(f"the gateway cannot serve calls; it waits for {self.status['waiting_for']}")
            self._context_limit = self.status["context_limit"]
            await check(self)
            context = Context(
                settings=self.options.settings,
                admin_key=self.gateway.admin_key,
                client=self.client,
                display=self.display,
                concurrency=self.options.concurrency,
                latest_status=lambda: self.status,
            )
            async with self.options.executor.started(context):
                result = await work(self)
            for helper in helpers:
                helper.cancel()
        return result

    async def refresh(self) -> Status:
        self.status = await self.client.status()
        return self.status

    async def wait_until(self, condition: Callable[[Status], object], seconds: float) -> bool:
        """False if the gateway's status has not met the condition in that time."""
        deadline = time.monotonic() + seconds
        while not condition(await self.refresh()):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(POLL_SECONDS / 2)
        return True

    async def start_group(
        self, within: asyncio.TaskGroup, task: Task, body: Mapping[str, Any], idempotency_key: str | None = None
    ) -> tuple[str, list[asyncio.Task[Verdict]]]:
        """Opens a group once an episode can start. Returns its id and episodes when the last of them has started."""
        # The slot is not held meanwhile: a full window may be waiting for an evaluation that needs it.
        async with self._slots:
            pass
        group = await self.open_group(task, body, idempotency_key)
        is_retry = body.get("metadata", {}).get("attempt", 1) > 1
        episodes = []
        for episode in group["episodes"]:
            await self._slots.acquire()
            episodes.append(within.create_task(self._run_and_count(task, group["id"], episode, is_retry)))
            episodes[-1].add_done_callback(lambda _: self._slots.release())
        return group["id"], episodes

    async def open_group(self, task: Task, body: Mapping[str, Any], idempotency_key: str | None) -> dict[str, Any]:
        request = {"task": task.id, "domain": task.domain, "max_calls": self.options.max_calls, **body}
        try:
            return await self.client.open(request | {"task_row": self._storable_row(task)}, idempotency_key)
        except ControlError as refusal:
            if refusal.status != 409:
                raise
            raise ForgewayError(
                f"the same command is already running on {task.where}; stop it first, or split the tasks"
            ) from None

    def _storable_row(self, task: Task) -> dict[str, Any]:
        """The row as strict JSON, which has no NaN. If it is too large, it loses its largest fields."""
        row: dict[str, Any] = json.loads(json.dumps(task.row), parse_constant=lambda _: None)
        sizes = {name: len(jsontext.dumps({name: value})) for name, value in row.items()}
        while sum(sizes.values()) > MAX_STORED_ROW_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            del row[largest], sizes[largest]
            warning = f"warning, shown once: {task.where}: `{largest}` is too large to be stored in groups.task_row"
            self.display.say_once(warning, kind="large row")
        return row

    async def run_episode(self, task: Task, group_id: str, opened: Mapping[str, Any]) -> Outcome:
        """`opened` is the episode as the gateway gave it. The outcome has the verdict that the gateway stored."""
        episode = Episode(
            id=opened["id"],
            group_id=group_id,
            base_url=opened["base_url"],
            api_key=opened["api_key"],
            model=self._model,
            context_limit=self._context_limit,
        )
        verdict, details, repeats_error = None, [], False
        try:
            async with self.options.executor.execute(task, episode) as outcome:
                # Posted before the clean-up, which the group need not wait for.
                verdict = await self._post(episode.id, outcome.verdict)
            details = outcome.details
        except OSError as error:
            if isinstance(error, WorkerLost):
                self.hit_by_lost_worker.add(group_id)
                repeats_error = not error.is_first
            verdict = verdict or await self._post(episode.id, Verdict(error=f"the episode could not be run: {error}"))
        # The gateway has failed every open episode of such a group, so only an error can be a sign of it.
        if verdict.error and (await self.client.group(group_id))["drop_reason"] == "foreign_reward":
            raise ForgewayError(
                f"a reward that this command did not post arrived for {group_id} ({task.where}), so that group "
                f"was dropped. An agent may have read the admin key: see `forgeway show {group_id}`, then replace the "
                "key and isolate the agent, as docs/guides/sandbox.md describes"
            )
        return Outcome(verdict, details, repeats_error)

    async def _post(self, episode_id: str, verdict: Verdict) -> Verdict:
        """Finishes the episode. Returns the verdict that stands, which is an error if the gateway refused this one."""
        try:
            return await self.client.post(episode_id, verdict)
        except ControlError as refusal:
            if refusal.status in (400, 413, 422) and (verdict.error is None or verdict.metadata):
                refused = f"{self.options.executor.scorer}'s result was refused: {refusal}"
                return await self._post(episode_id, Verdict(error=refused))
            if refusal.status not in (404, 409):
                raise
            return Verdict(error=str(refusal))

    async def _run_and_count(self, task: Task, group_id: str, episode: Mapping[str, Any], is_retry: bool) -> Verdict:
        self.display.running += 1
        try:
            outcome = await self.run_episode(task, group_id, episode)
        finally:
            self.display.running -= 1
        verdict = outcome.verdict
        self.display.count(verdict)
        if not verdict.error:
            self._errors_in_a_row = 0
            return verdict
        # On resuming, the groups that failed before all come first. If they counted, they would stop every run.
        if not is_retry and not outcome.repeats_error:
            self._errors_in_a_row += 1
        if self._errors_in_a_row >= MAX_ERRORS_IN_A_ROW:
            raise ForgewayError(
                f"{MAX_ERRORS_IN_A_ROW} episodes in a row ended in an error; `forgeway run --dry-run` shows one in full. "
                f"The last, on {task.where}: {verdict.error}"
            )
        self.display.say(f"error in {episode['id']} ({task.where}): {verdict.error}")
        return verdict

    async def _supervise(self) -> None:
        while self.gateway.supervise:
            await asyncio.to_thread(self.gateway.supervise)
            await asyncio.sleep(POLL_SECONDS)

    async def _show_progress(self) -> None:
        while True:
            self.display.show(self.status, training=self.training)
            if self.training:
                for warning in self.status["warnings"]:
                    self.display.say_once(f"warning: {warning}")
            await asyncio.sleep(POLL_SECONDS)
            await self.refresh()


def _trained_model(patterns: list[str]) -> str:
    """A model name for the agent that `gateway.trained_models` matches, so that its calls are trained on."""
    if any(fnmatch.fnmatchcase("policy", pattern) for pattern in patterns):
        return "policy"
    return re.sub(r"\[(.).*?\]", r"\1", patterns[0]).replace("*", "").replace("?", "x")
