"""Stored episodes, groups and calls, read whole: for `show`, `export`, the dashboard and the launcher."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter

from ... import jsontext
from ..db import Part, Record, Transaction, transactional
from ..episodes import EPISODE_ID
from ..errors import NotFound
from ..window.lineage import in_lineage_order

_EPISODE = """e.id, e.group_id, e.task, e.domain, e.split, e.subject, e.state, e.error, e.num_calls, e.metadata,
              CASE WHEN e.state = 'scored' THEN e.reward END AS reward, e.started_at, e.finished_at"""
_TEXTS = ", c.new_messages::text, c.reply::text, c.tools::text, c.version_spans::text"
_CALL = """c.id, c.parent_id, c.base_id, c.base_tokens, c.base_messages, c.prompt_tokens, c.num_messages, c.version,
           c.model, c.finish_reason,
           CASE WHEN c.delivered THEN c.excluded ELSE coalesce(c.excluded, 'undelivered') END AS excluded, c.delivered,
           (SELECT advantage FROM _advantages WHERE call_id = c.id) AS advantage"""
_PREFETCHED_EPISODES = 200
_GROUPS_PER_PAGE = 1000


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A filter on episodes. A field that is None or empty matches all."""

    states: Sequence[str] = ()
    domains: Sequence[str] = ()
    tasks: Sequence[str] = ()
    split: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    min_version: int | None = None


class Records(Part):
    @transactional
    async def episode(self, tx: Transaction, any_id: str) -> Record | None:
        """Find an episode by its own id, or by the id of one of its calls."""
        return await find_episode(tx, any_id)

    @transactional
    async def group(self, tx: Transaction, group_id: str) -> Record | None:
        """A group with its episodes, the highest reward first."""
        return await find_group(tx, group_id)

    @transactional
    async def calls(self, tx: Transaction, episode_id: str, *, limit: int) -> list[Record]:
        """An episode's first calls, without their tokens. Each has only the messages that its base call lacks."""
        return [_with_json_parsed(call) for call in await read_calls(tx, episode_id, limit=limit, texts=True)]

    @transactional
    async def transcript(self, tx: Transaction, episode_id: str) -> str:
        return await tx.value("SELECT transcript(:id)", id=jsontext.storable(episode_id)) or ""

    @transactional
    async def sampled_tokens(self, tx: Transaction, call_id: str) -> Record:
        row = await tx.first(
            "SELECT completion_ids, logprobs, sampling FROM _calls WHERE id = :id", id=jsontext.storable(call_id)
        )
        if row is None:
            raise NotFound(f"there is no call {call_id!r}")
        return row._asdict()

    @transactional
    async def groups_of_run(self, tx: Transaction, run: str, after: int) -> list[Record]:
        """A page of a launcher run's training groups, past the position `after`. The launcher resumes from these."""
        return await tx.records(
            """SELECT id, position, domain, state, drop_reason, metadata, (
                   SELECT coalesce(jsonb_agg(jsonb_build_object('id', id, 'state', state, 'reward', reward)), '[]')
                   FROM _episodes WHERE group_id = g.id
               ) AS episodes, (
                   SELECT count(DISTINCT e.id) FROM _episodes e JOIN _rescores r ON r.episode_id = e.id
                   WHERE e.group_id = g.id
               ) AS rescored
               FROM _groups g WHERE position > :after AND metadata ->> 'run' = :run ORDER BY position LIMIT :limit""",
            run=jsontext.storable(run),
            after=after,
            limit=_GROUPS_PER_PAGE,
        )

    async def stream(self, selection: Selection, *, tokens: bool) -> AsyncGenerator[tuple[Record, list[Record]], None]:
        """Yield each selected episode that has calls, with its calls, oldest first. All come from one snapshot."""
        token_columns = ", c.new_ids, c.completion_ids, c.logprobs" if tokens else ""
        columns = _CALL + _TEXTS + token_columns
        async with self._database.session() as connection:
            await connection.execute("SET idle_in_transaction_session_timeout = 0")
            async with connection.transaction(isolation="repeatable_read", readonly=True):
                calls = await connection.prepare(
                    f"SELECT {columns} FROM _calls c WHERE c.episode_id = $1 ORDER BY c.created_at, c.id"
                )
                episodes = connection.cursor(
                    f"""SELECT {_EPISODE} FROM _episodes e
                        WHERE num_calls > 0 AND (cardinality($1::text[]) = 0 OR state = ANY($1))
                          AND (cardinality($2::text[]) = 0 OR domain = ANY($2))
                          AND (cardinality($3::text[]) = 0 OR task = ANY($3)) AND coalesce(split = $4, true)
                          AND ($5::float8 IS NULL OR state = 'scored' AND reward >= $5)
                          AND ($6::float8 IS NULL OR state = 'scored' AND reward <= $6)
                          AND ($7::int IS NULL OR (SELECT min(version) FROM _calls WHERE episode_id = e.id) >= $7)
                        ORDER BY started_at, id""",
                    [jsontext.storable(state) for state in selection.states],
                    [jsontext.storable(domain) for domain in selection.domains],
                    [jsontext.storable(task) for task in selection.tasks],
                    *(selection.split, selection.min_reward, selection.max_reward, selection.min_version),
                    prefetch=_PREFETCHED_EPISODES,
                )
                async for episode in episodes:
                    rows = await calls.fetch(episode["id"])
                    yield dict(episode), _in_order(_with_json_parsed(dict(row)) for row in rows)


async def find_episode(tx: Transaction, any_id: str) -> Record | None:
    row = await tx.first(f"SELECT {_EPISODE} FROM _episodes e WHERE id = {EPISODE_ID}", id=jsontext.storable(any_id))
    return row._asdict() if row else None


async def find_group(tx: Transaction, group_id: str) -> Record | None:
    group = await tx.first("SELECT * FROM groups WHERE id = :id", id=jsontext.storable(group_id))
    if group is None:
        return None
    episodes = await tx.records(
        f"SELECT {_EPISODE} FROM _episodes e WHERE group_id = :id ORDER BY reward DESC NULLS LAST, id", id=group.id
    )
    return {**group._asdict(), "episodes": episodes}


async def read_calls(tx: Transaction, episode_id: str, *, limit: int, texts: bool) -> list[Record]:
    """With `texts`, each has its messages, its reply, its tools and its version spans, as unparsed JSON."""
    calls = await tx.records(
        f"""SELECT {_CALL} {_TEXTS if texts else ""}, c.fork_reason, c.fork_detail, c.seconds, c.protocol,
                   cardinality(c.completion_ids) AS sampled_tokens,
                   (SELECT jsonb_object_agg(name, reward) FROM _rewards WHERE call_id = c.id) AS rewards
            FROM _calls c WHERE c.episode_id = :id ORDER BY c.created_at, c.id LIMIT :limit""",
        id=episode_id,
        limit=limit,
    )
    return _in_order(calls)


def _in_order(calls: Iterable[Record]) -> list[Record]:
    return in_lineage_order(calls, itemgetter("id", "base_id"))


def _with_json_parsed(call: Record) -> Record:
    names = ("new_messages", "reply", "tools", "version_spans")
    return call | {name: call[name] and jsontext.loads(call[name]) for name in names}
