"""Between the learner and the version folders: starting from a version, and saving the next."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from forgeway.errors import ForgewayError
from forgeway.pool import Pool, Weights, patiently
from forgeway.pool.checkpoints import ancestors, committed_paths, experiment_token
from forgeway.pool.versions import is_pruned
from forgeway.types import Probe, Version

from . import folders
from .learner import Learner
from .team import Team

log = logging.getLogger(__name__)

RETRY_SECONDS = 2.0


@dataclass
class Progress:
    """What `forgeway status` says of the trainer."""

    doing: str | None = None
    problem: str | None = None


class Store:
    def __init__(self, pool: Pool, team: Team, progress: Progress) -> None:
        self._pool = pool
        self._team = team
        self._progress = progress
        self._root = pool.settings.weights_dir
        self._held: list[str | None] = []
        """The path of the weights that the learner holds, if they are a version's."""

    async def open(self) -> Version:
        """Remove what earlier trainers left uncommitted, and start from the newest version."""
        database = self._pool.database
        self._token = await patiently(lambda: experiment_token(database))
        committed = await patiently(lambda: committed_paths(database))
        await asyncio.to_thread(folders.remove_all_but, self._root, self._token, committed)
        while not await self.start_from(newest := await patiently(self._pool.versions.newest)):
            pass
        return newest

    def holds(self, version: Version) -> bool:
        return self._held == [version.path]

    def let_go(self) -> None:
        """Before the learner's weights change."""
        self._held = []

    async def start_from(self, version: Version) -> bool:
        """False if its folder is damaged, and a rollback has put another version in its place."""
        if self.holds(version):
            return True
        self._progress.doing = f"loading version {version.version}"
        log.info("loading version %s of %s", version.version, self._pool.settings.model)
        if version.path and (damage := await asyncio.to_thread(folders.damage, Path(version.path))):
            await self._fall_back(version, damage)
            return False
        await self._team.compute(Learner.restore, version.path)
        self._held = [version.path]
        return True

    async def save(self, label: str, probe: Probe) -> Weights:
        """Write the learner's snapshot, waiting for as long as the disk is full."""
        while True:
            folder = folders.new_folder(self._root, label, self._token)
            self._held = [str(folder)]
            reason = await self._team.disk(Learner.write, folder)
            if reason is None:
                self._progress.problem = None
                return Weights(path=folder, lora_rank=self._pool.settings.train.lora_rank, probe=probe)
            if not self._progress.problem:
                self._progress.problem = (
                    f"the trainer cannot write to {self._root} ({reason}); make room there (see train.keep_versions) "
                    "or make it writable, and it goes on by itself"
                )
                log.error("%s", self._progress.problem)
            await self.discard(folder)
            await self.prune()
            await asyncio.sleep(RETRY_SECONDS)

    async def discard(self, folder: Path) -> None:
        await asyncio.to_thread(folders.remove, folder)

    async def prune(self) -> None:
        """Rows first: a folder that outlives its row is removed at the next start."""
        train = self._pool.settings.train
        if keep := train.keep_versions:
            for path in await patiently(lambda: self._pool.versions.prune(keep, train.keep_every)):
                await self.discard(Path(path))

    async def _fall_back(self, version: Version, damage: str) -> None:
        """Roll back to the nearest ancestor that is whole."""
        problem = f"the checkpoint of version {version.version} in {version.path} is damaged: {damage}"
        # With every folder gone, the likely cause is a volume that is not mounted, and starting over would be wrong.
        base_will_do = Path(str(version.path)).is_dir()
        for ancestor in await patiently(lambda: ancestors(self._pool.database, version.version)):
            if ancestor.path:
                whole = not await asyncio.to_thread(folders.damage, Path(ancestor.path))
            else:
                base_will_do &= not is_pruned(ancestor)
                whole = base_will_do
            if whole:
                log.error("%s; going on from version %s", problem, ancestor.version)
                await patiently(partial(self._pool.versions.rollback, ancestor.version, problem=problem))
                return
        raise ForgewayError(
            f"{problem}, and no earlier checkpoint is whole. Mount or restore that folder, "
            "or start again from the base model with `forgeway rollback 0`"
        )
