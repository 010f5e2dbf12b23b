"""What `forgeway diagnose` reads: the run's first steps, and a bounded part of its recent history."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from ...intervals import Comparison, compare
from ..db import Part, Record, Transaction, retried
from .evaluations import evaluated_versions, first_finished, scores
from .exclusions import recent_two_models
from .status import Status
from .step_settings import SettingValue, settings_history

FIRST_STEPS = 11
LAST_STEPS = 200
GROUPS = 40
EPISODES = 100
CALLS_PER_EPISODE = 200
COPIED_EPISODES = 2000
DRIFT_STEPS = 20


class HeldOut(NamedTuple):
    """The latest finished evaluation, compared with an earlier one on the tasks that both have."""

    old_version: int
    version: int
    step: int
    comparison: Comparison


@dataclass(frozen=True, kw_only=True)
class Evidence:
    status: Record
    config: Record
    """The last step's settings, or the caller's if there has been no step."""
    first_steps: list[Record]
    steps: list[Record]
    """Oldest first: each one's metrics, with `step` and `interval`, the seconds since the one before."""
    worst_reward: float | None
    best_reward: float | None
    groups: list[Record]
    """The latest training groups that have closed."""
    calls: list[Record]
    """The calls of the latest training episodes, oldest first."""
    head: Record | None
    """The group at the head, if it is open."""
    two_models: str | None
    """What came of it, if a recent episode asked for two model names."""
    held_out: list[HeldOut]
    """Against the evaluation before the latest, and then against the first."""
    history: dict[str, list[SettingValue]]
    """The values that each setting has had over `steps`."""
    pending: list[str]
    """The settings whose change the trainer has not taken up yet."""
    drift: float | None
    """How far the last `DRIFT_STEPS` steps have moved the logprobs of a fixed text, in nats a token."""


_GROUPS = """
    SELECT id, gathered, drop_reason, extract(epoch FROM finished_at - created_at)::float8 AS seconds,
           (SELECT avg(reward) FROM _episodes WHERE group_id = g.id AND state = 'scored') AS reward
    FROM _groups g WHERE split = 'train' AND finished_at IS NOT NULL ORDER BY finished_at DESC LIMIT :limit
"""
_CALLS = """
    SELECT c.* FROM (
        SELECT id FROM _episodes WHERE split = 'train' AND origin <> 'imported' AND num_calls > 0
        ORDER BY started_at DESC LIMIT :episodes
    ) e, LATERAL (
        SELECT id, created_at, parent_id, fork_reason, fork_detail, finish_reason, cardinality(completion_ids) AS tokens
        FROM _calls WHERE episode_id = e.id AND excluded IS NULL AND delivered ORDER BY created_at DESC LIMIT :each
    ) c ORDER BY created_at
"""
# While no process runs, the group's age is measured up to the last activity, so a stopped run shows no straggler.
_HEAD = """
    WITH behind AS (
        SELECT count(*) AS groups, max(finished_at) AS until FROM _groups WHERE position > :head AND state <> 'open'
    )
    SELECT id, task, behind.groups AS behind, episodes.*,
           extract(epoch FROM CASE WHEN :live THEN now() ELSE greatest(until, active) END - created_at)::float8 AS seconds
    FROM _groups g, behind, LATERAL (
        SELECT count(*) AS size, count(*) FILTER (WHERE state = 'open') AS open, max(active_at) AS active,
               min(id) FILTER (WHERE state = 'open') AS episode
        FROM _episodes WHERE group_id = g.id
    ) episodes
    WHERE position = :head AND state = 'open'
"""


_LATEST = f"""SELECT id, group_id FROM _episodes ORDER BY started_at DESC LIMIT {COPIED_EPISODES}"""
_COPIED = {
    "steps": "SELECT step, version, metrics::text, config::text, created_at::text FROM steps ORDER BY step DESC LIMIT 5000",
    "versions": "SELECT version, state, problem, created_at::text FROM versions ORDER BY version DESC LIMIT 5000",
    "changes": "SELECT setting, value, configured, reason, state, first_step, outcome FROM changes ORDER BY id",
    "groups": f"""
        SELECT id, position, left(task, 200) AS task, domain, split, state, step, drop_reason, version, created_at::text,
               finished_at::text
        FROM groups WHERE id IN (SELECT group_id FROM ({_LATEST}) e)""",
    "episodes": f"""
        SELECT id, group_id, left(task, 200) AS task, domain, split, state, reward, left(error, 500) AS error, num_calls,
               left(metadata::text, 1000) AS metadata, started_at::text, finished_at::text
        FROM episodes WHERE id IN (SELECT id FROM ({_LATEST}) e)""",
    "calls": f"""
        SELECT id, episode_id, parent_id, fork_reason, fork_detail::text, version, prompt_tokens,
               cardinality(completion_ids) AS sampled_tokens, finish_reason, advantage, excluded, seconds,
               left(reply::text, 500) AS reply, created_at::text, model
        FROM calls WHERE id IN (
            SELECT id FROM _calls WHERE episode_id = ANY(ARRAY(SELECT id FROM ({_LATEST}) e))
            ORDER BY created_at DESC LIMIT 20000
        )""",
}


class Diagnosis(Part):
    @retried
    async def evidence(self) -> Evidence:
        status = await Status(self._context).read()
        async with self._database.transaction() as tx:
            await tx.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            config = await tx.value("SELECT config FROM _steps ORDER BY step DESC LIMIT 1")
            rewards = await tx.one(
                "SELECT min(reward) AS worst, max(reward) AS best FROM _episodes WHERE state = 'scored'"
            )
            head = await tx.first(_HEAD, head=status["head"], live=bool(status["processes"]))
            return Evidence(
                status=status,
                config=self._settings.model_dump(mode="json", include={"train", "reward", "window"}) | (config or {}),
                first_steps=await _steps(tx, 1, FIRST_STEPS),
                steps=await _steps(tx, status["step"] - LAST_STEPS + 1, status["step"]),
                worst_reward=rewards.worst,
                best_reward=rewards.best,
                groups=await tx.records(_GROUPS, limit=GROUPS),
                calls=await tx.records(_CALLS, episodes=EPISODES, each=CALLS_PER_EPISODE),
                head=head._asdict() if head else None,
                two_models=await recent_two_models(tx),
                held_out=await _held_out(tx),
                history=await settings_history(tx, status["step"] - LAST_STEPS + 1),
                pending=await tx.column("SELECT setting FROM _changes WHERE state = 'pending'"),
                drift=await _drift(tx, status["step"]),
            )

    async def copy_views(self) -> dict[str, tuple[list[str], list[tuple[Any, ...]]]]:
        """The recent part of each public view, from one snapshot, as column names and rows of plain values."""
        copied = {}
        async with (
            self._database.session() as connection,
            connection.transaction(isolation="repeatable_read", readonly=True),
        ):
            for view, sql in _COPIED.items():
                statement = await connection.prepare(sql)
                names = [column.name for column in statement.get_attributes()]
                copied[view] = names, [tuple(row) for row in await statement.fetch()]
        return copied


async def _steps(tx: Transaction, first: int, last: int) -> list[Record]:
    rows = await tx.all(
        """SELECT step, metrics, extract(epoch FROM created_at - lag(created_at) OVER (ORDER BY step))::float8 AS interval
           FROM _steps WHERE step BETWEEN :first AND :last ORDER BY step""",
        first=first,
        last=last,
    )
    return [{**row.metrics, "step": row.step, "interval": row.interval} for row in rows]


async def _held_out(tx: Transaction) -> list[HeldOut]:
    steps = await evaluated_versions(tx)
    latest = await first_finished(tx, list(steps)[::-1])
    if latest is None:
        return []
    earlier = [version for version in steps if version < latest]
    after, found = await scores(tx, latest), []
    for old in dict.fromkeys([await first_finished(tx, earlier[::-1]), await first_finished(tx, earlier)]):
        if old is not None and (comparison := compare(await scores(tx, old), after, min_overlap=0.8)):
            found.append(HeldOut(old, latest, steps[latest], comparison))
    return found


async def _drift(tx: Transaction, last_step: int) -> float | None:
    """The trainer stores each version's logprobs of one text, by which an engine's weights are recognized."""
    probes = await tx.column(
        "SELECT probe -> 'logprobs' FROM _steps s JOIN _versions USING (version) WHERE s.step IN (:first, :last)",
        first=max(1, last_step - DRIFT_STEPS),
        last=last_step,
    )
    if len(probes) < 2 or not all(probes):
        return None
    return fmean(abs(one - other) for one, other in zip(*probes, strict=False))
