"""Committing a step. The step, its groups and its version appear together or not at all."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ... import jsontext
from ...types import Probe
from ..db import Part, Transaction, transactional
from ..experiment import at_step_limit, last_step, lock_window_as_trainer
from ..version_states import ADD_PENDING
from ..versions import newest_number, newest_version
from .batches import Batch, unclaim
from .committed_steps import call_ids


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A folder that is already synced to disk, under a name that no other attempt has used."""

    path: Path
    lora_rank: int
    probe: Probe
    checkpoint: bool = True


class Steps(Part):
    @transactional
    async def count(self, tx: Transaction) -> int:
        return await last_step(tx)

    @transactional
    async def commit(
        self,
        tx: Transaction,
        batch: Batch,
        weights: Weights,
        *,
        advantages: Mapping[str, float],
        metrics: Mapping[str, Any],
        config: Mapping[str, Any],
    ) -> dict[str, Any] | None:
        """Commit the step, and return its metrics with the window's added. None if the batch is no longer valid.

        Repeating it after a lost connection commits once.
        """
        await lock_window_as_trainer(tx, self._context.trainer_epoch)
        committed: dict[str, Any] | None = await tx.value(
            "SELECT metrics FROM _steps s JOIN _versions v USING (version) WHERE s.step = :step AND v.path = :path",
            step=batch.step,
            path=str(weights.path),
        )
        if committed is not None:
            return committed
        if await at_step_limit(tx) or not await _is_still_valid(tx, batch):
            await unclaim(tx, batch)
            return None
        version = await _add_version(tx, weights, parent=batch.parent.version, step=batch.step)
        await tx.run(
            "UPDATE _groups SET state = 'trained', step = :step, counted_step = :step WHERE id = ANY(:ids)",
            ids=[group.id for group in batch.groups],
            step=batch.step,
        )
        await tx.run(
            "INSERT INTO _advantages SELECT * FROM unnest(CAST(:calls AS text[]), CAST(:values AS float8[]))",
            calls=list(advantages),
            values=list(advantages.values()),
        )
        all_metrics = {**await _window_metrics(tx, batch), **metrics}
        await tx.run(
            """INSERT INTO _steps (step, version, metrics, config, call_ids)
               VALUES (:step, :version, :metrics, :config, :call_ids)""",
            step=batch.step,
            version=version,
            metrics=jsontext.jsonb(all_metrics),
            config=jsontext.jsonb(dict(config)),
            call_ids=call_ids(batch.groups) if self._settings.train.checkpoint_every > 1 else None,
        )
        return all_metrics

    @transactional
    async def commit_offline(self, tx: Transaction, weights: Weights, *, parent: int) -> int | None:
        """Commit a version that no RL step made, and return its number. None if `parent` is no longer the newest."""
        await lock_window_as_trainer(tx, self._context.trainer_epoch)
        newest = await newest_version(tx, self._settings.weights_dir)
        if newest.path == str(weights.path):
            return newest.version
        if newest.version != parent:
            return None
        return await _add_version(tx, weights, parent=parent, step=await last_step(tx))


async def _is_still_valid(tx: Transaction, batch: Batch) -> bool:
    """False if one of its episodes was erased or rescored, or a rollback replaced its parent or dropped a group."""
    rewards = {episode.id: episode.reward for group in batch.groups for episode in group.episodes}
    present = await tx.all(
        """SELECT e.id, e.reward FROM _episodes e JOIN _groups g ON g.id = e.group_id
           WHERE e.id = ANY(:ids) AND g.state = 'claimed'""",
        ids=list(rewards),
    )
    unchanged = {episode.id: episode.reward for episode in present} == rewards
    return unchanged and await newest_number(tx) == batch.parent.version


async def _add_version(tx: Transaction, weights: Weights, *, parent: int, step: int) -> int:
    version = await tx.value(
        ADD_PENDING,
        parent=parent,
        step=step,
        path=str(weights.path),
        rank=weights.lora_rank,
        probe=jsontext.jsonb(asdict(weights.probe)),
        checkpoint=weights.checkpoint,
    )
    return int(version)


async def _window_metrics(tx: Transaction, batch: Batch) -> dict[str, Any]:
    """Groups dropped since the last step count too: without them, a task that is always solved would not show."""
    rows = await tx.all(
        """WITH dropped AS (
               UPDATE _groups SET counted_step = :step
               WHERE split = 'train' AND state = 'dropped' AND counted_step IS NULL RETURNING id, domain, drop_reason
           ), counted AS (
               TABLE dropped UNION ALL SELECT id, domain, drop_reason FROM _groups WHERE id = ANY(:ids)
           )
           SELECT domain, count(*) AS groups, count(*) FILTER (WHERE drop_reason = 'no_signal') AS no_signal,
                  sum(scored.total) AS total, sum(scored.episodes)::int AS episodes
           FROM counted, LATERAL (
               SELECT coalesce(sum(reward), 0) AS total, count(*) AS episodes FROM _episodes
               WHERE group_id = counted.id AND state = 'scored'
           ) scored
           GROUP BY domain""",
        step=batch.step,
        ids=[group.id for group in batch.groups],
    )
    groups = sum(row.groups for row in rows)
    return {
        "reward_mean": sum(row.total for row in rows) / sum(row.episodes for row in rows),
        "reward_by_domain": {row.domain: row.total / row.episodes for row in rows if row.episodes},
        "no_signal_fraction": sum(row.no_signal for row in rows) / groups,
        "lag_mean": statistics.fmean(batch.lags),
        "lag_max": max(batch.lags),
        "groups": len(batch.groups),
        "dropped_groups": groups - len(batch.groups),
    }
