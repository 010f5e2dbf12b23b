"""Live tuning: `forgeway diagnose --apply` records changes to settings, and the running trainer adopts or undoes them.

The trainer checks each change's bounds itself, so writing a row to `_changes` cannot take it past them.
"""

import logging
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row

from .. import jsontext
from ..intervals import Comparison, compare
from ..settings import TrainSettings, tunable
from ..settings.tunable import Proposal
from .db import Part, Transaction, transactional
from .reports.evaluations import evaluated_versions, first_finished, scores

log = logging.getLogger(__name__)

_LAST_POSSIBLE_STEP = 2**31 - 1


class Changes(Part):
    @transactional
    async def record(
        self, tx: Transaction, proposals: Sequence[Proposal], *, dry_run: bool = False
    ) -> list[str | None]:
        """Record the proposals, at most one for each setting. Returns, for each, why it was refused, or None."""
        if not proposals:
            return []
        if not dry_run:
            await tx.run("LOCK TABLE _changes IN EXCLUSIVE MODE")
        blocked = await _why_no_change_now(tx)
        config = await tx.value("SELECT config FROM _steps ORDER BY step DESC LIMIT 1") or {}
        outcomes = []
        for setting, value, reason in proposals:
            configured = _configured(config, setting)
            why = tunable.objection(setting, value, configured) if config else "the trainer has taken no step yet"
            why = why or blocked or await _why_redundant(tx, config, setting, value)
            outcomes.append(why)
            if why is None and not dry_run:
                await tx.run(
                    "INSERT INTO _changes (setting, value, configured, reason) VALUES (:s, :value, :configured, :reason)",
                    s=setting,
                    value=value,
                    configured=configured,
                    reason=jsontext.storable(reason),
                )
        return outcomes

    @transactional
    async def settings_for_step(self, tx: Transaction, step: int) -> TrainSettings:
        """The training settings for this step, after adopting pending changes and undoing harmful ones."""
        configured_settings = self._settings.model_dump(include={"train"})
        values = {}
        for change in await _in_force(tx):
            configured = tunable.lookup(configured_settings, change.setting)
            if why := await _reason_to_end(tx, change, configured):
                state = "refused" if change.state == "pending" else "undone"
                log.warning("the change of %s to %g is %s: %s", change.setting, change.value, state, why)
                await tx.run(
                    "UPDATE _changes SET state = :state, outcome = :why WHERE id = :id",
                    state=state,
                    why=why,
                    id=change.id,
                )
                continue
            if change.state == "pending":
                log.info("from step %s on, %s is %g", step, change.setting, change.value)
                await tx.run(
                    "UPDATE _changes SET state = 'active', first_step = :step WHERE id = :id", step=step, id=change.id
                )
            values[change.setting.removeprefix("train.")] = type(configured)(change.value)
        return self._settings.train.model_copy(update=values)


async def _in_force(tx: Transaction) -> Sequence[Row[Any]]:
    return await tx.all("SELECT * FROM _changes WHERE state IN ('pending', 'active') ORDER BY id")


def _configured(config: dict[str, Any], setting: str) -> float | None:
    """The setting's value without any change. A step that ran with changes stores those values under `configured`."""
    configured: float | None = tunable.lookup(config.get("configured", {}), setting)
    return tunable.lookup(config, setting) if configured is None else configured


async def _why_no_change_now(tx: Transaction) -> str | None:
    if await _latest_evaluated(tx, 0, _LAST_POSSIBLE_STEP) is None:
        return "no version has been evaluated, so harm would go unnoticed; run `forgeway eval` first"
    for change in await _in_force(tx):
        if change.state == "pending" or await _before_and_after(tx, change.first_step) is None:
            return (
                f"the change of {change.setting} has not been evaluated yet; run `forgeway eval` after its first step"
            )
    return None


async def _why_redundant(tx: Transaction, config: dict[str, Any], setting: str, value: float) -> str | None:
    if value == tunable.lookup(config, setting):
        return "it has that value already"
    state = await tx.value(
        """SELECT state FROM _changes
           WHERE setting = :setting AND (state = 'pending' OR state = 'undone' AND value = :value) LIMIT 1""",
        setting=setting,
        value=value,
    )
    return {"pending": "another change to it comes first", "undone": "that value was tried, and undone"}.get(state)


async def _reason_to_end(tx: Transaction, change: Row[Any], configured: float | None) -> str | None:
    if objection := tunable.objection(change.setting, change.value, configured):
        return objection
    if configured != change.configured:
        return f"the trainer's own settings now say {configured:g}"
    if change.state != "active" or (trial := await _before_and_after(tx, change.first_step)) is None:
        return None
    old, new, found = trial
    if found.is_worse:
        return (
            f"evaluation fell from {found.before:.3g} (version {old}) to {found.after:.3g} (version {new}) on "
            f"{found.tasks} tasks; to undo its steps too, run `forgeway rollback {old}`"
        )
    return None


async def _before_and_after(tx: Transaction, first_step: int) -> tuple[int, int, Comparison] | None:
    """The last version evaluated before a change, the latest since, and how they compare."""
    old = await _latest_evaluated(tx, 0, first_step - 1)
    new = await _latest_evaluated(tx, first_step, _LAST_POSSIBLE_STEP)
    if old is None or new is None:
        return None
    found = compare(await scores(tx, old), await scores(tx, new), min_overlap=0.8)
    return (old, new, found) if found else None


async def _latest_evaluated(tx: Transaction, from_step: int, to_step: int) -> int | None:
    """The newest version in this range of steps whose evaluation has finished with at least one score."""
    in_range = [version for version, step in (await evaluated_versions(tx)).items() if from_step <= step <= to_step]
    return await first_finished(tx, in_range[::-1])
