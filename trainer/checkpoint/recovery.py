"""Rebuilding a version that is not a checkpoint: load the last checkpoint before it, and replay the steps since.

Invariants:
- A replay commits nothing, and makes no version.
- It ends with the weights that engines serve for the version, whatever happened on the way. The version's own files have
  the last word, so a step that cannot be replayed exactly costs only some of the optimizer's state, never the step.
"""

import asyncio
import logging
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from forgeway.pool import Pool, is_pruned
from forgeway.types import Version
from forgeway.up.imports import FunctionFailed

from ..learner import Learner
from ..rank_calls import AllRanks
from ..step.batch import StepFailed, TrainBatch
from . import folders

log = logging.getLogger(__name__)


async def rebuild(version: Version, pool: Pool, all_ranks: AllRanks, report: Callable[[str], None]) -> None:
    """Leave the version in the learner. The files that engines load must be whole. `report` is told what is going on."""
    assert version.path is not None
    start, steps = await _way_back(version, pool)
    if start is None:
        log.warning("no checkpoint before version %s is left, so AdamW's moments start afresh", version.version)
    else:
        log.info("replaying %s from the checkpoint of version %s", _describe(steps), start.version)
    await all_ranks.load(start.path if start else None)
    for step in steps:
        report(f"replaying step {step}")
        await _replay(step, pool, all_ranks)
    await all_ranks.compute(Learner.use_step_settings, {})

    report(f"checking version {version.version}")
    largest_change = await all_ranks.compute(Learner.align, version.path)
    if not largest_change:
        log.info("the replay gave the weights of version %s", version.version)
    elif start is not None:
        log.warning(
            "the replay differs from version %s by up to %.2g in a weight, so the weights are taken from that version's "
            "files. No step is lost, but AdamW's moments are approximate",
            version.version,
            largest_change,
        )


async def _way_back(version: Version, pool: Pool) -> tuple[Version | None, list[int]]:
    """The nearest whole checkpoint, and the steps that lead from it to the version. None if there is none in reach."""
    step_of = await pool.committed_steps.replayable()
    lineage = [version, *await pool.versions.ancestors(version.version)]
    steps: list[int] = []
    damaged = {version.path} if version.checkpoint else set()
    for child, parent in pairwise(lineage):
        if child.version in step_of:
            steps.insert(0, step_of[child.version])
        elif child.probe != parent.probe:  # it is not a rollback's copy, so its weights cannot be made again
            break
        if not parent.checkpoint or parent.path in damaged:
            continue
        if is_pruned(parent):
            break
        damage = parent.path and await asyncio.to_thread(folders.damage, Path(parent.path), state=True)
        if not damage:
            return parent, steps
        log.error("the checkpoint of version %s in %s is damaged: %s", parent.version, parent.path, damage)
        if damaged:  # with a second one, the way back might be the whole run
            break
        damaged.add(parent.path)
    return None, []


async def _replay(number: int, pool: Pool, all_ranks: AllRanks) -> None:
    step = await pool.committed_steps.load(number)
    if step.lost_calls:
        log.warning("%s calls of step %s have been erased or pruned, and are left out", step.lost_calls, number)
    try:
        await all_ranks.compute(Learner.use_step_settings, step.train)
        # A teacher may have been all that the step learned from, so its advantages may all be 0.
        batch = await asyncio.to_thread(TrainBatch.with_advantages, step.groups, step.advantages, distills=True)
        await all_ranks.compute(Learner.gradient, batch)
    except (StepFailed, FunctionFailed) as failure:
        if isinstance(failure, FunctionFailed) and step.train["loss"] == pool.settings.train.loss:
            raise  # the next step needs that function too, and once it is mended nothing is lost
        log.warning("step %s cannot be replayed: %s", number, failure)
        return
    await all_ranks.compute(Learner.update, step.learning_rate)


def _describe(steps: list[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {', '.join(map(str, steps))}"
