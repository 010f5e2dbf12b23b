"""One command's use of a gateway: it opens groups, runs their episodes and posts their rewards.

Invariants:
- At most `concurrency` episodes run at once, training and evaluation together.
- A failure of the infrastructure is posted as an error, never as a reward of 0.
- A broken verifier, or a reward that someone else posted, stops the command.
"""

import asyncio
import fnmatch
import json
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from forgeway import ControlError, ForgewayError, jsontext
from forgeway.settings import Settings

from ..verdict import Verdict
from . import environment
from .checks.verifier import FirstVerifiers
from .display import Display
from .episode import EpisodeRunner, Program
from .gateway import Gateway, LauncherClient, Status
from .process import Stage
from .reaper.output import SAVED_BYTES
from .tasks.files import Task

T = TypeVar("T")

MAX_ERRORS_IN_A_ROW = 10
POLL_SECONDS = 0.5
ENGINE_WAIT_SECONDS = 600
MAX_STORED_ROW_BYTES = 900_000
"""A request to open a group may have 1 MiB."""


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    program: Program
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
        self._slots = asyncio.Semaphore(options.concurrency)
        self._errors_in_a_row = 0
        self._first_verifiers = FirstVerifiers()
        database = options.settings.database_url
        self._inherited = environment.inherited(gateway.admin_key, database.get_secret_value() if database else "")
        self._context_limit = 0

    async def run(self, work: Callable[["Session"], Awaitable[T]]) -> T:
        """Does `work` once the gateway can serve calls, and meanwhile shows progress and supervises the stack."""
        await self.refresh()
        async with asyncio.TaskGroup() as background:
            # Two tasks, because a request for the status waits for a gateway that only the supervisor can restart.
            helpers = [background.create_task(self._supervise()), background.create_task(self._show_progress())]
            if not await self.wait_until(lambda status: status["context_limit"], ENGINE_WAIT_SECONDS):
                raise ForgewayError(f"the gateway cannot serve calls; it waits for {self.status['waiting_for']}")
            self._context_limit = self.status["context_limit"]
            result = await work(self)
            self._first_verifiers.check(run_is_over=True)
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

    def runner(self, task: Task, episode: Mapping[str, Any]) -> EpisodeRunner:
        model = _trained_model(self.options.settings.gateway.trained_models)
        return EpisodeRunner(self.options.program, task, episode, model, self._context_limit, self._inherited)

    async def run_episode(self, runner: EpisodeRunner, group_id: str, episode_id: str) -> Verdict:
        verdict = None
        try:
            async with runner:
                # Posted before the teardown, which the group need not wait for.
                verdict = await self._post(episode_id, await self._run_and_score(runner, group_id, episode_id))
        except OSError as error:
            verdict = verdict or await self._post(episode_id, Verdict(error=f"the episode could not be run: {error}"))
        # The gateway has failed every open episode of such a group, so only an error can be a sign of it.
        if verdict.error and (await self.client.group(group_id))["drop_reason"] == "foreign_reward":
            raise ForgewayError(
                f"a reward that this command did not post arrived for {group_id} ({runner.task.where}), so that group "
                f"was dropped. An agent may have read the admin key: see `forgeway show {group_id}`, then replace the "
                "key and isolate the agent, as docs/guides/run.md describes"
            )
        for folder in runner.left_behind:
            cause = "it may hold a mount or another user's files, which --teardown can remove"
            self.display.say_once(f"warning, shown once: {folder} could not be removed; {cause}", kind="left behind")
        for result in runner.results:
            if result.stdout_cut:
                kept = f"FORGE_AGENT_STDOUT holds only the first and last {SAVED_BYTES // 2**20} MiB"
                self.display.say_once(f"warning, shown once: {result.stage} printed so much that {kept}")
            # A verifier with a bug exits like one that found a wrong answer, but it usually writes to stderr too.
            may_be_broken = result.stage is Stage.VERIFIER and verdict.reward == 0 and result.stderr.strip()
            if result.code and (may_be_broken or result.stage is Stage.TEARDOWN):
                self.display.say_once(f"warning, shown once: {result}", kind=result.stage)
        return verdict

    async def _run_and_score(self, runner: EpisodeRunner, group_id: str, episode_id: str) -> Verdict:
        gateways_before = _gateways(self.status)
        if not_started := await runner.run_agent():
            return not_started
        agent = runner.results[-1]
        outage = agent.code != 0 and not await self.client.is_healthy()
        # A gateway that is killed notes no fault, and its successor may be healthy by the time that the agent gives up.
        restarted = agent.code != 0 and not outage and _gateways(await self.refresh()) - gateways_before
        after_agent = await self.client.episode(group_id, episode_id)
        verdict = await runner.verify()
        if outage:
            return Verdict(error=f"the gateway could not serve calls when {agent}")
        if restarted:
            return Verdict(error=f"a gateway started anew during the episode, and {agent}")
        if not after_agent["num_calls"]:
            hint = " (is --scaffold right?)" if agent.code == 0 else ""
            return Verdict(error=f"no call reached the gateway{hint}; {agent}")
        if after_agent["last_call_excluded"] == "engine_error":
            return Verdict(error="the engine failed during the agent's last call")
        after_verifier = await self.client.episode(group_id, episode_id)
        if after_verifier["num_calls"] > after_agent["num_calls"] and _has_newer_trained_call(
            after_verifier, after_agent
        ):
            return Verdict(
                error="the verifier called the policy, and would be trained as if it were the agent; give its client "
                "a base URL and key of its own, or use the model policy@0"
            )
        self._first_verifiers.add(runner.results[-1], verdict, runner.task.key)
        self._first_verifiers.check()
        return verdict

    async def _post(self, episode_id: str, verdict: Verdict) -> Verdict:
        """Finishes the episode. Returns the verdict that stands, which is an error if the gateway refused this one."""
        try:
            return await self.client.post(episode_id, verdict)
        except ControlError as refusal:
            if refusal.status in (400, 413, 422) and (verdict.error is None or verdict.metadata):
                return await self._post(episode_id, Verdict(error=f"the verifier's result was refused: {refusal}"))
            if refusal.status not in (404, 409):
                raise
            return Verdict(error=str(refusal))

    async def _run_and_count(self, task: Task, group_id: str, episode: Mapping[str, Any], is_retry: bool) -> Verdict:
        self.display.running += 1
        try:
            verdict = await self.run_episode(self.runner(task, episode), group_id, episode["id"])
        finally:
            self.display.running -= 1
        self.display.count(verdict)
        if not verdict.error:
            self._errors_in_a_row = 0
            return verdict
        # On resuming, the groups that failed before all come first. If they counted, they would stop every run.
        if not is_retry:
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


def run_session(
    options: SessionOptions, gateway: Gateway, display: Display, work: Callable[[Session], Awaitable[T]]
) -> T:
    """Ctrl-C, SIGTERM and a closed terminal all stop the running episodes cleanly and mark them as failed."""
    received: list[int] = []

    async def main() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task

        def stop(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                loop.add_signal_handler(number, stop, number)
        async with LauncherClient(gateway.url, gateway.admin_key) as client:
            return await Session(options, gateway, client, display).run(work)

    try:
        with display:
            return asyncio.run(main())
    except asyncio.CancelledError:
        print("stopped; episodes that were under way have been failed", file=sys.stderr)
        sys.exit(128 + received[0])
    except BaseExceptionGroup as group:
        first: BaseException = group
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


def _gateways(status: Status) -> Counter[tuple[str, int]]:
    """A restarted container has its old host and pid. It then counts twice, for as long as the dead one is listed."""
    return Counter((one["host"], one["pid"]) for one in status["processes"] if one["role"] == "gateway")


def _trained_model(patterns: list[str]) -> str:
    """A model name for the agent that `gateway.trained_models` matches, so that its calls are trained on."""
    if any(fnmatch.fnmatchcase("policy", pattern) for pattern in patterns):
        return "policy"
    return re.sub(r"\[(.).*?\]", r"\1", patterns[0]).replace("*", "").replace("?", "x")


def _has_newer_trained_call(episode: Mapping[str, Any], earlier: Mapping[str, Any]) -> bool:
    """Ids are in the order of time."""
    return bool((episode["last_trained_call"] or "") > (earlier["last_trained_call"] or ""))
