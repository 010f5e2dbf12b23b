"""The dashboard's queries. None reads more groups, episodes or calls as the pool grows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ... import jsontext
from ..db import Part, Record, Transaction, transactional
from ..episodes import EPISODE_ID
from ..errors import NotFound
from ..experiment import enter_experiment, list_experiments
from .evaluations import IS_EVALUATION, evaluated_versions, summarize
from .records import find_episode, find_group, read_calls
from .step_settings import SettingValue, settings_history

MAX_STEPS = 300
MAX_EVALUATIONS = 40
MAX_POSITIONS = 256
MAX_VERSIONS = 8
PAGE = 50

Sort = Literal["newest", "oldest", "worst", "best"]


@dataclass(frozen=True, kw_only=True)
class Search:
    """A filter on episodes, with an order and a page. A field that is None matches all."""

    state: Literal["open", "scored", "failed", "expired"] | None = None
    split: Literal["train", "eval"] | None = None
    domain: str | None = None
    task: str | None = None
    step: int | None = None
    version: int | None = None
    forked: bool | None = None
    sort: Sort = "newest"
    after: str | None = None
    """The id of the previous page's last episode."""


class CallTexts(NamedTuple):
    """A call's JSON, unparsed: it may be megabytes, so the caller chooses the thread that parses it."""

    new_messages: str
    reply: str
    tools: str | None


class EpisodePage(NamedTuple):
    episode: Record
    calls: list[Record]
    """Without their messages, which `Dashboard.texts` reads."""
    group: Record | None
    config: Record
    """The settings of the step that trained on the episode; empty if none has."""
    speed: float | None
    """The speed reward before weighting, if the group had one."""


_FILTERS = {
    "domain": "hashtext(e.domain) = hashtext(:domain) AND e.domain = :domain",
    "task": "hashtext(e.task) = hashtext(:task) AND e.task = :task",
    "step": "e.group_id = ANY(ARRAY(SELECT id FROM _groups WHERE counted_step = :step))",
    "version": f"e.group_id = ANY(ARRAY(SELECT id FROM _groups WHERE {IS_EVALUATION} AND version = :version))",
    "state": "e.state = :state",
    "split": "e.split = :split",
}
_FORKED = "EXISTS (SELECT FROM _calls c WHERE c.episode_id = e.id AND c.fork_reason IS NOT NULL)"


class Dashboard(Part):
    @transactional
    async def episodes(self, tx: Transaction, search: Search) -> Record:
        """One page of `episodes`, and whether `more` follow. Sorting by reward leaves out those that have none."""
        values = {name: getattr(search, name) for name in (*_FILTERS, "after") if getattr(search, name) is not None}
        values = {name: jsontext.storable(value) if isinstance(value, str) else value for name, value in values.items()}
        conditions = [condition for name, condition in _FILTERS.items() if name in values]
        key = "reward" if search.sort in ("worst", "best") else "started_at"
        direction, beyond = ("ASC", ">") if search.sort in ("worst", "oldest") else ("DESC", "<")
        if key == "reward":
            conditions.append("e.state = 'scored'")
        if search.forked:
            conditions.append(_FORKED)
        if search.after is not None:
            conditions.append(f"(e.{key}, e.id) {beyond} ((SELECT {key} FROM _episodes WHERE id = :after), :after)")
        # The best index depends on the values, and a generic plan could not use the partial indexes.
        await tx.run("SET LOCAL plan_cache_mode = force_custom_plan")
        found = await tx.records(
            f"""SELECT id, group_id, left(task, 200) AS task, domain, split, state, num_calls, left(error, 200) AS error,
                       CASE WHEN state = 'scored' THEN reward END AS reward, started_at, finished_at,
                       (SELECT count(*) FROM _calls c WHERE c.episode_id = e.id AND c.fork_reason IS NOT NULL) AS forks,
                       (SELECT counted_step FROM _groups WHERE id = e.group_id) AS step,
                       metadata @> '{{"dry_run": true}}' AS dry_run
                FROM (
                    SELECT * FROM _episodes e WHERE {" AND ".join(conditions) or "true"}
                    ORDER BY e.{key} {direction}, e.id {direction} LIMIT {PAGE + 1}
                ) e
                ORDER BY e.{key} {direction}, e.id {direction}""",
            **values,
        )
        return {"episodes": found[:PAGE], "more": len(found) > PAGE}

    @transactional
    async def curves(self, tx: Transaction, experiment: str | None = None) -> Record:
        """The steps and evaluations of this or another experiment. A long run is sampled evenly, from first to last."""
        await enter_experiment(tx, experiment)
        last = await tx.value("SELECT coalesce(max(step), 0) FROM _steps")
        steps = await tx.all(
            "SELECT step, metrics FROM _steps WHERE step = ANY(:steps) ORDER BY step",
            steps=_evenly_spaced(range(1, last + 1), MAX_STEPS),
        )
        return {"steps": [{"step": row.step, **row.metrics} for row in steps], "evaluations": await _evaluations(tx)}

    @transactional
    async def settings(self, tx: Transaction, experiment: str | None = None) -> dict[str, list[SettingValue]]:
        await enter_experiment(tx, experiment)
        return await settings_history(tx)

    @transactional
    async def evaluations(self, tx: Transaction) -> list[Record]:
        return await _evaluations(tx)

    @transactional
    async def experiments(self, tx: Transaction) -> list[str]:
        return await list_experiments(tx)

    @transactional
    async def window(self, tx: Transaction, head: int) -> list[Record]:
        return await tx.records(
            """SELECT id, position, left(task, 200) AS task, state, drop_reason, episodes.*
               FROM _groups g, LATERAL (
                   SELECT count(*) AS size, count(*) FILTER (WHERE state = 'open') AS open
                   FROM _episodes WHERE group_id = g.id
               ) episodes
               WHERE position >= :head AND position < :past ORDER BY position""",
            head=head,
            past=head + MAX_POSITIONS,
        )

    @transactional
    async def versions(self, tx: Transaction) -> list[Record]:
        """The newest versions, and the live one."""
        return await tx.records(
            """SELECT version, step, state, problem, created_at FROM _versions
               WHERE version > (SELECT max(version) FROM _versions) - :limit OR state = 'live' ORDER BY version DESC""",
            limit=MAX_VERSIONS,
        )

    @transactional
    async def episode(self, tx: Transaction, any_id: str, *, max_calls: int) -> EpisodePage:
        """It is read from one snapshot, so a score, a step or an erasure shows in all of its parts or in none."""
        await tx.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        episode = await find_episode(tx, any_id)
        if episode is None:
            raise NotFound(f"there is no episode or call {any_id!r}; it may have been erased")
        group = await find_group(tx, episode["group_id"]) if episode["group_id"] else None
        return EpisodePage(
            episode=episode,
            calls=await read_calls(tx, episode["id"], limit=max_calls, texts=False),
            group=group,
            config=await tx.value("SELECT config FROM _steps WHERE step = :step", step=group and group["step"]) or {},
            speed=await tx.value("SELECT speed FROM _episodes WHERE id = :id", id=episode["id"]),
        )

    @transactional
    async def texts(self, tx: Transaction, call_ids: Sequence[str]) -> list[CallTexts]:
        """In the order of `call_ids`."""
        ids = [jsontext.storable(call_id) for call_id in call_ids]
        rows = await tx.all(
            "SELECT id, new_messages::text, reply::text, tools::text FROM _calls WHERE id = ANY(:ids)", ids=ids
        )
        found = {row.id: CallTexts(row.new_messages, row.reply, row.tools) for row in rows}
        if missing := [call_id for call_id in ids if call_id not in found]:
            raise NotFound(f"there is no call {missing[0]!r}; it may have been erased")
        return [found[call_id] for call_id in ids]

    @transactional
    async def progress(self, tx: Transaction, any_id: str) -> list[Record]:
        """What can still change about a group's episodes, or about one episode. `any_id` may be that of a call."""
        return await tx.records(
            f"""SELECT state, reward, num_calls, (SELECT state FROM _groups WHERE id = e.group_id) AS group_state
                FROM _episodes e WHERE id = {EPISODE_ID} OR group_id = :id ORDER BY id""",
            id=jsontext.storable(any_id),
        )


async def _evaluations(tx: Transaction) -> list[Record]:
    versions = list(await evaluated_versions(tx))
    return await summarize(tx, [versions[at] for at in _evenly_spaced(range(len(versions)), MAX_EVALUATIONS)])


def _evenly_spaced(items: range, limit: int) -> list[int]:
    if len(items) <= limit:
        return list(items)
    return [items[at * (len(items) - 1) // (limit - 1)] for at in range(limit)]
