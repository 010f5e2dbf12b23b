"""`forgeway run`: opens a group for each scheduled task, until all are trained or the trainer has had its last step.

Invariant: however often the command is killed and run again, no task is skipped and none is trained twice in an epoch.
"""

import asyncio
import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from forgeway import ControlError, ForgewayError

from ..verdict import Verdict
from .checks.run_lock import run_lock
from .checks.verifier import edited_files
from .evaluation import Evaluation
from .gateway import Status
from .periodic_eval import PeriodicEval, evaluate_while_training, wait_for_release
from .resume import DomainSummary, GroupRecord, ResumeState
from .session import POLL_SECONDS, Session
from .tasks.files import Task, TaskFile, all_tasks
from .tasks.schedule import ScheduledTask, groups_per_file, schedule

TRAINER_GRACE_SECONDS = 5
MAX_REPLAYS = 3
"""How often a task whose group was lost with a worker is played again. The task itself may be what kills the worker."""
_INTERRUPTED = "the run that opened it was stopped"
_NEVER_TRAINED = {"grammar", "pinned", "other_model", "upstream", "bad_logprobs"}
"""Reasons for excluding a call that more episodes of the same agent would not change."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    files: Sequence[TaskFile]
    epochs: int
    group_size: int | None
    rest_epochs: int
    restart: bool
    eval_tasks: Sequence[Task]
    eval_every: int
    samples: int
    gate: bool


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """Where a run stands. The counts and the reward include what it did before it was resumed."""

    step: int
    version: int
    """The version that is live."""
    groups: int = 0
    trained: int = 0
    """How many of the groups were trained on. Most others had equal rewards, and so nothing to teach."""
    errors: int = 0
    """Episodes that ended in an error."""
    reward: float | None
    """The mean over the scored training episodes."""
    evaluations: Sequence[Evaluation] = ()
    """Those that this call made, in order."""


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _run_name(session: Session) -> str:
    """A run with the same name resumes."""
    return digest(*session.options.executor.identity)


async def train(session: Session, plan: Plan) -> TrainResult:
    if plan.gate and (await session.client.release())["promote"] != "manual":
        raise ForgewayError('--gate needs a gateway that waits for it; restart that with gateway.promote = "manual"')
    # Named after the tasks and not their files, so that machines may split a run by giving it different tasks.
    lock = digest(_run_name(session), sorted(task.key for task in all_tasks(plan.files)))
    async with run_lock(session, lock, _step_limit(session)):
        run = _TrainingRun(session, plan, lock, await _fail_interrupted(session, plan, lock))
        session.training = True
        training_done = asyncio.Event()
        async with asyncio.TaskGroup() as work:
            evaluating = None
            if plan.eval_tasks:
                config = PeriodicEval(
                    tasks=plan.eval_tasks, samples=plan.samples, every=plan.eval_every, gate=plan.gate
                )
                evaluating = work.create_task(evaluate_while_training(session, config, training_done))
            feeding = work.create_task(run.feed())
            while not feeding.done() and not run.at_last_step(session.status):
                await asyncio.wait([feeding], timeout=POLL_SECONDS)
            feeding.cancel()
            await asyncio.wait([feeding])
            await wait_for_release(session)
            training_done.set()
        await run.print_summary()
        return run.result(evaluating.result() if evaluating else [])


def _step_limit(session: Session) -> int | None:
    """A trainer that this command started has the limit among its own settings."""
    return None if session.gateway.supervise else session.options.settings.train.max_steps


async def _history(session: Session, plan: Plan) -> list[GroupRecord]:
    """The stored groups of these tasks alone: the same command may be run on other files, even at the same time."""
    keys = {task.key for task in all_tasks(plan.files)}
    groups = await session.client.groups_of(_run_name(session))
    return [GroupRecord.from_group(group) for group in groups if group["metadata"]["row"] in keys]


async def _fail_interrupted(session: Session, plan: Plan, own_lock: str) -> list[GroupRecord]:
    """Fail what a killed run left open, since its folders and processes are gone. Returns the history after that."""
    history = await _history(session, plan)
    left_open = [group for group in history if group.open_episodes]
    async with AsyncExitStack() as locks:
        # A run that shares only some of our tasks has another lock. Taking that too proves that the run is dead.
        for lock in {group.lock for group in left_open if group.lock} - {own_lock}:
            await locks.enter_async_context(run_lock(session, lock, _step_limit(session)))
        for episode_id in (episode_id for group in left_open for episode_id in group.open_episodes):
            with suppress(ControlError):  # it may have expired just now
                await session.client.finish(episode_id, error=_INTERRUPTED)
    return await _history(session, plan) if left_open else history


class _TrainingRun:
    def __init__(self, session: Session, plan: Plan, lock: str, history: Sequence[GroupRecord]) -> None:
        self._session = session
        self._plan = plan
        self._lock = lock
        self._progress = ResumeState(_run_name(session), history, restart=plan.restart)
        self._executor = session.options.executor
        self._verifier = next((group.verifier for group in reversed(history) if group.verifier), {})
        self._display = session.display
        self._running: dict[str, asyncio.Task[None]] = {}
        self._trainers_last_step: int | None = None
        self._lost_with_worker: list[ScheduledTask] = []

    def at_last_step(self, status: Status) -> bool:
        for process in status["processes"]:
            if process["role"] == "trainer":
                self._trainers_last_step = process.get("max_steps")
        limits = (self._trainers_last_step, status["max_steps"], self._session.options.settings.train.max_steps)
        return any(limit is not None and status["step"] >= limit for limit in limits)

    async def feed(self) -> None:
        self._print_plan()
        await self._warn_of_small_window()
        self._notice_edited_verifier()
        async with asyncio.TaskGroup() as running:
            for scheduled in schedule(self._plan.files, self._plan.epochs):
                if await self._is_due(scheduled):
                    await self._start(running, scheduled)
                else:
                    self._display.groups_done += 1
        for _ in range(MAX_REPLAYS):
            await self._replay_lost()
        await self._wait_for_trainer()

    async def _replay_lost(self) -> None:
        lost, self._lost_with_worker = self._lost_with_worker, []
        self._display.groups_planned += len(lost)
        async with asyncio.TaskGroup() as running:
            for scheduled in lost:
                await self._start(running, scheduled)

    async def _is_due(self, scheduled: ScheduledTask) -> bool:
        if self._progress.is_done(scheduled):
            return False
        # Whether a task rests depends on the rewards of its previous group, so that group must finish first.
        if self._plan.rest_epochs and (earlier := self._running.get(scheduled.task.key)):
            await asyncio.wait([earlier])
        resting = self._progress.rests(scheduled, self._plan.rest_epochs)
        self._progress.rested[scheduled.task.domain] += resting
        return not resting

    async def _start(self, running: asyncio.TaskGroup, scheduled: ScheduledTask) -> None:
        self._notice_edited_verifier()
        turn = self._progress.metadata(scheduled)
        metadata = turn | {"lock": self._lock, "verifier": self._verifier}
        body = {"size": self._plan.group_size, "metadata": metadata}
        # The key leaves the lock out, so that another run which reaches the same task is refused.
        group_id, episodes = await self._session.start_group(running, scheduled.task, body, digest(turn))
        self._running[scheduled.task.key] = running.create_task(self._record(scheduled, metadata, group_id, episodes))

    def _notice_edited_verifier(self) -> None:
        before, self._verifier = self._verifier, self._executor.fingerprint()
        if edited := edited_files(before, self._verifier):
            self._display.say(
                f"warning: {self._executor.scorer} has changed since this run's last group: {', '.join(edited)} was "
                "edited. The earlier rewards stand; `forgeway rescore` corrects them, and --restart plays their tasks "
                "again"
            )

    async def _record(
        self, scheduled: ScheduledTask, metadata: object, group_id: str, episodes: Sequence[asyncio.Task[Verdict]]
    ) -> None:
        await asyncio.wait(episodes)
        group = await self._session.client.group(group_id)
        self._progress.record([GroupRecord.from_group(group | {"domain": scheduled.task.domain, "metadata": metadata})])
        self._display.groups_done += 1
        if group_id in self._session.hit_by_lost_worker and not self._progress.is_done(scheduled):
            self._lost_with_worker.append(scheduled)
        if self._running.get(scheduled.task.key) is asyncio.current_task():
            del self._running[scheduled.task.key]

    async def _wait_for_trainer(self) -> None:
        """Wait for the last batch, unless there is no trainer to take it."""
        session = self._session
        self._progress.record(await _history(session, self._plan))
        seen_at = time.monotonic()
        for group_id in self._progress.queued:
            while (await session.client.group(group_id))["state"] not in ("trained", "dropped"):
                roles = [process["role"] for process in session.status["processes"]]
                if session.gateway.supervise or "trainer" in roles:
                    seen_at = time.monotonic()
                elif time.monotonic() - seen_at > TRAINER_GRACE_SECONDS:
                    return
                await asyncio.sleep(POLL_SECONDS)

    def _print_plan(self) -> None:
        plan = self._plan
        counts = groups_per_file(plan.files, plan.epochs)
        self._display.groups_planned += sum(counts)
        for file, count in zip(plan.files, counts, strict=True):
            epochs, share = count / len(file.tasks), count / sum(counts)
            self._display.say(f"{file.path}: {len(file.tasks)} tasks x {epochs:.3g} epochs, {share:.0%} of the groups")
        if done := self._progress.groups_done:
            self._display.say(f"resuming after {done} groups; --restart starts over")

    async def _warn_of_small_window(self) -> None:
        in_force = (await self._session.client.settings())["values"]
        capacity, size = in_force["window.capacity"], self._plan.group_size or in_force["window.group_size"]
        if (wanted := self._session.options.concurrency) > capacity * size:
            self._display.say(
                f"warning: at most {capacity * size} training episodes run at once, not {wanted}, because the window "
                f"holds {capacity} groups of {size}; raise window.capacity, which also lets the samples grow staler"
            )

    def result(self, evaluations: Sequence[Evaluation]) -> TrainResult:
        total, status = self._progress.total(), self._session.status
        return TrainResult(
            step=status["step"],
            version=status["version"],
            groups=total.groups,
            trained=total.trained,
            errors=total.errors,
            reward=total.reward,
            evaluations=evaluations,
        )

    async def print_summary(self) -> None:
        session, progress, say = self._session, self._progress, self._display.say
        progress.record(await _history(session, self._plan))
        status = await session.refresh()
        self._display.show(status, training=True)
        self._display.table(
            ["domain", "groups", "trained", "errors", "reward", "always solved", "never solved", "rested"],
            (_summary_row(domain, summary) for domain, summary in progress.summaries().items()),
        )
        excluded = await session.client.excluded("run", _run_name(session))
        self._display.excluded("not trained on", excluded)
        if progress.rescored:
            say(f"{progress.rescored} rewards are not the verifier's, but corrections; the view `rescores` has them")
        if self.at_last_step(status):
            say(f"step {status['step']} is the last (train.max_steps); raise that and run this again to go on")
        elif progress.queued:
            say(f"{len(progress.queued)} groups wait in the queue, as no trainer is running; start `forgeway trainer`")
        if progress.groups_lost:
            say(f"{progress.groups_lost} groups were lost to errors or a rollback; run this again to play them anew")
        say(f"done: step {status['step']}, version {status['version']} is live")
        if self._display.errors and not self._display.scored:
            raise ForgewayError("every episode ended in an error; `forgeway run --dry-run` shows one in full")
        reasons = {one["reason"] for one in excluded["reasons"]}
        if reasons == {"upstream"} and excluded["excluded"] == excluded["calls"]:
            say("upstreams answered every call, so the episodes were only captured; `forgeway sft` learns from them")
        elif reasons and reasons <= _NEVER_TRAINED and excluded["excluded"] == excluded["calls"]:
            raise ForgewayError(f"no call can be trained on: {excluded['reasons'][0]['advice']}")


def _summary_row(domain: str, summary: DomainSummary) -> list[str]:
    reward = "-" if summary.reward is None else f"{summary.reward:.3f}"
    shares = (summary.always_solved, summary.never_solved, summary.rested)
    percentages = ["-" if share is None else f"{share:.0%}" for share in shares]
    return [domain, str(summary.groups), str(summary.trained), str(summary.errors), reward, *percentages]
