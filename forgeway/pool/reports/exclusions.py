"""What is left out of training, counted by reason.

Each call counts once, under the nearest reason: its own, else its episode's, else its group's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Row

from ... import jsontext
from ...types import POLICY
from ..db import Part, Record, Transaction, transactional

RECENT_EPISODES = 50
RECENT_CALLS = 25
"""Of each recent episode. The status is read several times a second, so it looks at no more than these."""
_SEARCHED_EPISODES = 1000
WARN_AT_SHARE = 0.5
TWO_MODELS_ADVICE = "Give a simulated user or a judge the model policy@0, an upstream, or a base URL of its own"

_EXPECTED = {
    "pinned": "they asked for policy@N or policy@live",
    "other_model": f"they asked for another name in an episode that calls {POLICY!r}",
    "upstream": "an upstream answered them, so only `forgeway sft` can learn from them",
    "no_signal": "all the episodes of their group had the same return",
    "too_few": "fewer than two episodes of their group were scored",
    "abandoned": "a rollback undid the weights that sampled them",
}
"""Reasons that a sound run has too, or that have a warning of their own."""
_TO_MEND = {
    "grammar": "they were sampled under a JSON schema (response_format) whose grammar the trainer cannot rebuild; "
    "see the engine's warning in `forgeway status`, or start a new experiment if release 0.1 created this one",
    "undelivered": "their client left before the reply ended; raise its timeout",
    "late": "their episode had closed before the reply was stored; score an episode after its last reply",
    "engine_error": "the engine failed in the middle of the reply; see its log",
    "bad_logprobs": "the engine's logprobs could not be used; run `forgeway doctor`",
    "episode_failed": "their episode failed; see episodes.error",
    "episode_expired": "their episode was not scored in time; see episodes.error",
    "stale": "their group was more than window.max_lag steps old; score episodes sooner, or raise it",
    "failed_step": "training failed on their group; see the trainer's log",
    "foreign_reward": "someone other than `forgeway run` posted a reward for their group; isolate the agent",
}

# For an evaluation, it gives what training would leave out, which is what a dry run asks.
_COUNT = """
    SELECT CASE
               WHEN c.excluded <> 'eval' THEN c.excluded
               WHEN NOT c.delivered THEN 'undelivered'
               WHEN e.split = 'eval' THEN CASE
                   WHEN c.sampling ? 'structured_outputs' AND NOT EXISTS (SELECT FROM _schemas WHERE call_id = c.id)
                   THEN 'grammar'
               END
               WHEN e.state IN ('failed', 'expired') THEN 'episode_' || e.state
               ELSE g.drop_reason
           END AS reason, count(*) AS calls
    FROM ({episodes}) chosen JOIN _episodes e USING (id) LEFT JOIN _groups g ON g.id = e.group_id,
         LATERAL (SELECT id, excluded, delivered, sampling FROM _calls WHERE episode_id = e.id LIMIT {calls}) c
    GROUP BY 1 ORDER BY 2 DESC, 1
"""
# In a busy run the episodes that started last are all still open, so those of the groups that closed last are added.
_RECENT = f"""
    (SELECT id FROM (SELECT * FROM _episodes ORDER BY started_at DESC LIMIT {_SEARCHED_EPISODES}) latest
     WHERE split = 'train' AND origin <> 'imported' AND num_calls > 0 ORDER BY started_at DESC LIMIT {RECENT_EPISODES})
    UNION
    (SELECT e.id FROM (
         SELECT id, finished_at FROM _groups WHERE split = 'train' AND finished_at IS NOT NULL
         ORDER BY finished_at DESC LIMIT {RECENT_EPISODES}
     ) g, LATERAL (SELECT id FROM _episodes WHERE group_id = g.id LIMIT {RECENT_EPISODES}) e
     ORDER BY g.finished_at DESC LIMIT {RECENT_EPISODES})
"""
_OF_GROUP = "SELECT id FROM _episodes WHERE group_id = :name"
_OF_RUN = """SELECT e.id FROM _groups g JOIN _episodes e ON e.group_id = g.id
             WHERE g.split = 'train' AND g.metadata ->> 'run' = :name"""
_TWO_MODELS = """
    SELECT first_model, second_model, active_at, calls_before_policy IS NOT NULL AS only_policy FROM _episodes
    WHERE second_model IS NOT NULL {among} ORDER BY started_at DESC LIMIT 1
"""
_RECENT_TWO_MODELS = f"""
    SELECT * FROM ({_TWO_MODELS.format(among="")}) latest
    WHERE active_at > (SELECT max(started_at) FROM _episodes) - interval '1 hour'
"""


class Exclusions(Part):
    @transactional
    async def of_group(self, tx: Transaction, group_id: str) -> Record:
        return await _report(tx, _OF_GROUP, group_id)

    @transactional
    async def of_run(self, tx: Transaction, run: str) -> Record:
        """Of the training groups that a launcher's run opened."""
        return await _report(tx, _OF_RUN, run)


async def count_recent(tx: Transaction) -> Record:
    return _counted(await tx.all(_COUNT.format(episodes=_RECENT, calls=RECENT_CALLS)))


async def recent_two_models(tx: Transaction) -> str | None:
    """Describe the latest episode that asked for two names, until an hour's episodes have started without one."""
    return _describe_two_models(await tx.first(_RECENT_TWO_MODELS))


def to_mend(counted: Mapping[str, Any]) -> list[Record]:
    """The reasons that the user should act on, once they together take `WARN_AT_SHARE` of the policy's calls."""
    reasons = [one for one in counted["reasons"] if one["reason"] in _TO_MEND]
    of_others = sum(one["calls"] for one in counted["reasons"] if one["reason"] in ("other_model", "upstream"))
    enough = sum(one["calls"] for one in reasons) >= WARN_AT_SHARE * (counted["calls"] - of_others)
    return reasons if enough else []


def exclusion_warnings(counted: Mapping[str, Any], two_models: str | None) -> list[str]:
    """They hold no figures, so that whoever shows each warning once does not show them again at every change."""
    warnings = []
    if reasons := to_mend(counted):
        reason, advice = reasons[0]["reason"], reasons[0]["advice"]
        warnings.append(f"half or more of the calls are not trained on, most often as {reason}: {advice}")
    if two_models:
        warnings.append(f"{two_models}. {TWO_MODELS_ADVICE}")
    return warnings


async def _report(tx: Transaction, episodes: str, name: str) -> Record:
    name = jsontext.storable(name)
    counted = _counted(await tx.all(_COUNT.format(episodes=episodes, calls="ALL"), name=name))
    mixed = await tx.first(_TWO_MODELS.format(among=f"AND id IN ({episodes})"), name=name)
    return {**counted, "warnings": exclusion_warnings(counted, _describe_two_models(mixed))}


def _counted(rows: Sequence[Row[Any]]) -> Record:
    total = sum(row.calls for row in rows)
    advice = _EXPECTED | _TO_MEND
    calls_by_reason = {row.reason: row.calls for row in rows if row.reason is not None}
    reasons = [
        {
            "reason": reason,
            "calls": calls,
            "share": calls / total,
            "advice": advice.get(reason, "see the SQL reference"),
        }
        for reason, calls in calls_by_reason.items()
    ]
    excluded = sum(one["calls"] for one in reasons)
    summary = f"{excluded} of {total} calls"
    if reasons:
        shares = ", ".join(f"{one['reason']} {one['share']:.0%}" for one in reasons)
        summary += f" ({excluded / total:.0%}): {shares}"
    return {"calls": total, "excluded": excluded, "reasons": reasons, "summary": summary}


def _describe_two_models(episode: Row[Any] | None) -> str | None:
    if episode is None:
        return None
    first, second = sorted((episode.first_model, episode.second_model))
    if episode.only_policy:
        outcome = f"the policy answered both, but only the calls for {POLICY!r} are trained on"
    else:
        outcome = "the policy answered both, and both count as the agent's"
    return f"an episode asked for two models, {first!r} and {second!r}: {outcome}"
