"""Storing and finding calls. This is the gateway's hot path: one read before a call, and one write after it.

- A call stores only the tokens and messages that its base, an earlier call of the same episode, does not hold.
- Under the default `gateway.trained_models`, once an episode has asked for `policy`, its calls under other names are
  excluded as `other_model`, whether they came before or after. The statement that stores a call sees to both.
- An upstream's call is counted in its episode, but is never its `last_call_id` nor one of the names that it asked for.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import asyncpg

from .. import jsontext
from ..types import PINNED_PREFIX, POLICY, Routes, VersionSpan
from .db import Part, retried
from .errors import NotFound


class EpisodeState(NamedTuple):
    state: str
    origin: str
    owner: bytes | None
    split: str
    group_id: str | None
    pinned_version: int | None
    position: int | None
    calls_left: int | None
    last_call_id: str | None
    only_policy: bool
    """Whether it has asked for `policy`, so that its calls under other names are not trained on."""


class EarlierCall(NamedTuple):
    """A stored call whose reply a new request may repeat in its history."""

    id: str
    episode_id: str
    num_messages: int
    tools_digest: bytes
    reply: str
    """JSON of the message in chat format."""
    overhang: str | None
    reply_tokens: int
    """How many tokens the reply has: those with which the template opens it, and the sampled ones."""
    delivered: bool
    child_id: str | None
    """A delivered call that extends it."""
    template_kwargs: str | None = None
    """JSON of the chat template's variables that its request set."""
    is_upstream: bool = False


class StoredConversation(NamedTuple):
    episode_id: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    reply: dict[str, Any]
    instructed: bool


class NewEpisode(NamedTuple):
    origin: str
    task: str
    owner: bytes | None = None


class NewOpenReply(NamedTuple):
    """The digests by which the next call of an inferred episode finds this one, and how long it may take to come."""

    conversation: bytes
    reply_digest: bytes
    tokens_digest: bytes
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class NewCall:
    """A row of `_calls`. The migration that creates the table explains each column."""

    id: str
    episode_id: str
    protocol: str
    model: str | None = None
    version: int = 0
    version_spans: Sequence[VersionSpan] = ()
    parent_id: str | None = None
    base_id: str | None = None
    base_tokens: int = 0
    base_messages: int = 0
    fork_reason: str | None = None
    fork_detail: dict[str, Any] | None = None
    subject: str | None = None
    history: bytes
    tools_digest: bytes
    instructed: bool = False
    tools: Sequence[dict[str, Any]] | None
    new_messages: Sequence[dict[str, Any]]
    new_ids: Sequence[int]
    opener_tokens: int = 0
    sampling: dict[str, Any] = field(default_factory=dict)
    completion_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    reply: dict[str, Any] = field(default_factory=dict)
    overhang: str = ""
    finish_reason: str = "abort"
    excluded: str | None = None
    delivered: bool = True
    seconds: float = 0.0
    queued_seconds: float = 0.0
    rewards: dict[str, float] = field(default_factory=dict)
    json_schema: str | None = None
    routes: Routes | None = None


EARLIER_CALL_COLUMNS = """
    c.id, c.episode_id, c.num_messages, c.tools_digest, c.reply, c.overhang,
    c.opener_tokens + cardinality(c.completion_ids), c.delivered,
    (SELECT child.id FROM _calls child WHERE child.parent_id = c.id AND child.delivered LIMIT 1),
    c.sampling ->> 'chat_template_kwargs' AS template_kwargs, coalesce(c.excluded = 'upstream', false) AS is_upstream
"""
_BEGIN = f"""
    SELECT $3::int, e.state, e.origin, e.owner, e.split, e.group_id, g.version, g.position, e.calls_left,
           e.last_call_id, e.calls_before_policy IS NOT NULL, {EARLIER_CALL_COLUMNS}
    FROM _episodes e LEFT JOIN _groups g ON g.id = e.group_id
    LEFT JOIN _calls c ON c.episode_id = $1 AND c.history = $2
    WHERE e.id = $1
"""
# $32 is the call's model name unless it is pinned or an upstream's, and $33 is whether that name makes the others
# `other_model`.
_COUNT_CALL = """
    num_calls = e.num_calls + 1, active_at = now(),
    last_call_id = CASE WHEN $5::text = 'upstream' THEN e.last_call_id ELSE $1::text END,
    first_model = coalesce(e.first_model, $32::text),
    second_model = coalesce(e.second_model, CASE WHEN $32::text <> e.first_model THEN $32::text END),
    calls_before_policy = coalesce(e.calls_before_policy, CASE WHEN $33::boolean AND e.state = 'open' THEN e.num_calls END)
"""
# The function runs once at most: for an episode's first call of `policy`, if other calls came before it.
_RETURN_EPISODE = """
    RETURNING state, calls_before_policy IS NOT NULL AS only_policy,
        CASE WHEN calls_before_policy > 0 AND calls_before_policy = num_calls - 1 THEN _exclude_other_models(id) END
"""
# Require the base call ($10) to exist: the episode may have been erased, and another started under the same name.
_UPDATE_EPISODE = f"""
    UPDATE _episodes e SET {_COUNT_CALL}, subject = coalesce(subject, $3)
    WHERE id = $2 AND ($10::text IS NULL OR EXISTS (SELECT FROM _calls WHERE id = $10)) {_RETURN_EPISODE}
"""
_UPSERT_EPISODE = f"""
    INSERT INTO _episodes AS e (
        id, origin, task, owner, subject, num_calls, last_call_id, started_at, first_model, calls_before_policy
    ) VALUES (
        $2, $35, $36, $37, $3, 1, CASE WHEN $5::text IS DISTINCT FROM 'upstream' THEN $1::text END,
        now() - make_interval(secs => $4::real), $32::text, CASE WHEN $33::boolean THEN 0 END
    ) ON CONFLICT (id) DO UPDATE SET {_COUNT_CALL} {_RETURN_EPISODE}
"""
# The start time comes from Postgres' clock, which all gateways share. Even if that steps back, a call follows its base.
_STORE = """
    WITH episode AS ({episode}) {more}
    INSERT INTO _calls (
        id, episode_id, subject, seconds, created_at, excluded, queued_seconds, protocol, version, parent_id, base_id,
        base_tokens, base_messages, prompt_tokens, num_messages, fork_reason, fork_detail, history, tools_digest,
        instructed, tools, new_messages, new_ids, opener_tokens, sampling, completion_ids, logprobs, reply, overhang,
        finish_reason, delivered, model, version_spans
    )
    SELECT $1, $2, $3, $4::real, greatest(
               now() - make_interval(secs => $4::real),
               (SELECT created_at + interval '1 microsecond' FROM _calls WHERE id = $10)
           ),
           CASE WHEN $5::text = 'upstream' THEN $5
                WHEN state <> 'open' THEN 'late'
                WHEN only_policy AND $32 <> 'policy' AND $5::text IS DISTINCT FROM 'engine_error' THEN 'other_model'
                ELSE $5 END,
           $6, $7, $8, $9, $10, $11, $12, $30, $13, $14, $15, $16, $17, $18, $19::json, $21,
           $20::text::int[], $22, $23, $24::text::int[], $25, $26, $27, $28, $29, $31, $34
    FROM episode RETURNING ${index}::int
"""
_ADD_REWARDS = """, rewards AS (
    INSERT INTO _rewards SELECT $1, name, reward FROM episode, unnest(${}::text[], ${}::float8[]) AS r(name, reward)
)"""
_ADD_SCHEMA = """, json_schema AS (
    INSERT INTO _schemas SELECT $1, ${}::text FROM episode
)"""
# A late call must not add any: a step that is taken again after a crash has to find the same routes.
_ADD_ROUTES = """, routes AS (
    INSERT INTO _routes SELECT $1, $2, ${}::int, ${}::int, ${}::bytea FROM episode WHERE state = 'open'
)"""
# A delivered reply ($29) replaces its episode's open replies. An undelivered one releases them for the client's retry.
_ADD_OPEN_REPLY = """, replaced AS (
    DELETE FROM _tips USING episode WHERE episode_id = $2 AND $29
), released AS (
    UPDATE _tips SET claimed_until = '-infinity' FROM episode WHERE episode_id = $2 AND NOT $29
), added AS (
    INSERT INTO _tips (call_id, episode_id, conversation, reply_digest, tokens_digest, expires_at)
    SELECT $1, $2, ${}, ${}, ${}, now() + make_interval(secs => ${}) FROM episode
)"""


class Calls(Part):
    @retried
    async def begin(self, episode_id: str, history: bytes | None) -> tuple[EpisodeState | None, list[EarlierCall]]:
        """The episode, and those of its calls that had this history."""
        rows = await self._database.fetch_batched(_BEGIN, episode_id, history)
        if not rows:
            return None, []
        width = len(EpisodeState._fields)
        return EpisodeState(*rows[0][:width]), [EarlierCall(*row[width:]) for row in rows if row[width] is not None]

    @retried
    async def with_histories(self, episode_id: str, histories: Sequence[bytes]) -> list[EarlierCall]:
        rows = await self._database.fetch(
            f"SELECT {EARLIER_CALL_COLUMNS} FROM _calls c WHERE c.episode_id = $1 AND c.history = ANY($2)",
            episode_id,
            histories,
        )
        return [EarlierCall(*row) for row in rows]

    @retried
    async def replies(self, call_ids: Collection[str], episode_id: str | None, owner: bytes) -> dict[str, str]:
        """The JSON of the replies, by call id, of those calls that are the episode's or, if it is None, the owner's."""
        rows = await self._database.fetch(
            """SELECT c.id, c.reply FROM _calls c JOIN _episodes e ON e.id = c.episode_id
               WHERE c.id = ANY($1) AND (e.id = $2 OR $2 IS NULL AND e.owner = $3)""",
            list(call_ids),
            episode_id,
            owner,
        )
        return {row["id"]: row["reply"] for row in rows}

    async def spend(self, episode_id: str, calls: int = 1) -> bool:
        """Take one call from the episode's budget, or refund one with -1. It is not safe to repeat, so never retried."""
        sql = "UPDATE _episodes SET calls_left = calls_left - $2 WHERE id = $1 AND calls_left >= $2 RETURNING true"
        return bool(await self._database.fetch(sql, episode_id, calls))

    @retried
    async def store(
        self, call: NewCall, *, episode: NewEpisode | None = None, open_reply: NewOpenReply | None = None
    ) -> None:
        """Commit a call, and its episode if that may be new. Repeating it after a lost connection stores it once."""
        values = [*_values(call), self.is_policy(call.model), _spans_json(call), *(episode or ())]
        rewards = (list(call.rewards), list(call.rewards.values())) if call.rewards else None
        routes = call.routes and (call.routes.start, call.routes.stop, call.routes.npy)
        schema = (call.json_schema,) if call.json_schema else None
        clauses = {_ADD_REWARDS: rewards, _ADD_SCHEMA: schema, _ADD_ROUTES: routes, _ADD_OPEN_REPLY: open_reply}
        # Each optional clause numbers its parameters from the end of those before it.
        more = ""
        for clause, parameters in clauses.items():
            if parameters:
                first = len(values) + 1
                more += clause.format(*range(first, first + len(parameters)))
                values += parameters
        sql = _STORE.format(episode=_UPSERT_EPISODE if episode else _UPDATE_EPISODE, more=more, index=len(values) + 1)
        try:
            stored = await self._database.fetch_batched(sql, *values)
        except asyncpg.UniqueViolationError:  # an earlier attempt did commit
            return
        if not stored:
            raise NotFound(f"episode {call.episode_id} was erased")

    def is_policy(self, model: str | None) -> bool:
        """Whether a call under this name shows that the other names in its episode are not the agent's."""
        return model == POLICY and self._settings.gateway.trained_models == ["*"]

    @retried
    async def exclude_other_models(self, episode_id: str) -> None:
        """Do what storing a call of `policy` does to the episode's other calls, for one that is not stored."""
        await self._database.fetch(
            """UPDATE _episodes SET calls_before_policy = num_calls, first_model = coalesce(first_model, $2),
                   second_model = coalesce(second_model, CASE WHEN first_model <> $2 THEN $2 END)
               WHERE id = $1 AND state = 'open' AND calls_before_policy IS NULL RETURNING _exclude_other_models(id)""",
            episode_id,
            POLICY,
        )

    @retried
    async def add_episode(self, episode_id: str, episode: NewEpisode) -> None:
        """Store an episode whose first call failed, so that its scorer finds it."""
        sql = "INSERT INTO _episodes (id, origin, task, owner) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING"
        await self._database.fetch(sql, episode_id, *episode)

    @retried
    async def set_delivered(self, call_id: str, delivered: bool) -> None:
        await self._database.fetch("UPDATE _calls SET delivered = $2 WHERE id = $1", call_id, delivered)

    @retried
    async def tokens(self, call_id: str) -> list[int]:
        """The token ids of a call's prompt and reply."""
        rows = await self._database.fetch("SELECT prompt_ids(id) || completion_ids FROM _calls WHERE id = $1", call_id)
        if not rows:
            raise NotFound(f"call {call_id} was erased")
        return list(rows[0][0])

    @retried
    async def providers_id(self, call_id: str, upstream: str) -> str | None:
        """The id that the provider gave the call's reply, if the call was this upstream's."""
        sql = "SELECT sampling #>> '{upstream,id}' FROM _calls WHERE id = $1 AND model = $2"
        rows = await self._database.fetch(sql, call_id, upstream)
        return rows[0][0] if rows else None

    @retried
    async def conversation(self, call_id: str) -> StoredConversation | None:
        """A call's request and reply exactly as they were, including NUL characters and lone surrogates."""
        rows = await self._database.fetch(
            """SELECT line.messages, c.new_messages, c.tools, c.reply, c.episode_id, c.instructed
               FROM _lineage($1) line, LATERAL (SELECT * FROM _calls WHERE id = line.id LIMIT 1) c ORDER BY depth DESC""",
            jsontext.storable(call_id),
        )
        if not rows:
            return None
        messages = [message for row in rows for message in jsontext.loads(row["new_messages"])[: row["messages"]]]
        tools = next(row["tools"] for row in reversed(rows) if row["tools"] is not None)
        last = rows[-1]
        return StoredConversation(
            last["episode_id"], messages, jsontext.loads(tools), jsontext.loads(last["reply"]), last["instructed"]
        )


def _values(call: NewCall) -> list[Any]:
    """The parameters $1 to $32 of `_STORE`."""
    model = call.model and jsontext.storable(call.model)
    return [
        call.id,
        call.episode_id,
        call.subject and jsontext.storable(call.subject),
        call.seconds,
        call.excluded,
        call.queued_seconds,
        call.protocol,
        call.version,
        call.parent_id,
        call.base_id,
        call.base_tokens,
        call.base_messages,
        call.base_messages + len(call.new_messages),
        call.fork_reason,
        jsontext.jsonb(call.fork_detail) if call.fork_detail else None,
        call.history,
        call.tools_digest,
        call.instructed,
        None if call.tools is None else jsontext.dumps(call.tools).decode(),
        _int_array(call.new_ids),
        jsontext.dumps(call.new_messages).decode(),
        call.opener_tokens,
        jsontext.jsonb(call.sampling),
        _int_array(call.completion_ids),
        call.logprobs,
        jsontext.dumps(call.reply).decode(),
        jsontext.storable(call.overhang) or None,
        call.finish_reason,
        call.delivered,
        call.base_tokens + len(call.new_ids),
        model,
        None if call.excluded == "upstream" or (model and model.startswith(PINNED_PREFIX)) else model,
    ]


def _spans_json(call: NewCall) -> str | None:
    """None for a reply from one version, as nearly all are."""
    return jsontext.jsonb([span._asdict() for span in call.version_spans]) if len(call.version_spans) > 1 else None


def _int_array(ids: Sequence[int]) -> str:
    """An array literal such as `{1,2}`. asyncpg is slow on lists, as it checks each element for being a nested list."""
    return "{" + jsontext.dumps(list(ids))[1:-1].decode() + "}"
