"""The run's status, and what it is waiting for. No query here gets slower as the pool grows."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row

from ..db import Part, Record, Transaction, transactional
from ..experiment import at_step_limit
from ..processes import SILENT_SECONDS
from ..window import rules
from ..window.queue import count_unpublished, read_queue
from ..window.start import read_lineage
from .disk_space import disk_warnings
from .exclusions import count_recent, exclusion_warnings, recent_two_models

_RECENT_GROUPS = 30


class Status(Part):
    @transactional
    async def read(self, tx: Transaction) -> Record:
        await tx.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        queue = await read_queue(tx)
        facts = await tx.one(
            """SELECT model, (SELECT version FROM _versions WHERE state = 'live') AS version,
                      (SELECT max(version) FROM _versions) AS newest_version,
                      (SELECT coalesce(max(step), 0) FROM _steps) AS step,
                      (SELECT metrics FROM _steps ORDER BY step DESC LIMIT 1) AS metrics,
                      (SELECT count(*) FROM _groups WHERE split = 'train' AND state = 'claimed') AS claimed
               FROM _experiment"""
        )
        processes = await tx.all(
            """SELECT role, host, pid, report FROM _processes
               WHERE seen_at > now() - make_interval(secs => :silent) ORDER BY role, id""",
            silent=SILENT_SECONDS,
        )
        # Prefer the window that a running process reports: its settings may differ from the caller's.
        shape = {"capacity": self._settings.window.capacity, "fraction": self._settings.window.fraction}
        shape |= next((one.report["window"] for one in processes if "window" in one.report), {})
        width = rules.width(int(shape["capacity"]), shape["fraction"])
        lineage = await read_lineage(tx)
        excluded = await count_recent(tx)
        full_disk = self._database.full_disk()
        trainer: Record = next((one.report for one in processes if one.role == "trainer"), {})
        room = [full_disk] if full_disk else await disk_warnings(tx, self._settings, self._database.folder, trainer)
        return {
            "experiment": self._settings.experiment,
            "model": facts.model,
            "lineage": lineage,
            "version": facts.version,
            "newest_version": facts.newest_version,
            "step": facts.step,
            "head": queue.head,
            "waiting_for": f"room: {full_disk}"
            if full_disk
            else await _waiting_for(tx, queue, facts, processes, width, lineage),
            "window": {
                "capacity": shape["capacity"],
                "width": width,
                "next_position": queue.next_position,
                "open": len(queue.open),
                "finished": len(queue.finished),
                "claimed": facts.claimed,
            },
            "metrics": facts.metrics,
            "processes": [{"role": one.role, "host": one.host, "pid": one.pid, **one.report} for one in processes],
            "excluded": excluded,
            "warnings": [
                *room,
                *await _warnings(tx, processes),
                *exclusion_warnings(excluded, await recent_two_models(tx)),
            ],
        }


async def _waiting_for(
    tx: Transaction,
    queue: rules.Queue,
    facts: Row[Any],
    processes: Sequence[Row[Any]],
    width: int,
    lineage: Record | None,
) -> str:
    if lineage and not lineage["copied"] and not any(one.role == "trainer" for one in processes):
        why = lineage["problem"] or "none is running; start `forgeway trainer`"
        return f"a trainer to copy the weights of {lineage['init_from']}: {why}"
    if problem := next((one.report["problem"] for one in processes if one.report.get("problem")), None):
        return str(problem)
    if calls_wait := next((one.report["waiting_for"] for one in processes if one.report.get("waiting_for")), None):
        return str(calls_wait)
    if not any(one.role == "gateway" for one in processes):
        return "a gateway: none is running; start `forgeway up` or `forgeway gateway`"
    trainer = next((one.report for one in processes if one.role == "trainer"), None)
    if trainer is None:
        return "a trainer: none is running, or it has reached train.max_steps; start `forgeway trainer`"
    if trainer.get("doing"):
        return f"the trainer, which is {trainer['doing']}"
    if await at_step_limit(tx):
        return (
            f"a higher step limit: `forgeway run --max-steps` made step {facts.step} the last; "
            "start another run, or restart the trainer with another train.max_steps"
        )
    if not rules.may_step(await count_unpublished(tx)):
        newest = await tx.one("SELECT version, state, problem FROM _versions ORDER BY version DESC LIMIT 1")
        engines = [engine for one in processes for engine in one.report.get("engines", ())]
        steps = [f"it waits for {engine['waiting_for']}" for engine in engines if engine.get("waiting_for")]
        return f"version {newest.version} to go live: {newest.problem or next(iter(steps), f'it is {newest.state}')}"
    if rules.next_claim(queue, width) is not None:
        return "the trainer to take a batch"
    if not queue.open:
        if facts.claimed:
            return f"more groups: the batch has {facts.claimed}, and is trained short after train.flush_seconds"
        if await tx.value("SELECT EXISTS (SELECT FROM _episodes WHERE gather_key IS NOT NULL)"):
            return "more scored episodes of the same task: window.group_size of them, or window.gather_seconds, make a group"
        return "scored episodes: no group is open; open one, or score the episodes of your agents"
    head = await tx.one(
        """SELECT g.id, g.task, count(*) FILTER (WHERE e.state = 'open') AS open, count(*) AS size,
                  extract(epoch FROM now() - max(e.active_at))::float8 AS quiet
           FROM _groups g LEFT JOIN _episodes e ON e.group_id = g.id WHERE g.position = :head GROUP BY g.id""",
        head=queue.head,
    )
    return (
        f"the group at the head ({head.id}, task {head.task!r}): {head.open} of {head.size} episodes are open, "
        f"last active {head.quiet or 0:.0f} s ago"
    )


async def _warnings(tx: Transaction, processes: Sequence[Row[Any]]) -> list[str]:
    warnings = list(dict.fromkeys(text for one in processes for text in one.report.get("warnings", ())))
    dropped = await tx.one(
        """SELECT count(*) FILTER (WHERE drop_reason = 'no_signal') AS no_signal,
                  count(*) FILTER (WHERE drop_reason = 'too_few' AND gathered) AS single,
                  count(*) FILTER (WHERE drop_reason = 'too_few' AND NOT gathered) AS too_few
           FROM (SELECT * FROM _groups WHERE split = 'train' AND state = 'dropped' AND counted_step IS NULL
                 ORDER BY finished_at DESC LIMIT :limit) recent""",
        limit=_RECENT_GROUPS,
    )
    if dropped.no_signal >= 8:
        warnings.append(
            f"{dropped.no_signal} of the latest groups had equal rewards in all their episodes, so there is nothing "
            "to learn from them; use easier or harder tasks, partial rewards or larger groups"
        )
    if dropped.single:
        warnings.append(
            f"{dropped.single} of the latest groups stayed single, so their episode had nothing to be compared with; "
            'name the `task` when you score, run each task several times, or set reward.baseline = "domain"'
        )
    if dropped.too_few >= 3:
        warnings.append(
            f"{dropped.too_few} of the latest groups had fewer than two scored episodes with a call to train on; "
            "see episodes.error and calls.excluded"
        )
    return warnings
