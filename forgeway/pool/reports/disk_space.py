"""The warning that the home's disk will fill. It speaks only of the disks that this process can see."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from ...settings import Settings
from ..copies import folder_here
from ..db import Transaction, disk

WARN_STEPS = 200
"""The warning starts when fewer steps than this would fit."""


async def disk_warnings(
    tx: Transaction, settings: Settings, database_folder: Path | None, trainer: Mapping[str, Any]
) -> list[str]:
    """`trainer` is the running trainer's report, whose settings count before the caller's."""
    train = {f"train.{name}": value for name, value in settings.train} | trainer.get("settings", {}).get("values", {})
    stored = await tx.one(
        """SELECT (SELECT coalesce(max(step), 0) FROM _steps) AS step,
                  pg_total_relation_size('_calls') + pg_total_relation_size('_episodes') AS bytes,
                  (SELECT count(path) FROM _versions) AS folders,
                  ARRAY(SELECT path FROM _versions WHERE path IS NOT NULL ORDER BY version DESC LIMIT :every) AS recent""",
        every=min(train["train.checkpoint_every"], WARN_STEPS),  # the folders of one such round give a step's mean
    )
    if not stored.step:
        return []
    steps_to_go = (train["train.max_steps"] or 0) - stored.step
    horizon = min(steps_to_go, WARN_STEPS) if steps_to_go > 0 else WARN_STEPS

    def measure() -> list[str]:
        recent = [Path(folder_here(path, settings.weights_dir)) for path in stored.recent]
        weights_folder = recent[0].parent if recent and recent[0].is_dir() else None
        warnings = []
        # The weights and the database mostly share a disk, and then their growth adds up.
        devices = {folder: folder.stat().st_dev for folder in (weights_folder, database_folder) if folder}
        for device, folder in {device: folder for folder, device in devices.items()}.items():
            holds = {one for one in devices if devices[one] == device}
            growth = disk.Growth(
                checkpoint=sum(map(disk.folder_bytes, recent)) // len(recent) if weights_folder in holds else 0,
                episodes=stored.bytes // stored.step if database_folder in holds else 0,
                folders=stored.folders,
                keep_versions=train["train.keep_versions"],
                keep_every=train["train.keep_every"],
            )
            free = disk.free_bytes(folder)
            if (steps := growth.steps_that_fit(free - disk.FULL_BYTES, horizon)) is not None:
                warnings.append(
                    f"the disk of {folder} will be full in about {steps} steps: {decimal(free)} are free, and a step "
                    f"writes {decimal(growth.after(1))}; lower or set train.keep_versions, {disk.MAKE_ROOM}"
                )
        return warnings

    with suppress(OSError):  # a folder that we may not read, or that has just been pruned
        return await asyncio.to_thread(measure)
    return []
