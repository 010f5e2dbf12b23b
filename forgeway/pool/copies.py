"""Copied, moved and restored experiments: finding their folders, and parting them from their originals.

Invariants:
- A version's folder is known by its name. If this home has a folder of that name, it is used, wherever the version was
  saved. `versions.path` stays an absolute path, and is corrected by whoever owns the database or trains from it.
- A database that is found in a new place gets a new token. So it shares no adapter name, cache salt or new folder with
  its original, which may still be running.
- A folder that another home or another database may own is never deleted.
"""

import os
from pathlib import Path

from .db import Part, Transaction, transactional

# A restored dump and a database made from a template both get new object ids. A standby and pg_upgrade keep them.
_EXTERNAL_PLACE = (
    "SELECT oid || '/' || '_experiment'::regclass::oid FROM pg_database WHERE datname = current_database()"
)


def folder_here(stored: str, weights_dir: Path) -> str:
    """The stored path remains for a process that lacks the weights, such as a gateway on another machine."""
    here = weights_dir / Path(stored).name
    # Unlike `Path.is_dir`, this does not raise for a home that we may not enter.
    return str(here) if str(here) == stored or os.path.isdir(here) else stored  # noqa: PTH112


async def correct_paths(tx: Transaction, weights_dir: Path) -> None:
    for stored in await tx.column("SELECT DISTINCT path FROM _versions WHERE path IS NOT NULL"):
        if (here := folder_here(stored, weights_dir)) != stored:
            await tx.run("UPDATE _versions SET path = :here WHERE path = :stored", here=here, stored=stored)


class Copies(Part):
    @transactional
    async def adopt(self, tx: Transaction) -> None:
        """Note where the database is, and start afresh what a copy must not share with its original."""
        embedded_folder = self._database.folder
        place = str(embedded_folder.resolve()) if embedded_folder else await tx.value(_EXTERNAL_PLACE)
        if await tx.value("SELECT place FROM _experiment") == place:
            return
        before = await tx.value("SELECT place FROM _experiment FOR UPDATE")
        if before == place:  # another process was quicker
            return
        await tx.run("UPDATE _experiment SET place = :place", place=place)
        if before is None and (embedded_folder is None or await self._was_trained_here(tx)):
            return
        await tx.run("UPDATE _experiment SET token = DEFAULT")
        await correct_paths(tx, self._settings.weights_dir)
        # These rows speak of the original's processes, which would hold the copy's locks for as long as they live.
        for table in ("_processes", "_leases", "_run_locks"):
            await tx.run(f"DELETE FROM {table}")
        await tx.run("UPDATE _fleet SET engines = DEFAULT, loaded = DEFAULT, written_at = DEFAULT")

    @transactional
    async def owned(self, tx: Transaction, folders: list[Path]) -> list[Path]:
        """Those that it may delete: the folders that it wrote, and those that it inherited and shares with nobody.

        All copies of a home share the weights that a link leads out of it. A restored dump may share its original's home.
        """
        stored = await tx.one("SELECT token, first_token FROM _experiment")
        weights_dir = self._settings.weights_dir
        owns_home = self._database.folder is not None or stored.token == stored.first_token
        owns_all = owns_home and weights_dir.resolve().is_relative_to(self._settings.home.resolve())
        return [one for one in folders if one.parent == weights_dir and (owns_all or f"-{stored.token}-" in one.name)]

    async def _was_trained_here(self, tx: Transaction) -> bool:
        """Release 0.1.0 noted no place, but its paths tell."""
        path = await tx.value("SELECT path FROM _versions WHERE path IS NOT NULL ORDER BY version DESC LIMIT 1")
        return path is not None and Path(path).parent == self._settings.weights_dir
