"""Reading a committed step back, so that the trainer can replay it.

Invariant: the batch is the one that was trained on, less what has been erased or pruned. Nothing else that has happened
since shows in it: not a corrected reward, a late call, or the news that a reply never reached its client.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...types import Call, Group
from ..db import Part, Transaction, long_transactional, transactional
from .groups import load_group

_NOT_TRAINED = "untrained"
"""Keeps a call out of a replay's loss. It is never stored."""


@dataclass(frozen=True, kw_only=True)
class CommittedStep:
    groups: Sequence[Group]
    advantages: Mapping[str, float]
    learning_rate: float
    train: Mapping[str, Any]
    """The `[train]` settings that it ran with."""
    lost_calls: int
    """How many of its calls have been erased or pruned."""


class CommittedSteps(Part):
    @transactional
    async def replayable(self, tx: Transaction) -> dict[int, int]:
        """The number of each step that was recorded for a replay, by the version that it made."""
        rows = await tx.all("SELECT version, step FROM _steps WHERE call_ids IS NOT NULL")
        return {row.version: row.step for row in rows}

    @long_transactional
    async def load(self, tx: Transaction, step: int) -> CommittedStep:
        row = await tx.one("SELECT call_ids, metrics, config FROM _steps WHERE step = :step", step=step)
        stored = await tx.all("SELECT call_id, advantage FROM _advantages WHERE call_id = ANY(:ids)", ids=row.call_ids)
        group_ids = await tx.column("SELECT id FROM _groups WHERE step = :step ORDER BY position", step=step)
        advantages, in_batch = {each.call_id: each.advantage for each in stored}, set(row.call_ids)
        groups = [_as_trained(await load_group(tx, group_id), in_batch, advantages) for group_id in group_ids]
        return CommittedStep(
            groups=groups,
            advantages=advantages,
            learning_rate=row.metrics["learning_rate"],
            train=row.config["train"],
            lost_calls=len(in_batch) - len(call_ids(groups)),
        )


def call_ids(groups: Sequence[Group]) -> list[str]:
    return [call.id for group in groups for episode in group.episodes for call in episode.calls]


def _as_trained(group: Group, in_batch: Collection[str], trained: Collection[str]) -> Group:
    def as_it_was(call: Call) -> Call:
        return replace(call, excluded=None if call.id in trained else call.excluded or _NOT_TRAINED)

    episodes = [
        replace(episode, calls=[as_it_was(call) for call in episode.calls if call.id in in_batch])
        for episode in group.episodes
    ]
    return replace(group, episodes=episodes)
