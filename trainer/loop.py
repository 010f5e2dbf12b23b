"""The trainer's loop: take a batch, update the weights, commit both.

Nothing counts until the commit, which records the step, its groups and its version in one transaction. After a crash
before it, the next trainer takes the same batch and starts from the same weights. If those are not a checkpoint, it
first replays the steps since the last one. A trainer that is asked to stop saves a checkpoint, to spare it that.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from forgeway.pool import Batch, Pool, TrainerLock
from forgeway.settings import Settings
from forgeway.settings.train import BUILT_IN_LOSSES
from forgeway.up.imports import FunctionFailed, load_function

from .learner import Learner
from .rank_calls import AllRanks
from .step import schedule
from .step.batch import StepFailed, TrainBatch
from .step.gradients import Gradients
from .step.tuning import LiveTuning
from .trackers import Trackers, tracking
from .versions import Progress, StartOver, VersionStore

log = logging.getLogger(__name__)

FINISH_STEP_SECONDS = 10.0
"""With `train.checkpoint_every`, how long a stop waits for a step that is being saved. Only then can a checkpoint follow."""


async def train(pool: Pool, lock: TrainerLock, all_ranks: AllRanks, progress: Progress) -> None:
    max_steps = pool.settings.train.max_steps
    async with tracking(pool) as trackers:
        step = await lock.steps.count()
        if max_steps is None or step < max_steps:
            step = await _run_steps(pool, lock, all_ranks, progress, trackers, step)
        log.info("stopping: step %s is done, and train.max_steps is %s", step, max_steps)


async def _run_steps(
    pool: Pool, lock: TrainerLock, all_ranks: AllRanks, progress: Progress, trackers: Trackers, step: int
) -> int:
    """Train from after `step` until `train.max_steps`, and return the last step."""
    _load_own_functions(pool.settings)
    if pool.settings.train.reference_model and not pool.settings.train.kl_weight:
        log.warning("train.kl_weight is 0, so train.reference_model adds no term to the loss")
    store = await VersionStore.open(pool, all_ranks, progress)
    await store.load_newest()
    tuning = LiveTuning(pool)
    gradients = Gradients(pool.settings, lock, all_ranks, store, progress, first_step=step + 1)
    log.info("ready for step %s: loss %s, %s", step + 1, tuning.train.loss, schedule.describe(tuning.train))

    async def update_and_commit(batch: Batch, train_batch: TrainBatch, metrics: dict[str, float]) -> bool:
        started = time.monotonic()
        checkpoint = schedule.is_checkpoint(tuning.train, batch.step)
        metrics["learning_rate"] = schedule.learning_rate(tuning.train, batch.step)
        await store.update(metrics["learning_rate"])
        probe = await all_ranks.compute(Learner.snapshot, checkpoint=checkpoint)
        metrics["seconds"] += time.monotonic() - started
        metrics["tokens_per_second"] = metrics["tokens"] / metrics["seconds"]

        progress.doing = f"saving step {batch.step}"
        save = store.save(f"step-{batch.step:06}", probe, checkpoint=checkpoint)
        weights = await gradients.look_ahead_during(save, batch, tuning.train.groups_per_step)
        committed = await lock.steps.commit(
            batch, weights, advantages=train_batch.advantages, metrics=metrics, config=tuning.step_config()
        )
        if committed is None:
            log.warning("step %s was dropped: a rollback, an erasure, a rescore or a step limit came first", batch.step)
            await store.discard(weights.path)
            return False
        log.info("step %s: %s", batch.step, _summary(committed))
        await trackers.log_step(batch.step, committed)
        return True

    grace_seconds = FINISH_STEP_SECONDS if pool.settings.train.checkpoint_every > 1 else 0
    try:
        while step != pool.settings.train.max_steps:
            progress.doing = None
            batch = await lock.window.take(tuning.train.groups_per_step)
            async with _released_on_failure(lock, batch):
                await tuning.apply_changes(batch.step)
                train_batch, metrics = await gradients.compute(batch)
                if await _finishing_if_stopped(update_and_commit(batch, train_batch, metrics), grace_seconds):
                    step = batch.step
                    await store.prune()
    except asyncio.CancelledError:
        await store.checkpoint_before_exit()
        raise
    return step


async def _finishing_if_stopped(work: Coroutine[Any, Any, bool], seconds: float) -> bool:
    """Run the work. If the trainer is stopped meanwhile, the work gets this much longer."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task], timeout=seconds)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        raise


def _load_own_functions(settings: Settings) -> None:
    """Report a wrong name at once, and not after the model has loaded or the first batch has come."""
    if settings.train.loss not in BUILT_IN_LOSSES:
        load_function(settings.train.loss)
    if settings.reward.advantage:
        load_function(settings.reward.advantage)


@asynccontextmanager
async def _released_on_failure(lock: TrainerLock, batch: Batch) -> AsyncIterator[None]:
    """If the step cannot be taken, return its batch to the queue. Only `StepFailed` counts against its groups."""
    try:
        yield
    except StartOver:
        await lock.window.release(batch)
    except StepFailed as failure:
        log.warning("step %s was not taken, because %s", batch.step, failure)
        await lock.window.release(batch, failed=True)
    except FunctionFailed as failure:
        log.error("step %s was not taken", batch.step, exc_info=failure.__cause__)
        await lock.window.release(batch)
        raise
    except asyncio.CancelledError:
        await lock.window.release_before_exit(batch)
        raise


def _summary(metrics: dict[str, Any]) -> str:
    return (
        "reward {reward_mean:.3f}, learning rate {learning_rate:.3g}, grad norm {grad_norm:.3g}, "
        "entropy {entropy:.3f}, logprob diff {logprob_diff:.2g}, lag {lag_mean:.1f}, {groups} groups, "
        "{tokens:,} tokens ({tree_ratio:.1f}x merged), {seconds:.1f} s"
    ).format_map(metrics)
