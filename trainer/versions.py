"""Loading versions into the learner, and saving its weights as the folder of the next one.

A folder is complete and on disk before the pool commits its version, and is deleted only after the pool has cleared its
path. So a crash can leave a folder without a version, which the next start removes, but never the reverse. In the
same way, the pool calls a version a checkpoint only once its folder holds the optimizer's state.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from forgeway.errors import ForgewayError
from forgeway.pool import Pool, Unavailable, Weights, is_pruned
from forgeway.types import Probe, Version

from .checkpoint import folders
from .checkpoint.recovery import rebuild
from .learner import Learner
from .rank_calls import AllRanks

log = logging.getLogger(__name__)

RETRY_SECONDS = 2.0
_TOO_FULL = "its disk is too full for another checkpoint"
_UNSAVED = object()


class StartOver(Exception):
    """The step's starting point has changed through no fault of its batch, which should be taken again."""


@dataclass
class Progress:
    """What `forgeway status` says of the trainer."""

    doing: str | None = None
    problem: str | None = None


class VersionStore:
    def __init__(self, pool: Pool, all_ranks: AllRanks, progress: Progress) -> None:
        self._pool = pool
        self._all_ranks = all_ranks
        self._progress = progress
        self._root = pool.settings.weights_dir
        self._loaded_path: object = _UNSAVED
        """The folder that has the learner's current weights: None for the base model, `_UNSAVED` if there is none."""
        self._is_checkpoint = True
        """Whether that folder has the optimizer's state too."""

    @classmethod
    async def open(cls, pool: Pool, all_ranks: AllRanks, progress: Progress) -> Self:
        """Also removes the folders that earlier trainers wrote but never committed."""
        token = await pool.experiment.token()
        committed = await pool.versions.committed_paths()
        await asyncio.to_thread(folders.remove_all_but, pool.settings.weights_dir, token, committed)
        return cls(pool, all_ranks, progress)

    def is_loaded(self, version: Version) -> bool:
        return self._loaded_path == version.path

    async def load(self, version: Version) -> None:
        """Give the learner the version's weights and optimizer. If its weights are lost, roll back and start over."""
        if self.is_loaded(version):
            return
        self._report(f"loading version {version.version}")
        log.info("loading version %s of %s", version.version, self._pool.settings.model)
        # The folder is asked, not the pool: a crash may have come after its state was added and before that was noted.
        no_state = version.path and await asyncio.to_thread(folders.damage, Path(version.path), state=True)
        if no_state and (damage := await self._fatal_damage(version)):
            await self._roll_back_to_intact_ancestor(version, damage)
            raise StartOver
        self._loaded_path = _UNSAVED
        if no_state:
            if version.checkpoint:
                log.error("the checkpoint of version %s in %s is damaged: %s", version.version, version.path, no_state)
            await rebuild(version, self._pool, self._all_ranks, self._report)
        else:
            await self._all_ranks.load(version.path)
            if version.path and not version.checkpoint:
                await self._pool.versions.note_checkpoint(version.path)
        self._loaded_path, self._is_checkpoint = version.path, not no_state
        await self._make_checkpoint(self._pool)  # so that no step is replayed twice

    async def load_newest(self) -> Version:
        while True:
            newest = await self._pool.versions.newest()
            with suppress(StartOver):
                await self.load(newest)
                return newest

    async def update(self, learning_rate: float) -> None:
        """Take an optimizer step, after which the learner's weights are those of no version."""
        self._loaded_path = _UNSAVED
        await self._all_ranks.compute(Learner.update, learning_rate)

    async def save(self, label: str, probe: Probe, *, checkpoint: bool = True) -> Weights:
        """Write the learner's snapshot to a new folder, waiting for as long as the disk is full."""
        while True:
            # The token changes if the database is replaced by a restored copy while we run.
            folder = folders.new_folder(self._root, label, await self._pool.experiment.token())
            failure: str | None = _TOO_FULL
            if await self._pool.versions.has_room_for_another(checkpoint=checkpoint):
                failure = await self._all_ranks.disk(Learner.write, folder)
            if failure is None:
                self._loaded_path, self._is_checkpoint = str(folder), checkpoint
                self._progress.problem = None
                lora_rank = self._pool.settings.train.lora_rank
                return Weights(path=folder, lora_rank=lora_rank, probe=probe, checkpoint=checkpoint)
            if not self._progress.problem:
                self._progress.problem = (
                    f"the trainer cannot write to {self._root} ({failure}); make it writable, or make room with "
                    "train.keep_versions or `forgeway prune`, and it goes on by itself"
                )
                log.error("%s", self._progress.problem)
            await self.discard(folder)
            await self.prune()
            await asyncio.sleep(RETRY_SECONDS)

    async def checkpoint_before_exit(self) -> None:
        """Spare the next trainer a replay. Nothing is lost if this fails or is cut short, so it waits for no outage."""
        try:
            await self._make_checkpoint(self._pool.retrying(0))
        except (Unavailable, RuntimeError) as error:  # torch raises the latter if another rank is gone
            log.warning("stopping without a checkpoint, so the next start may replay some steps: %s", error)

    async def discard(self, folder: Path) -> None:
        if self._loaded_path == str(folder):
            self._loaded_path = _UNSAVED
        await asyncio.to_thread(folders.remove, folder)

    async def prune(self) -> None:
        """Delete the folders of old versions, as `train.keep_versions` and `train.keep_every` allow."""
        train = self._pool.settings.train
        if train.keep_versions:
            pruned = await self._pool.pruning.prune_versions(train.keep_versions, train.keep_every)
            for folder in pruned.left:
                log.info("%s is no longer used, but is left in place: another home or database may own it", folder)

    def _report(self, doing: str) -> None:
        self._progress.doing = doing

    async def _make_checkpoint(self, pool: Pool) -> None:
        """Add the optimizer's state to the folder of the current weights, if they have a folder and it lacks that."""
        path = self._loaded_path
        if self._is_checkpoint or not isinstance(path, str):
            return
        self._report("saving a checkpoint")
        log.info("adding the optimizer's state to %s", path)
        failure: str | None = _TOO_FULL
        if await pool.versions.has_room_for_another(checkpoint=True):
            failure = await self._all_ranks.disk(Learner.add_state, Path(path))
        if failure is not None:
            log.warning("cannot make %s a checkpoint (%s), so the next start may replay some steps", path, failure)
            return
        self._is_checkpoint = True
        await pool.versions.note_checkpoint(path)

    async def _fatal_damage(self, version: Version) -> str | None:
        """Why training cannot go on from the version's folder. A damaged state is no reason if steps can be replayed."""
        needs_state = version.checkpoint and self._pool.settings.train.checkpoint_every == 1
        return await asyncio.to_thread(folders.damage, Path(str(version.path)), state=needs_state)

    async def _roll_back_to_intact_ancestor(self, version: Version, damage: str) -> None:
        problem = f"the checkpoint of version {version.version} in {version.path} is damaged: {damage}"
        # Falling back to the base model discards all training. That would be wrong if the folder is missing, which
        # suggests an unmounted volume, or if the ancestors in between were only pruned.
        may_use_base = Path(str(version.path)).is_dir()
        for ancestor in await self._pool.versions.ancestors(version.version):
            if ancestor.path:
                usable = not await self._fatal_damage(ancestor)
            else:
                may_use_base = may_use_base and not is_pruned(ancestor)
                usable = may_use_base
            if usable:
                log.error("%s; going on from version %s", problem, ancestor.version)
                await self._pool.versions.rollback(ancestor.version, problem=problem)
                return
        raise ForgewayError(
            f"{problem}, and no earlier checkpoint is whole. Mount or restore that folder, "
            "or go back to the experiment's start with `forgeway rollback 0`"
        )
