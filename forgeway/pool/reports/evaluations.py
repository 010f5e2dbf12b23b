"""What the evaluations of each version scored: for the dashboard, the trackers, `diagnose` and live tuning.

Invariants:
- A dry run is opened in the evaluation split, but it is no evaluation and counts nowhere here.
- An evaluation is finished once no episode of it is open, and it has every task that its launcher planned.
"""

from collections.abc import Sequence

from ..db import Record, Transaction

IS_EVALUATION = """split = 'eval' AND NOT metadata @> '{"dry_run": true}'"""
"""A condition on a row of `_groups`."""

# One index lookup for each version that has been evaluated, however many groups each has.
_VERSIONS = f"""
    WITH RECURSIVE evaluated AS (
        SELECT min(version) AS version FROM _groups WHERE {IS_EVALUATION}
        UNION ALL
        SELECT (SELECT min(version) FROM _groups WHERE {IS_EVALUATION} AND version > evaluated.version)
        FROM evaluated WHERE version IS NOT NULL
    )
    SELECT version, step FROM evaluated JOIN _versions USING (version) ORDER BY version
"""
_SUMMARIES = f"""
    SELECT version, step, sum(total) / nullif(sum(scored), 0) AS reward, sum(scored)::int AS episodes,
           sum(open)::int AS open, sum(tasks)::int AS tasks, max(planned)::float8 AS planned_tasks,
           jsonb_object_agg(domain, total / scored) FILTER (WHERE scored > 0) AS reward_by_domain
    FROM _versions v, LATERAL (
        SELECT domain, sum(total) AS total, sum(scored) AS scored, sum(open) AS open, count(DISTINCT task) AS tasks,
               max(CASE WHEN jsonb_typeof(metadata -> 'planned_tasks') = 'number'
                        THEN (metadata -> 'planned_tasks')::numeric END) AS planned
        FROM _groups g, LATERAL (
            SELECT sum(reward) FILTER (WHERE state = 'scored') AS total,
                   count(*) FILTER (WHERE state = 'scored') AS scored, count(*) FILTER (WHERE state = 'open') AS open
            FROM _episodes WHERE group_id = g.id
        ) episodes
        WHERE {IS_EVALUATION} AND g.version = v.version GROUP BY domain
    ) domains
    WHERE version = ANY(:versions) GROUP BY version, step HAVING sum(scored) > 0 ORDER BY version
"""


async def evaluated_versions(tx: Transaction) -> dict[int, int]:
    """The step of each version that has an evaluation, finished or not. The oldest comes first."""
    return {row.version: row.step for row in await tx.all(_VERSIONS)}


async def summarize(tx: Transaction, versions: Sequence[int]) -> list[Record]:
    """The mean reward of each of these versions that has a score, and how far its evaluation has come."""
    return [
        {**one, "finished": one["open"] == 0 and one["tasks"] >= (one["planned_tasks"] or 0)}
        for one in await tx.records(_SUMMARIES, versions=list(versions))
    ]


async def first_finished(tx: Transaction, versions: Sequence[int]) -> int | None:
    """The first of these versions whose evaluation has finished with at least one score."""
    for version in versions:
        if any(one["finished"] for one in await summarize(tx, [version])):
            return version
    return None


async def scores(tx: Transaction, version: int) -> dict[tuple[str, str], float]:
    """The mean reward of each task, by its domain and name."""
    rows = await tx.all(
        f"""SELECT g.domain, g.task, avg(e.reward) AS reward
            FROM (SELECT * FROM _groups WHERE {IS_EVALUATION} AND version = :version) g
            JOIN _episodes e ON e.group_id = g.id AND e.state = 'scored' GROUP BY 1, 2""",
        version=version,
    )
    return {(row.domain, row.task): row.reward for row in rows}
