"""The trainer's loop: take a batch, update the weights, commit both. A crash before the commit frees the batch."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forgeway.pool import Batch, Pool, Seat, Unavailable, Weights, patiently
from forgeway.pool.changes import settings_for_step
from forgeway.pool.checkpoints import claim_ahead
from forgeway.types import Group

from .learner import Learner
from .lesson import Lesson, StepFailed
from .store import Progress, Store
from .team import Team
from .trackers import Trackers, tracking

log = logging.getLogger(__name__)

LOOK_AHEAD_SECONDS = 0.25


@dataclass(frozen=True)
class _Gradient:
    """The learner's gradient for these groups, which may still be on its way."""

    groups: Sequence[Group]
    task: asyncio.Task[tuple[Lesson, dict[str, float]] | StepFailed]


async def train(pool: Pool, seat: Seat, team: Team, progress: Progress) -> None:
    async with tracking(pool) as trackers:
        await _Loop(pool, seat, team, progress, trackers).run()


class _Loop:
    def __init__(self, pool: Pool, seat: Seat, team: Team, progress: Progress, trackers: Trackers) -> None:
        self._pool = pool
        self._trackers = trackers
        self._seat = seat
        self._team = team
        self._progress = progress
        self._settings = pool.settings
        """With the changes of `forgeway diagnose --apply`."""
        self._store = Store(pool, team, progress)
        self._ahead: _Gradient | None = None
        self._has_committed = False

    async def run(self) -> None:
        step = await patiently(self._seat.steps.count)
        if not self._is_last(step):
            await self._store.open()
            log.info("ready for step %s", step + 1)
        while not self._is_last(step):
            self._progress.doing = None
            batch = await self._seat.window.take(self._settings.train.groups_per_step)
            try:
                if await self._take_changes(batch) and await self._step(batch):
                    step = batch.step
            except StepFailed as failure:
                log.warning("step %s was not taken, because %s", batch.step, failure)
                await self._release(batch, failed=True)
            except asyncio.CancelledError:
                with suppress(Unavailable, TimeoutError):  # the next trainer frees it otherwise
                    await asyncio.wait_for(self._seat.window.release(batch), 2)
                raise
        log.info("stopping: step %s is done, and train.max_steps is %s", step, self._settings.train.max_steps)

    async def _take_changes(self, batch: Batch) -> bool:
        """False if the batch went back to the queue, because its size is to be another."""
        size, configured = self._settings.train.groups_per_step, self._pool.settings
        train = await patiently(lambda: settings_for_step(self._pool.database, configured, batch.step))
        self._settings = configured.model_copy(update={"train": train})
        if train.groups_per_step != size:
            await self._release(batch)
        return train.groups_per_step == size

    async def _step(self, batch: Batch) -> bool:
        """Whether it was committed."""
        ahead, self._ahead = self._ahead, None
        self._progress.doing = f"computing step {batch.step}"
        if ahead and not (self._store.holds(batch.parent) and ahead.groups == batch.groups):
            await ahead.task
            ahead = None
        if not await self._store.start_from(batch.parent):
            await self._release(batch)
            return False
        self._progress.doing = f"computing step {batch.step}"
        outcome = await (ahead or self._start(batch.groups)).task
        if isinstance(outcome, StepFailed):
            raise outcome
        lesson, metrics = outcome

        started = time.monotonic()
        self._store.let_go()
        await self._team.compute(Learner.update, self._settings.train.learning_rate)
        probe = await self._team.compute(Learner.snapshot)
        metrics["seconds"] += time.monotonic() - started
        self._progress.doing = f"saving step {batch.step}"
        saving = asyncio.create_task(self._store.save(f"step-{batch.step:06}", probe))
        try:
            await self._look_ahead(batch, saving)
            weights = await saving
        finally:
            saving.cancel()
        return await self._commit(batch, weights, lesson, metrics)

    def _start(self, groups: Sequence[Group]) -> _Gradient:
        async def compute() -> tuple[Lesson, dict[str, float]] | StepFailed:
            try:
                lesson = await asyncio.to_thread(Lesson.from_groups, groups, self._settings.reward)
                return lesson, await self._team.compute(Learner.gradient, lesson)
            except StepFailed as failure:
                return failure

        return _Gradient(groups, asyncio.create_task(compute()))

    async def _look_ahead(self, batch: Batch, saving: asyncio.Task[Weights]) -> None:
        """If the save takes long, begin the next batch's gradient meanwhile. It is applied only after the commit."""
        # Not on a process's first step: a batch that kills the trainer would take the one before with it every time.
        if not self._has_committed or self._is_last(batch.step):
            return
        size = self._settings.train.groups_per_step
        while not (await asyncio.wait([saving], timeout=LOOK_AHEAD_SECONDS))[0]:
            with suppress(Unavailable):
                if groups := await claim_ahead(self._pool.database, self._seat.window, batch, size):
                    self._ahead = self._start(groups)
                    return

    async def _commit(self, batch: Batch, weights: Weights, lesson: Lesson, metrics: dict[str, float]) -> bool:
        config = self._settings.model_dump(mode="json", include={"model", "train", "reward", "window"})
        if self._settings.train != self._pool.settings.train:
            config["configured"] = self._pool.settings.model_dump(mode="json", include={"train"})
        steps = self._seat.steps
        committed = await patiently(
            lambda: steps.commit(batch, weights, advantages=lesson.advantages, metrics=metrics, config=config)
        )
        if committed is None:
            log.warning("step %s was dropped: a rollback or an erasure withdrew what it was made from", batch.step)
            await self._store.discard(weights.path)
            return False
        self._has_committed = True
        log.info("step %s: %s", batch.step, _summary(committed))
        await self._trackers.step(batch.step, committed)
        await self._store.prune()
        return True

    async def _release(self, batch: Batch, *, failed: bool = False) -> None:
        await patiently(lambda: self._seat.window.release(batch, failed=failed))

    def _is_last(self, step: int) -> bool:
        return self._settings.train.max_steps is not None and step >= self._settings.train.max_steps


def _summary(metrics: dict[str, Any]) -> str:
    return (
        "reward {reward_mean:.3f}, grad norm {grad_norm:.3g}, entropy {entropy:.3f}, logprob diff {logprob_diff:.2g}, "
        "lag {lag_mean:.1f}, {groups} groups, {tokens:,} tokens ({tree_ratio:.1f}x merged), {seconds:.1f} s"
    ).format_map(metrics)
