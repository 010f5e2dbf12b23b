"""Between the learner and the version folders: starting from a version, and saving the next."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path

from forgeway.errors import ForgewayError
from forgeway.pool import Pool, Weights, patiently
from forgeway.pool.checkpoints import committed_paths, experiment_token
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

    async def start_from(self, version: Version) -> bool:
        """False if its folder is damaged, and a rollback has put another version in its place."""
        if self.holds(version):
            return True
        self._progress.doing = f"loading version {version.version}"
        log.info("loading version %s of %s", version.version, self._pool.settings.model)
        if version.path and (damage := await asyncio.to_thread(folders.damage, Path(version.path))):
            raise ForgewayError(
                f"version {version.version} in {version.path} is damaged: {damage}; restore the folder, "
                "or go on from an earlier version with `forgeway rollback N`"
            )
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
                    f"the trainer cannot write to {self._root} ({reason}); make room there, or make it writable, "
                    "and it goes on by itself"
                )
                log.error("%s", self._progress.problem)
            await self.discard(folder)
            await asyncio.sleep(RETRY_SECONDS)

    async def discard(self, folder: Path) -> None:
        await asyncio.to_thread(folders.remove, folder)
