"""Deleting old episodes, and the folders of old versions.

A call's base is in its own episode, so deleting whole episodes breaks no other's prompts.
"""

import asyncio
import logging
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from ..copies import Copies
from ..db import Connection, Part, Transaction, disk, transactional
from ..versions import CHECKPOINTED_STEP, Versions

log = logging.getLogger(__name__)

_TABLES = "_groups, _episodes, _calls, _advantages, _rewards, _routes, _schemas"
_CHECKPOINT_SECONDS = 0.05
_CHUNK_SIZE = 200
_CALL_OVERHEAD_BYTES = 750
"""A call's small columns, its advantage and its index entries."""

# A group's episodes end together, so that no mean over a group is ever taken over a part of it.
_ENDED = f"""
    CREATE TEMPORARY TABLE ended AS
    SELECT e.id, e.num_calls AS calls, CASE
               WHEN e.group_id IS NULL THEN CASE WHEN e.gather_key IS NULL THEN e.finished_at END
               WHEN g.state = 'trained' AND g.step <= {CHECKPOINTED_STEP} OR g.state = 'dropped' OR g.split = 'eval'
                   THEN g.finished_at
           END AS at,
           pg_column_size(e.metadata) + coalesce(size.bytes, 0) AS bytes
    FROM _episodes e LEFT JOIN _groups g ON g.id = e.group_id LEFT JOIN (
        SELECT episode_id, sum(
            {_CALL_OVERHEAD_BYTES} + coalesce(pg_column_size(tools), 0) + pg_column_size(new_ids) + pg_column_size(reply)
            + pg_column_size(completion_ids) + pg_column_size(logprobs) + pg_column_size(new_messages)
        ) AS bytes FROM _calls GROUP BY episode_id
    ) size ON size.episode_id = e.id
"""
# Episodes that have not ended count toward the size first, as if they were the newest.
_CHOSEN = """
    SELECT id, calls, bytes FROM (SELECT *, sum(bytes) OVER (ORDER BY at DESC NULLS FIRST) AS with_newer FROM ended) e
    WHERE at < now() - make_interval(secs => $1) OR (with_newer > $2::bigint AND at IS NOT NULL)
"""


@dataclass(frozen=True, kw_only=True)
class Pruned:
    episodes: int
    calls: int
    bytes: int
    kept_bytes: int
    unfinished: int
    """Episodes that are never pruned, because they are open, wait to be trained on, or wait for a checkpoint."""


@dataclass(frozen=True, kw_only=True)
class PrunedVersions:
    sizes: list[int]
    """The bytes of each folder that was deleted."""
    left: list[Path]
    """Folders that no version has any more, but that another home or database may own."""


class Pruning(Part):
    async def prune(self, *, seconds: float | None, max_bytes: int | None, dry_run: bool) -> Pruned:
        """Delete episodes that ended more than `seconds` ago, then the oldest until the rest fit in `max_bytes`."""
        async with self._database.session() as connection:
            await connection.execute(_ENDED)
            await connection.execute(f"CREATE TEMPORARY TABLE chosen AS {_CHOSEN}", seconds, max_bytes)
            (totals,) = await connection.fetch(
                """SELECT count(*) AS episodes, coalesce(sum(calls), 0) AS calls, coalesce(sum(bytes), 0)::bigint AS bytes,
                          ((SELECT coalesce(sum(bytes), 0) FROM ended) - coalesce(sum(bytes), 0))::bigint AS kept_bytes,
                          (SELECT count(*) FROM ended WHERE at IS NULL) AS unfinished
                   FROM chosen"""
            )
            pruned, folder = Pruned(**totals), self._database.folder
            if dry_run or not pruned.episodes:
                return pruned
            if folder is None or disk.free_bytes(folder) > disk.LOW_BYTES:
                await _delete_chosen(connection)
                return pruned
            async with self._keeping_the_log_short():
                await _delete_chosen(connection)
                # Only a rewrite gives room back to the disk. It needs room for a copy of the rest, and for its log.
                if disk.free_bytes(folder) > 2 * pruned.kept_bytes + 2 * disk.FULL_BYTES:
                    await connection.execute(f"VACUUM FULL {_TABLES}")
                else:
                    log.warning("the disk has no room to shrink the database's files; new episodes will reuse them")
            return pruned

    async def prune_versions(self, keep: int, every: int | None, *, dry_run: bool = False) -> PrunedVersions:
        """Delete the folders of old versions that nothing uses."""
        copies = Copies(self._context)
        await copies.adopt()  # `forgeway prune` may be the first to open a restored dump
        unused = [Path(path) for path in await Versions(self._context).prune(keep, every, dry_run=dry_run)]
        owned, sizes = await copies.owned(unused), []
        for folder in owned:
            sizes.append(await asyncio.to_thread(disk.folder_bytes, folder))
            if not dry_run:
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        return PrunedVersions(sizes=sizes, left=[folder for folder in unused if folder not in owned])

    @transactional
    async def last_keep_every(self, tx: Transaction) -> int | None:
        """The `train.keep_every` that the last step ran with."""
        every: int | None = await tx.value(
            "SELECT (config #>> '{train,keep_every}')::integer FROM _steps ORDER BY step DESC LIMIT 1"
        )
        return every

    @asynccontextmanager
    async def _keeping_the_log_short(self) -> AsyncIterator[None]:
        """Deleting writes as much to the write-ahead log as it frees. Each checkpoint lets Postgres reuse that log."""

        async def checkpoint() -> None:
            async with self._database.session() as connection:
                while True:
                    await connection.execute("CHECKPOINT")
                    await asyncio.sleep(_CHECKPOINT_SECONDS)

        task = asyncio.create_task(checkpoint())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


async def _delete_chosen(connection: Connection) -> None:
    """Use short transactions, so that training is not blocked and an interruption loses no progress."""
    await connection.execute("DECLARE next_ids CURSOR WITH HOLD FOR SELECT id FROM chosen")
    while ids := [row[0] for row in await connection.fetch(f"FETCH {_CHUNK_SIZE} FROM next_ids")]:
        await connection.execute("DELETE FROM _episodes WHERE id = ANY($1) AND state <> 'open'", ids)
    await connection.execute(
        """UPDATE _groups g SET task_row = NULL
           WHERE task_row IS NOT NULL AND NOT EXISTS (SELECT FROM _episodes WHERE group_id = g.id)"""
    )
    await connection.execute(f"VACUUM (ANALYZE) {_TABLES}")
