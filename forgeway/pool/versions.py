"""Versions of the weights: reading, promoting, rolling back and pruning them. `version_states.py` changes their states.

Numbers only grow and are never reused: a rollback adds a version. A version without a probe has the base model's
weights, and one with a probe but no path has been pruned. A version that is not a checkpoint needs the nearest
checkpoint among its ancestors, which is therefore never pruned before it.
"""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Row

from .. import jsontext
from ..types import Probe, Version, VersionState
from .copies import folder_here
from .db import Part, Transaction, disk, transactional
from .errors import Conflict, NotFound
from .experiment import lock_window
from .version_states import ABANDON_NEWER, ADD_COPY, PROMOTE, UNDONE

_SELECT = """
    SELECT version, state, path, _versions.lora_rank, probe, checkpoint,
           current_schema() || '-' || token || '-v' || version AS name
    FROM _versions, _experiment
"""
# Whether the group `g` has a trainable call of which any token was sampled from weights which a rollback undid.
FROM_ABANDONED = f"""EXISTS (
    SELECT FROM _episodes e JOIN _calls c ON c.episode_id = e.id
    JOIN _versions v ON v.version = ANY(
        c.version || ARRAY(SELECT CAST(span ->> 'version' AS integer) FROM jsonb_array_elements(c.version_spans) span)
    )
    WHERE e.group_id = g.id AND e.state = 'scored' AND c.excluded IS NULL AND c.delivered AND {UNDONE}
)"""
# The checkpoints from which the trainer would rebuild the versions that meet a condition.
_CHECKPOINTS_OF = """
    WITH RECURSIVE way_back AS (
        SELECT version, parent, step, checkpoint FROM _versions WHERE {condition}
        UNION SELECT v.version, v.parent, v.step, v.checkpoint
        FROM way_back JOIN _versions v ON v.version = way_back.parent WHERE NOT way_back.checkpoint
    ) SELECT {column} FROM way_back WHERE checkpoint
"""
# A trainer that started now would replay the steps after this one, so their episodes and routes must be kept.
CHECKPOINTED_STEP = (
    f"({_CHECKPOINTS_OF.format(column='step', condition='version = (SELECT max(version) FROM _versions)')})"
)
_NEEDED_BY_KEPT = _CHECKPOINTS_OF.format(column="version", condition="path IS NOT NULL AND version NOT IN (TABLE old)")
_CHECKPOINT_TO_SERVED_BYTES = 7
"""At most: 14 bytes a parameter against the 2 of bfloat16."""


class Versions(Part):
    @transactional
    async def get(self, tx: Transaction, version: int) -> Version | None:
        return await self._find(tx, version)

    @transactional
    async def require(self, tx: Transaction, version: int) -> Version:
        """Like `get`, but it raises if the version does not exist or has been pruned."""
        return await self._require_weights(tx, version)

    @transactional
    async def live(self, tx: Transaction) -> Version:
        return _from_row(await tx.one(f"{_SELECT} WHERE state = 'live'"), self._settings.weights_dir)

    @transactional
    async def newest(self, tx: Transaction) -> Version:
        return await newest_version(tx, self._settings.weights_dir)

    @transactional
    async def ready(self, tx: Transaction) -> int | None:
        """The newest version that is verified and waits to be promoted. Pinned calls can already sample from it."""
        version: int | None = await tx.value(
            """SELECT max(version) FROM _versions
               WHERE state = 'ready' AND version > (SELECT version FROM _versions WHERE state = 'live')"""
        )
        return version

    @transactional
    async def problem(self, tx: Transaction, version: int) -> str | None:
        """Why the version is not served, if a reason was recorded."""
        problem: str | None = await tx.value("SELECT problem FROM _versions WHERE version = :v", v=version)
        return problem

    @transactional
    async def ancestors(self, tx: Transaction, version: int) -> list[Version]:
        """The versions that it was trained from, nearest first."""
        rows = await tx.all(
            f"""WITH RECURSIVE lineage AS (
                    SELECT parent FROM _versions WHERE version = :version
                    UNION ALL SELECT v.parent FROM lineage JOIN _versions v ON v.version = lineage.parent
                ) {_SELECT} WHERE version IN (TABLE lineage) ORDER BY version DESC""",
            version=version,
        )
        return [_from_row(row, self._settings.weights_dir) for row in rows]

    @transactional
    async def committed_paths(self, tx: Transaction) -> list[str]:
        return await tx.column("SELECT DISTINCT path FROM _versions WHERE path IS NOT NULL")

    @transactional
    async def note_checkpoint(self, tx: Transaction, path: str) -> None:
        """The optimizer's state has been added to this folder, and is synced to disk."""
        await lock_window(tx)
        await tx.run("UPDATE _versions SET checkpoint = true WHERE path = :path", path=path)

    async def has_room_for_another(self, *, checkpoint: bool) -> bool:
        """False if one more folder of this kind would fill the embedded database's disk, and so crash it."""
        database = self._database.folder
        if database is None or (example := await self._newest_folder_like(checkpoint)) is None:
            return True
        folder = Path(str(example.path))
        with suppress(OSError):  # writing the folder will show what is wrong
            if database.stat().st_dev == folder.stat().st_dev:
                needed = await asyncio.to_thread(disk.folder_bytes, folder)
                if checkpoint and not example.checkpoint:
                    needed *= _CHECKPOINT_TO_SERVED_BYTES
                return disk.free_bytes(database) >= needed + 2 * disk.FULL_BYTES
        return True

    @transactional
    async def has_gateway(self, tx: Transaction) -> bool:
        """Whether a gateway is running. Without one, a promoted version does not go live."""
        return bool(await tx.value("SELECT EXISTS (SELECT FROM _leases WHERE expires_at > now())"))

    @transactional
    async def promote(self, tx: Transaction, version: int) -> None:
        """Have the gateways serve a version that is newer than the live one. A failed one is tried again."""
        await lock_window(tx)
        abandoned = (await self._require_weights(tx, version)).state == VersionState.ABANDONED
        live = await tx.value("SELECT version FROM _versions WHERE state = 'live'")
        if abandoned or version < live:
            why = "was undone by a rollback" if abandoned else f"is older than the live one ({live})"
            raise Conflict(f"version {version} {why}; to go on from it, run `forgeway rollback {version}`")
        await tx.run(PROMOTE, version=version)

    @transactional
    async def rollback(self, tx: Transaction, to: int, *, problem: str | None = None) -> Version:
        """Add a version that shares the folder of version `to`, and return it.

        It goes live even under manual promotion, unless a `problem` forced the rollback and `to` was never promoted.
        """
        await lock_window(tx)
        await self._require_weights(tx, to)
        if await newest_number(tx) == to:
            raise Conflict(f"version {to} is the newest, so there is nothing to undo; name an earlier one")
        await tx.run(
            ABANDON_NEWER, to=to, problem=jsontext.storable(problem or f"undone by a rollback to version {to}")
        )
        await tx.run(ADD_COPY, to=to, forced=problem is not None)
        # Open groups may still sample from the abandoned weights. They are dropped when the trainer would claim them.
        await tx.run(
            f"""UPDATE _groups g SET state = 'dropped', drop_reason = 'abandoned'
                WHERE split = 'train' AND state IN ('finished', 'claimed') AND {FROM_ABANDONED}"""
        )
        return await newest_version(tx, self._settings.weights_dir)

    @transactional
    async def prune(self, tx: Transaction, keep: int, every: int | None, *, dry_run: bool = False) -> list[str]:
        """Clear the paths of old versions that nothing uses, and return the folders that no version has any more."""
        await lock_window(tx)
        cleared = await tx.column(
            f"""WITH old AS (
                   SELECT version FROM _versions v
                   WHERE path IS NOT NULL AND version > 0 AND version <= (SELECT max(version) FROM _versions) - :keep
                       AND NOT coalesce(step % CAST(:every AS integer) = 0, false)
                       AND (state = 'abandoned' OR version < (SELECT version FROM _versions WHERE state = 'live'))
                       AND NOT EXISTS (SELECT FROM _leases WHERE v.version = ANY(versions) AND expires_at > now())
                       AND NOT EXISTS (
                           SELECT FROM _fleet WHERE v.version = ANY(loaded) AND written_at > now() - interval '1 minute'
                       )
                       AND NOT EXISTS (SELECT FROM _groups g WHERE g.state = 'open' AND g.version = v.version)
               ), unused AS (
                   SELECT version, path FROM old JOIN _versions USING (version) WHERE version NOT IN ({_NEEDED_BY_KEPT})
               )
               UPDATE _versions v SET path = NULL FROM unused WHERE v.version = unused.version RETURNING unused.path""",
            keep=max(keep, 1),
            every=every or None,
        )
        # A rollback's version shares its target's folder.
        still_used = await tx.column("SELECT path FROM _versions WHERE path = ANY(:paths)", paths=cleared)
        if dry_run:
            await tx.connection.rollback()
        return sorted(folder_here(path, self._settings.weights_dir) for path in set(cleared) - set(still_used))

    @transactional
    async def _newest_folder_like(self, tx: Transaction, checkpoint: bool) -> Version | None:
        """Of the other kind if there is none of this one."""
        row = await tx.first(
            f"{_SELECT} WHERE path IS NOT NULL ORDER BY checkpoint = :checkpoint DESC, version DESC LIMIT 1",
            checkpoint=checkpoint,
        )
        return _from_row(row, self._settings.weights_dir) if row else None

    async def _find(self, tx: Transaction, version: int) -> Version | None:
        if not 0 <= version < 2**31:  # Postgres would refuse it as an integer
            return None
        row = await tx.first(f"{_SELECT} WHERE version = :version", version=version)
        return _from_row(row, self._settings.weights_dir) if row else None

    async def _require_weights(self, tx: Transaction, version: int) -> Version:
        found = await self._find(tx, version)
        if found is None:
            raise NotFound(f"there is no version {version}; the newest is {await newest_number(tx)}")
        if is_pruned(found):
            raise Conflict(
                f"the folder of version {version} has been pruned; "
                'those that have one: forgeway sql "SELECT version FROM versions WHERE path IS NOT NULL"'
            )
        return found


async def newest_version(tx: Transaction, weights_dir: Path) -> Version:
    """The weights that the next step starts from."""
    return _from_row(await tx.one(f"{_SELECT} ORDER BY version DESC LIMIT 1"), weights_dir)


async def newest_number(tx: Transaction) -> int:
    return int(await tx.value("SELECT max(version) FROM _versions"))


def is_pruned(version: Version) -> bool:
    return version.probe is not None and version.path is None


def _from_row(row: Row[Any], weights_dir: Path) -> Version:
    probe = Probe(**row.probe) if row.probe else None
    path = row.path and folder_here(row.path, weights_dir)
    return Version(**{**row._asdict(), "state": VersionState(row.state), "probe": probe, "path": path})
