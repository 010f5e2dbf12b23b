"""Erasing episodes. Every row with an episode's text or tokens references the episode, so the delete cascades to it."""

from collections.abc import Sequence
from typing import NamedTuple

from ... import jsontext
from ...settings import Settings
from ..db import Part, Transaction, retried, transactional
from ..episodes import EPISODE_ID
from ..errors import NotFound
from ..experiment import lock_window
from ..window.groups import close_if_done

_CHUNK_SIZE = 200
_FIRST_TRAINED = """
    SELECT min(least(
        (SELECT s.version FROM _groups g JOIN _steps s USING (step) WHERE g.id = e.group_id AND EXISTS (
            SELECT FROM _calls c JOIN _advantages a ON a.call_id = c.id WHERE c.episode_id = e.id
        )),
        substring(e.metadata ->> 'sft_version' FROM '^[0-9]{1,9}$')::integer
    )) FROM _episodes e WHERE e.id = ANY(:ids)
"""
# A gathered group took its task from an episode that may now be erased, and an emptied group must keep no text at all.
# Only the metadata from which `forgeway run` resumes is kept.
_SCRUB_GROUPS = """
    UPDATE _groups g SET task = coalesce(kept.task, ''), task_row = NULL, metadata = (
        SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(g.metadata)
        WHERE key IN ('run', 'start', 'row', 'epoch', 'attempt') AND g.metadata ? 'run'
    )
    FROM unnest(CAST(:ids AS text[])) AS touched(id),
         LATERAL (SELECT min(task) AS task FROM _episodes WHERE group_id = touched.id) kept
    WHERE g.id = touched.id AND (g.gathered OR kept.task IS NULL)
"""


class Erased(NamedTuple):
    episodes: int
    first_trained_version: int | None


class Erasure(Part):
    @transactional
    async def erase_episode(self, tx: Transaction, any_id: str) -> Erased:
        """`any_id` is the episode's id, or that of one of its calls."""
        await lock_window(tx)
        ids = await tx.column(f"SELECT id FROM _episodes WHERE id = {EPISODE_ID}", id=jsontext.storable(any_id))
        if not ids:
            raise NotFound(
                f"there is no episode or call {any_id!r}; check the id, unless it was erased or pruned before"
            )
        return await _erase(tx, ids, self._settings)

    async def erase_subject(self, subject: str) -> Erased:
        """Erase every episode with a call that names the subject, in chunks that hold the window's lock briefly."""
        chunks = []
        while chunk := await self._erase_chunk(subject):
            chunks.append(chunk)
        versions = [chunk.first_trained_version for chunk in chunks if chunk.first_trained_version is not None]
        return Erased(sum(chunk.episodes for chunk in chunks), min(versions, default=None))

    @retried
    async def count(self) -> int:
        """How many erasures there have been. When it changes, every gateway empties its caches."""
        return int((await self._database.fetch("SELECT erasures FROM _experiment"))[0][0])

    @transactional
    async def _erase_chunk(self, tx: Transaction, subject: str) -> Erased | None:
        await lock_window(tx)
        ids = await tx.column(
            "SELECT episode_id FROM _calls WHERE subject = :subject LIMIT :limit",
            subject=jsontext.storable(subject),
            limit=_CHUNK_SIZE,
        )
        return await _erase(tx, ids, self._settings) if ids else None


async def _erase(tx: Transaction, ids: Sequence[str], settings: Settings) -> Erased:
    """The caller holds the window's lock, so no step commits meanwhile. A step on these episodes later fails to commit."""
    await tx.run(
        """SELECT FROM _groups WHERE id IN (SELECT group_id FROM _episodes WHERE id = ANY(:ids))
           ORDER BY id FOR NO KEY UPDATE""",
        ids=ids,
    )
    version = await tx.value(_FIRST_TRAINED, ids=ids)
    erased = await tx.column("DELETE FROM _episodes WHERE id = ANY(:ids) RETURNING group_id", ids=ids)
    group_ids = sorted(set(erased) - {None})
    await tx.run(_SCRUB_GROUPS, ids=group_ids)
    for group_id in group_ids:
        await close_if_done(tx, group_id, settings)
    await tx.run("UPDATE _experiment SET erasures = erasures + 1")
    return Erased(len(erased), version)
