"""Correcting the rewards of scored episodes.

Invariants:
- A correction is made under the window's lock. So a step either commits first, and the answer names its version, or
  finds at its commit that a reward has changed, and is taken again.
- The corrections of one call become visible together, so a group is never trained on half of them.
- The old reward is kept, for as long as its episode is.
- A corrected group is judged by the gateway's settings, like any other, whichever process makes the correction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Row

from ... import jsontext
from ...advantages import drop_reason
from ...settings import RewardSettings, WindowSettings
from ..db import Part, Record, Transaction, transactional
from ..episodes import EPISODE_ID
from ..errors import Conflict, NotFound
from ..experiment import lock_window
from ..versions import FROM_ABANDONED
from .batches import staleness
from .groups import drop_group, load_group, store_speeds
from .queue import take_position

# Even an episode with no call to train on has moved its group's baseline.
_EPISODE = f"""
    SELECT e.id, e.group_id, e.state, e.reward, least(
        (SELECT s.version FROM _groups g JOIN _steps s USING (step) WHERE g.id = e.group_id),
        substring(e.metadata ->> 'sft_version' FROM '^[0-9]{{1,9}}$')::integer
    ) AS first_trained_version
    FROM _episodes e WHERE e.id = {EPISODE_ID}
"""
# The newest version's ancestors lack whatever an earlier rollback undid, and those that were pruned cannot be resumed.
_ROLL_BACK_TO = """
    WITH RECURSIVE lineage AS (
        SELECT * FROM _versions WHERE version = (SELECT max(version) FROM _versions)
        UNION ALL SELECT v.* FROM lineage JOIN _versions v ON v.version = lineage.parent
    ), first AS (
        SELECT min(version) AS version FROM lineage WHERE version = ANY(:trained)
    )
    SELECT max(lineage.version) FROM lineage, first
    WHERE lineage.version < first.version AND (probe IS NULL OR path IS NOT NULL)
"""


@dataclass(frozen=True, kw_only=True)
class Correction:
    id: str
    """The episode's id, or that of one of its calls."""
    reward: float
    reason: str


@dataclass(frozen=True, kw_only=True)
class Rescored:
    id: str
    reward: float
    old_reward: float
    group_state: str | None
    drop_reason: str | None
    first_trained_version: int | None


class _GroupRules(BaseModel):
    """The settings that decide whether a group is trained on."""

    reward: RewardSettings
    window: WindowSettings
    distills: bool = False


class Rescoring(Part):
    @transactional
    async def record_rules(self, tx: Transaction) -> None:
        """A gateway calls this as it starts. Its settings may come from flags, which no other process can see."""
        await tx.run("UPDATE _experiment SET group_rules = :rules", rules=self._own_rules().model_dump_json())

    @transactional
    async def has_rules(self, tx: Transaction) -> bool:
        """If not, this process's own settings take their place."""
        return bool(await tx.value("SELECT group_rules IS NOT NULL FROM _experiment"))

    @transactional
    async def find(self, tx: Transaction, any_id: str) -> Record:
        """The episode's `id`, `group_id`, `reward` and `first_trained_version`. Raises if it cannot be rescored."""
        return (await _scored_episode(tx, any_id))._asdict()

    @transactional
    async def rescore(self, tx: Transaction, corrections: Sequence[Correction]) -> list[Rescored]:
        """Repeating it changes nothing. It holds the window's lock, so pass the episodes of one group at a time."""
        await lock_window(tx)
        before = [await _correct(tx, correction) for correction in corrections]
        for group_id in {episode.group_id for episode in before} - {None}:
            await self._reconsider(tx, group_id)
        results = []
        for episode, correction in zip(before, corrections, strict=True):
            group = await tx.first("SELECT state, drop_reason FROM _groups WHERE id = :id", id=episode.group_id)
            old_reward = await tx.value(
                "SELECT old_reward FROM _rescores WHERE episode_id = :id ORDER BY id DESC LIMIT 1", id=episode.id
            )
            results.append(
                Rescored(
                    id=episode.id,
                    reward=correction.reward,
                    old_reward=episode.reward if old_reward is None else old_reward,
                    group_state=group.state if group else None,
                    drop_reason=group.drop_reason if group else None,
                    first_trained_version=episode.first_trained_version,
                )
            )
        return results

    @transactional
    async def roll_back_to(self, tx: Transaction, trained: Sequence[int]) -> int | None:
        """The latest version to resume from that has learned nothing from these. None if the newest has not either."""
        version: int | None = await tx.value(_ROLL_BACK_TO, trained=list(trained))
        return version

    @transactional
    async def history(self, tx: Transaction, episode_id: str) -> list[Record]:
        return await tx.records("SELECT * FROM rescores WHERE episode_id = :id ORDER BY id", id=episode_id)

    def _own_rules(self) -> _GroupRules:
        return _GroupRules(reward=self._settings.reward, window=self._settings.window, distills=self._settings.distills)

    async def _reconsider(self, tx: Transaction, group_id: str) -> None:
        """Judge a closed group that is not yet trained by its new rewards, which may give or take its signal."""
        row = await tx.one("SELECT split, state, drop_reason FROM _groups WHERE id = :id", id=group_id)
        is_queued = row.state in ("finished", "claimed")
        if row.split != "train" or not (is_queued or row.drop_reason == "no_signal"):
            return
        group = await load_group(tx, group_id, tokens=False)
        recorded = await tx.value("SELECT CAST(group_rules AS text) FROM _experiment")
        rules = _GroupRules.model_validate_json(recorded) if recorded else self._own_rules()
        await store_speeds(tx, group, rules.reward)
        if reason := drop_reason(group, rules.reward, distills=rules.distills):
            await drop_group(tx, group_id, reason)
        elif not is_queued:
            await self._requeue(tx, group_id, rules.window.max_lag)

    async def _requeue(self, tx: Transaction, group_id: str, max_lag: int) -> None:
        """At the tail: its old position would move the head back, and hold up the groups that were admitted since."""
        reason = None
        if await tx.value(f"SELECT {FROM_ABANDONED} FROM _groups g WHERE id = :id", id=group_id):
            reason = "abandoned"
        elif await staleness(tx, group_id) > max_lag:
            reason = "stale"
        if reason:
            await tx.run("UPDATE _groups SET drop_reason = :reason WHERE id = :id", id=group_id, reason=reason)
            return
        await tx.run(
            """UPDATE _groups
               SET state = 'finished', drop_reason = NULL, counted_step = NULL, requeued = true, position = :position
               WHERE id = :id""",
            id=group_id,
            position=await take_position(tx, gathered=True),
        )


async def _correct(tx: Transaction, correction: Correction) -> Row[Any]:
    """Store the new reward, and return the episode as it was before."""
    found = await _scored_episode(tx, correction.id)
    # The group before its episode, as everywhere. The episode is read again, since it may have been gathered meanwhile.
    await tx.run("SELECT FROM _groups WHERE id = :id FOR NO KEY UPDATE", id=found.group_id)
    await tx.run("SELECT FROM _episodes WHERE id = :id FOR NO KEY UPDATE", id=found.id)
    episode = await _scored_episode(tx, correction.id)
    if episode.reward != correction.reward:
        await tx.run("UPDATE _episodes SET reward = :reward WHERE id = :id", id=episode.id, reward=correction.reward)
        await tx.run(
            """INSERT INTO _rescores (episode_id, old_reward, new_reward, reason, first_trained_version)
               VALUES (:id, :old, :new, :reason, :version)""",
            id=episode.id,
            old=episode.reward,
            new=correction.reward,
            reason=jsontext.storable(correction.reason),
            version=episode.first_trained_version,
        )
    return episode


async def _scored_episode(tx: Transaction, any_id: str) -> Row[Any]:
    episode = await tx.first(_EPISODE, id=jsontext.storable(any_id))
    if episode is None:
        raise NotFound(f"there is no episode or call {any_id!r}; check the id, unless it was erased or pruned")
    if episode.state != "scored":
        raise Conflict(f"episode {episode.id} has no reward to correct, because its state is {episode.state}")
    return episode
