"""Data for supervised fine-tuning: storing imported episodes, and choosing episodes to fine-tune on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sqlalchemy import text

from .. import jsontext
from ..types import Call
from .calls import NewCall
from .db import Part, Record, Transaction, long_transactional, transactional
from .window.groups import load_episodes


@dataclass(frozen=True, kw_only=True)
class ImportedEpisode:
    id: str
    id_in_0_1: str | None = None
    """The id that release 0.1 gave the same record, of which it may have read less."""
    task: str
    domain: str
    subject: str | None
    reward: float
    metadata: dict[str, Any]
    calls: Sequence[NewCall]


class Candidate(NamedTuple):
    id: str
    domain: str
    task: str


_ADD_CALL = text(
    """INSERT INTO _calls (
           id, episode_id, subject, created_at, parent_id, base_id, fork_reason, base_tokens, base_messages,
           prompt_tokens, num_messages, tools, new_messages, new_ids, completion_ids, reply, finish_reason,
           protocol, excluded, version, seconds, queued_seconds, instructed, delivered, history, tools_digest,
           opener_tokens, sampling, logprobs
       ) VALUES (
           :id, :episode_id, :subject, now() + CAST(:turn AS integer) * interval '1 microsecond', :parent_id, :base_id,
           :fork_reason, :base_tokens, :base_messages, :prompt_tokens, :num_messages, :tools, :new_messages, :new_ids,
           :completion_ids, :reply, :finish_reason, 'imported', 'imported', 0, 0, 0, false, true, '', '', 0, '{}', '{}'
       )"""
)
_COPIED_FIELDS = "id episode_id subject parent_id base_id fork_reason base_tokens base_messages new_ids completion_ids"


class SftData(Part):
    @transactional
    async def add_imported(self, tx: Transaction, episode: ImportedEpisode) -> bool:
        """Store an episode with its calls. False if it is already stored. It joins no group, so RL never trains on it."""
        added = await tx.run(
            """INSERT INTO _episodes (id, origin, task, domain, subject, state, reward, num_calls, last_call_id,
                                      metadata, finished_at)
               VALUES (:id, 'imported', :task, :domain, :subject, 'scored', :reward, :calls, :last, :metadata, now())
               ON CONFLICT DO NOTHING""",
            id=episode.id,
            task=episode.task,
            domain=jsontext.storable(episode.domain),
            subject=episode.subject,
            reward=episode.reward,
            calls=len(episode.calls),
            last=episode.calls[-1].id,
            metadata=jsontext.jsonb(episode.metadata),
        )
        if added:
            await tx.connection.execute(_ADD_CALL, [_row(turn, call) for turn, call in enumerate(episode.calls)])
        return bool(added)

    @transactional
    async def find_imported(self, tx: Transaction, episode: ImportedEpisode) -> Record | None:
        """The `id` and `reward` under which the episode's record is already stored, if it is."""
        found = await tx.first(
            "SELECT id, reward FROM _episodes WHERE id IN (:id, :old_id) ORDER BY id = :id DESC LIMIT 1",
            id=episode.id,
            old_id=episode.id_in_0_1,
        )
        return found._asdict() if found else None

    @transactional
    async def imported_beside(self, tx: Transaction, added: Collection[str], known: Collection[str]) -> list[str]:
        """The imported episodes that are in neither collection, but share a domain or a task with an added one."""
        return await tx.column(
            """WITH added AS (SELECT domain, task FROM _episodes JOIN unnest(CAST(:added AS text[])) id USING (id))
               SELECT id FROM _episodes
               WHERE origin = 'imported'
                 AND (domain IN (SELECT DISTINCT domain FROM added) OR task IN (SELECT DISTINCT task FROM added))
               EXCEPT SELECT unnest(CAST(:added AS text[]) || CAST(:known AS text[]))
               ORDER BY id""",
            added=list(added),
            known=list(known),
        )

    @long_transactional
    async def find_candidates(
        self,
        tx: Transaction,
        *,
        min_reward: float,
        imported: bool | None,
        domains: Sequence[str],
        upstreams: Sequence[str] = (),
    ) -> list[Candidate]:
        """Scored episodes, but never an evaluation's. `imported=None` and empty `domains` each match all.

        An episode that did not call the policy has to have called one of `upstreams`, if it called any.
        """
        rows = await tx.all(
            """SELECT id, domain, task FROM _episodes
               WHERE state = 'scored' AND split = 'train' AND reward >= :min_reward
                 AND coalesce((origin = 'imported') = :imported, true)
                 AND (cardinality(CAST(:domains AS text[])) = 0 OR domain = ANY(:domains))
                 AND (first_model IS NOT NULL OR coalesce((
                     SELECT bool_or(model = ANY(:upstreams)) FROM _calls
                     WHERE episode_id = _episodes.id AND excluded = 'upstream'
                 ), true))
               ORDER BY id""",
            min_reward=min_reward,
            imported=imported,
            domains=[jsontext.storable(domain) for domain in domains],
            upstreams=list(upstreams),
        )
        return [Candidate(row.id, row.domain, row.task) for row in rows]

    @long_transactional
    async def recorded_upstreams(self, tx: Transaction) -> dict[str, bool]:
        """For each upstream with a stored call: whether it was the only model in every episode that called it."""
        rows = await tx.all(
            """SELECT own.model, bool_and(e.first_model IS NULL AND own.calls = e.num_calls) AS alone
               FROM (
                   SELECT episode_id, model, count(*) AS calls FROM _calls WHERE excluded = 'upstream' GROUP BY 1, 2
               ) own JOIN _episodes e ON e.id = own.episode_id
               GROUP BY 1 ORDER BY 1"""
        )
        return {row.model: row.alone for row in rows}

    @transactional
    async def load_demonstrations(
        self, tx: Transaction, episode_ids: Sequence[str], upstreams: Sequence[str] = ()
    ) -> list[Call]:
        """The episodes' calls. Imported ones and those of `upstreams` have no logprobs for RL, but SFT can use them."""
        episodes = await load_episodes(tx, episode_ids, upstreams=upstreams)
        calls = (call for episode in episodes.values() for call in episode.calls)
        return [replace(call, excluded=None) if call.excluded in ("imported", "upstream") else call for call in calls]

    @transactional
    async def note_fine_tuned(self, tx: Transaction, episode_ids: Sequence[str], version: int) -> None:
        """Set `sft_version` in each episode's metadata, unless an earlier version was already fine-tuned on it."""
        await tx.run(
            """UPDATE _episodes SET metadata = jsonb_build_object('sft_version', CAST(:version AS integer)) || metadata
               WHERE id = ANY(:ids)""",
            ids=episode_ids,
            version=version,
        )


def _row(turn: int, call: NewCall) -> dict[str, Any]:
    return {name: getattr(call, name) for name in _COPIED_FIELDS.split()} | {
        "turn": turn,
        "prompt_tokens": call.base_tokens + len(call.new_ids),
        "num_messages": call.base_messages + len(call.new_messages),
        "tools": None if call.tools is None else jsontext.dumps(call.tools).decode(),
        "new_messages": jsontext.dumps(call.new_messages).decode(),
        "reply": jsontext.dumps(call.reply).decode(),
        "finish_reason": call.finish_reason,
    }
