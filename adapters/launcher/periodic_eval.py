"""Evaluation during training: every so many steps, or as a gate that each version must pass before it goes live.

Invariants:
- The last version is evaluated before the run ends.
- The gate holds a version back only if the whole confidence interval of its change lies below zero.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from forgeway import ForgewayError

from .evaluation import Evaluation, Scores, score, show
from .session import POLL_SECONDS, Session
from .tasks.files import Task

RELEASE_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class PeriodicEval:
    tasks: Sequence[Task]
    samples: int
    every: int
    gate: bool


async def evaluate_while_training(
    session: Session, config: PeriodicEval, training_done: asyncio.Event
) -> list[Evaluation]:
    """Returns once `training_done` is set and the last version has been evaluated."""
    evaluate = _gate_versions if config.gate else _evaluate_periodically
    return await evaluate(session, config, training_done)


async def wait_for_release(session: Session) -> None:
    """Waits until no version is still being loaded or checked, so that the stack does not stop halfway through."""
    deadline = time.monotonic() + RELEASE_SECONDS
    while not (await session.client.release())["settled"] and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS / 2)


async def _evaluate_periodically(
    session: Session, config: PeriodicEval, training_done: asyncio.Event
) -> list[Evaluation]:
    step = session.status["step"]
    (first,) = await score(session, config.tasks, [session.status["version"]], config.samples)
    latest = first
    evaluations = [first.summary(baseline=first)]
    show(session.display, [first], baseline=first)
    while True:
        # Read before the status, so that the last round sees the last version.
        last = training_done.is_set()
        status = await session.refresh()
        # The weights of the step that is due may not be live yet. They are waited for until the next step.
        caught_up = status["version"] == status["newest_version"] or status["step"] > step + config.every
        due = last or (status["step"] >= step + config.every and caught_up)
        if due and status["version"] != latest.version:
            step = status["step"]
            (latest,) = await score(session, config.tasks, [status["version"]], config.samples)
            evaluations.append(latest.summary(baseline=first))
            show(session.display, [latest], baseline=first)
        if last:
            return evaluations
        await asyncio.sleep(POLL_SECONDS)


async def _gate_versions(session: Session, config: PeriodicEval, training_done: asyncio.Event) -> list[Evaluation]:
    scored: dict[int, Scores] = {}
    evaluations: list[Evaluation] = []
    await wait_for_release(session)  # a run that was killed may have left a promotion under way
    while True:
        last = training_done.is_set()
        release = await session.client.release()
        live, candidate = release["live"], release["ready"]
        if candidate is None:
            if last:
                return evaluations
            await asyncio.sleep(POLL_SECONDS)
            continue
        wanted = [version for version in (live, candidate) if version not in scored]
        scored |= {scores.version: scores for scores in await score(session, config.tasks, wanted, config.samples)}
        evaluations += [scored[version].summary(baseline=scored[live]) for version in wanted]
        show(session.display, [scored[live], scored[candidate]], baseline=scored[live])
        serving = await _promote_or_roll_back(session, scored[live], scored[candidate])
        scored = {candidate: scored[candidate]} if serving == candidate else {}
        await _wait_until_live(session, serving)


async def _wait_until_live(session: Session, version: int) -> None:
    if not await session.wait_until(lambda status: status["version"] >= version, RELEASE_SECONDS):
        raise ForgewayError(f"version {version} did not go live; the gateway waits for {session.status['waiting_for']}")


async def _promote_or_roll_back(session: Session, live: Scores, candidate: Scores) -> int:
    """Returns the version that is to be served next."""
    change = candidate.change_from(live)
    if change.high is None or 2 * change.tasks < len(live.verdicts):
        raise ForgewayError(
            f"the gate cannot judge version {candidate.version}, which stays out of service: only {change.tasks} of "
            f"{len(live.verdicts)} tasks were scored on both versions. Mend the errors above and run this again"
        )
    if change.high >= 0:
        await session.client.promote(candidate.version)
        session.display.say(f"gate: version {candidate.version} goes live")
        return candidate.version
    restored = await session.client.rollback(live.version)
    session.display.say(
        f"gate: version {candidate.version} is worse and is held back; "
        f"training goes on from version {live.version}, as version {restored}"
    )
    return restored
