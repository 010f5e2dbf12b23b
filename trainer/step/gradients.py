"""Computing each batch's gradient, and starting on the next one while a slow save is in progress.

A gradient that was computed ahead is used only if its groups and its weights turn out to be those of the next step, so
looking ahead never changes the result.
"""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forgeway.pool import Batch, TrainerLock, Weights
from forgeway.settings import Settings
from forgeway.types import Group

from ..learner import Learner
from ..rank_calls import AllRanks
from ..versions import Progress, VersionStore
from .batch import StepFailed, TrainBatch

LOOK_AHEAD_SECONDS = 0.25
"""How long a save runs before the trainer looks for the next batch, and how often it looks again."""


@dataclass
class Gradients:
    settings: Settings
    lock: TrainerLock
    all_ranks: AllRanks
    store: VersionStore
    progress: Progress
    first_step: int
    _ahead: asyncio.Task[tuple[TrainBatch, dict[str, float]]] | None = None
    _ahead_groups: Sequence[Group] = ()

    async def compute(self, batch: Batch) -> tuple[TrainBatch, dict[str, float]]:
        """Leave the batch's gradient, at its parent's weights, in the learner. Returns the training data and metrics."""
        self.progress.doing = f"computing step {batch.step}"
        ahead, self._ahead = self._ahead, None
        if ahead and self._ahead_groups == batch.groups and self.store.is_loaded(batch.parent):
            return await ahead
        if ahead:
            # It is of no use, but it cannot be interrupted, and must not overwrite the gradient that follows.
            with suppress(StepFailed):
                await ahead
        await self.store.load(batch.parent)
        self.progress.doing = f"computing step {batch.step}"
        return await self._gradient(batch.groups)

    async def look_ahead_during(self, save: Coroutine[Any, Any, Weights], batch: Batch, next_size: int) -> Weights:
        """Run the save of the batch's step. If it is slow and the next batch is complete, start on that gradient."""
        # Never during a process's first step: a batch that kills the trainer would take the step before it down too,
        # at every restart.
        allowed = batch.step not in (self.first_step, self.settings.train.max_steps)
        saving = asyncio.create_task(save)
        try:
            while allowed and self._ahead is None:
                await asyncio.wait([saving], timeout=LOOK_AHEAD_SECONDS)
                if saving.done():
                    break
                if groups := await self.lock.window.claim_ahead(batch, next_size):
                    self._ahead, self._ahead_groups = asyncio.create_task(self._gradient(groups)), groups
            return await saving
        finally:
            saving.cancel()

    async def _gradient(self, groups: Sequence[Group]) -> tuple[TrainBatch, dict[str, float]]:
        train_batch = await asyncio.to_thread(
            TrainBatch.from_groups, groups, self.settings.reward, distills=self.settings.distills
        )
        return train_batch, await self.all_ranks.compute(Learner.gradient, train_batch)
