"""Forming groups out of scored episodes that came without one.

Episodes with the same key, a digest of their task and domain, wait until they fill a group or have waited too long. The
group has no position in the queue until `admission.py` gives it one.
"""

from ...ids import new_id
from ...settings import Settings
from ..db import Transaction
from .clock import SWEPT_AT
from .groups import close_if_done


async def gather(tx: Transaction, episode_id: str, key: bytes, settings: Settings) -> None:
    """Add a scored episode to those that wait under its key, unless it has no trainable call."""
    await _lock_key(tx, key)
    await tx.run(
        """UPDATE _episodes SET gather_key = :key
           WHERE id = :id AND EXISTS (SELECT FROM _calls WHERE episode_id = :id AND excluded IS NULL AND delivered)""",
        id=episode_id,
        key=key,
    )
    await _form_group(tx, key, settings, at_least=settings.window.group_size)


async def gather_overdue(tx: Transaction, settings: Settings) -> bool:
    """Form a short group around the episode that has waited longest, if it has waited long enough."""
    overdue = f"gather_key IS NOT NULL AND finished_at <= {SWEPT_AT} - make_interval(secs => :wait)"
    wait = settings.window.gather_seconds
    key = await tx.value(f"SELECT gather_key FROM _episodes WHERE {overdue} ORDER BY finished_at LIMIT 1", wait=wait)
    if key is None:
        return False
    await _lock_key(tx, key)
    if await tx.value(f"SELECT EXISTS (SELECT FROM _episodes WHERE gather_key = :k AND {overdue})", k=key, wait=wait):
        await _form_group(tx, key, settings, at_least=1)
    return True


async def _lock_key(tx: Transaction, key: bytes) -> None:
    await tx.run("SELECT pg_advisory_xact_lock(:number)", number=int.from_bytes(key[:8], signed=True))


async def _form_group(tx: Transaction, key: bytes, settings: Settings, *, at_least: int) -> None:
    members = await tx.all(
        "SELECT id, task, domain FROM _episodes WHERE gather_key = :key ORDER BY finished_at LIMIT :size",
        key=key,
        size=settings.window.group_size,
    )
    if len(members) < at_least:
        return
    group_id = new_id("group")
    await tx.run(
        """INSERT INTO _groups (id, task, domain, split, state, gathered)
           VALUES (:id, :task, :domain, 'train', 'open', true)""",
        id=group_id,
        task=members[0].task,
        domain=members[0].domain,
    )
    await tx.run(
        "UPDATE _episodes SET group_id = :id, gather_key = NULL WHERE id = ANY(:members)",
        id=group_id,
        members=[member.id for member in members],
    )
    await close_if_done(tx, group_id, settings)
