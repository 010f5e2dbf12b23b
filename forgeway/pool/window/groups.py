"""Loading, closing and dropping groups. Every function runs in its caller's transaction."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from ... import jsontext
from ...advantages import drop_reason, speeds
from ...settings import RewardSettings, Settings
from ...types import Call, Episode, Group, Routes
from ..db import Transaction
from .lineage import in_lineage_order

_CALLS = """
    SELECT c.id, c.episode_id, c.base_id, c.base_tokens, c.version, c.finish_reason, {tokens},
           coalesce((c.sampling ->> 'temperature')::float8, 1) AS temperature,
           CASE WHEN c.delivered THEN c.excluded ELSE 'undelivered' END AS excluded,
           (SELECT jsonb_object_agg(name, reward) FROM _rewards WHERE call_id = c.id) AS rewards
    FROM _calls c
    WHERE c.episode_id = ANY(:episodes) AND (c.excluded IS DISTINCT FROM 'upstream' OR c.model = ANY(:upstreams))
    ORDER BY c.created_at, c.id
"""
# An episode's duration leaves out the time that its calls were queued in the gateway. Overlapping waits count once.
_EPISODES = """
    SELECT e.id, e.reward, greatest(extract(epoch FROM e.finished_at - calls.started - (
        SELECT coalesce(sum(upper(wait) - lower(wait)), '0') FROM unnest(calls.waits) AS wait
    )), 0)::float8 AS seconds
    FROM _episodes e, LATERAL (
        SELECT min(created_at) AS started,
               range_agg(tstzrange(created_at, created_at + make_interval(secs => queued_seconds))) AS waits
        FROM _calls WHERE episode_id = e.id
    ) calls
    WHERE e.id = ANY(:episodes) AND e.state = 'scored' ORDER BY e.id
"""
_ROUTES = "SELECT call_id, start, stop, npy FROM _routes WHERE episode_id = ANY(:episodes) AND npy IS NOT NULL"
_TOKENS = "c.new_ids, c.completion_ids, c.logprobs, (SELECT json_schema FROM _schemas WHERE call_id = c.id)"
_NO_TOKENS = "'{}'::int[] AS new_ids, '{}'::int[] AS completion_ids, '{}'::real[] AS logprobs"


async def load_episodes(
    tx: Transaction,
    episode_ids: Sequence[str],
    *,
    tokens: bool = True,
    routes: bool = False,
    upstreams: Sequence[str] = (),
) -> dict[str, Episode]:
    """The scored ones among these episodes, in the order of their ids. Each call holds only its new tokens.

    The calls of upstreams are left out, except those of the ones that are named.
    """
    calls: dict[str, list[Call]] = defaultdict(list)
    sql = _CALLS.format(tokens=_TOKENS if tokens else _NO_TOKENS)
    rows = await tx.all(sql, episodes=episode_ids, upstreams=list(upstreams))
    routed = await tx.all(_ROUTES, episodes=episode_ids) if routes else []
    routes_of = {row.call_id: Routes(row.start, row.stop, row.npy) for row in routed}
    for row in in_lineage_order(rows, attrgetter("id", "base_id")):
        fields = {**row._asdict(), "rewards": row.rewards or {}, "routes": routes_of.get(row.id)}
        calls[fields.pop("episode_id")].append(Call(**fields))
    episodes = await tx.all(_EPISODES, episodes=episode_ids)
    return {row.id: Episode(**row._asdict(), calls=calls[row.id]) for row in episodes}


async def load_group(tx: Transaction, group_id: str, *, tokens: bool = True) -> Group:
    row = await tx.one(
        """SELECT coalesce(position, -1) AS position, task, domain,
                  ARRAY(SELECT id FROM _episodes WHERE group_id = :id) AS members
           FROM _groups WHERE id = :id""",
        id=group_id,
    )
    episodes = await load_episodes(tx, row.members, tokens=tokens, routes=tokens)
    return Group(id=group_id, position=row.position, task=row.task, domain=row.domain, episodes=[*episodes.values()])


async def close_if_done(tx: Transaction, group_id: str, settings: Settings) -> None:
    """Finish or drop an open group that has no open episode left. The caller holds the group's row lock."""
    split = await tx.value(
        """SELECT split FROM _groups WHERE id = :id AND state = 'open'
           AND NOT EXISTS (SELECT FROM _episodes WHERE group_id = :id AND state = 'open')""",
        id=group_id,
    )
    if split is None:
        return
    reason = None
    if split == "train":
        group = await load_group(tx, group_id, tokens=False)
        reason = drop_reason(group, settings.reward, distills=settings.distills)
        await store_speeds(tx, group, settings.reward)
    await tx.run(
        "UPDATE _groups SET state = :state, drop_reason = :reason, finished_at = now() WHERE id = :id",
        id=group_id,
        state="dropped" if reason else "finished",
        reason=reason,
    )


async def store_speeds(tx: Transaction, group: Group, reward: RewardSettings) -> None:
    if reward.of_domain(group.domain).speed_weight:
        await tx.run(
            "UPDATE _episodes SET speed = (CAST(:speeds AS jsonb) ->> id)::float8 WHERE group_id = :id",
            id=group.id,
            speeds=jsontext.jsonb(speeds(group, reward)),
        )


async def drop_group(tx: Transaction, group_id: str, reason: str) -> None:
    await tx.run(
        """UPDATE _groups SET state = 'dropped', drop_reason = :reason, finished_at = coalesce(finished_at, now())
           WHERE id = :id AND state IN ('open', 'finished', 'claimed')""",
        id=group_id,
        reason=reason,
    )
