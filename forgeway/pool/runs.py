"""What the pool keeps for `forgeway run`: the lock on a run, its step limit, and who may score its episodes.

Invariants:
- A lock changes hands only if it has not been renewed since the taker last saw it.
- A step limit outlives its run. Otherwise the groups that the run left in the queue would be trained after it.
- A group that was opened with a scorer's token is never trained on a reward that came without that token.
- Nor can the admin key alone correct its rewards while a run is alive, since an agent may have read that key.
"""

import hashlib
from dataclasses import asdict, dataclass

from .. import jsontext
from .db import Part, Record, Transaction, retried, transactional
from .episodes import EPISODE_ID
from .processes import SILENT_SECONDS
from .window.groups import drop_group

_FOREIGN_REWARD = "a reward in its group was posted by someone other than the `forgeway run` that opened it"


@dataclass(frozen=True, kw_only=True)
class RunLockRequest:
    holder: str
    host: str
    pid: int
    pid_namespace: str
    max_steps: int | None = None
    dead_holder: str | None = None
    """With `dead_renewals`: the state in which the requester found another's lock to be abandoned."""
    dead_renewals: int | None = None


class Runs(Part):
    @transactional
    async def lock(self, tx: Transaction, name: str, request: RunLockRequest) -> Record:
        """Take or renew a lock, and return it as it then stands. Its `holder` tells whether the request was granted."""
        granted = await tx.run(
            """INSERT INTO _run_locks AS held (name, holder, host, pid, pid_namespace, max_steps)
               VALUES (:name, :holder, :host, :pid, :pid_namespace, :max_steps)
               ON CONFLICT (name) DO UPDATE
               SET holder = excluded.holder, host = excluded.host, pid = excluded.pid, max_steps = excluded.max_steps,
                   pid_namespace = excluded.pid_namespace, renewals = held.renewals + 1, renewed_at = now()
               WHERE held.holder = excluded.holder OR held.holder = :dead_holder AND held.renewals = :dead_renewals""",
            name=name,
            **asdict(request),
        )
        if granted:
            await _set_step_limit(tx)
        lock = await tx.one(
            "SELECT holder, host, pid, pid_namespace, renewals FROM _run_locks WHERE name = :name", name=name
        )
        return lock._asdict()

    @transactional
    async def unlock(self, tx: Transaction, name: str, holder: str) -> None:
        await tx.run("DELETE FROM _run_locks WHERE name = :name AND holder = :holder", name=name, holder=holder)

    @retried
    async def drop_if_foreign(self, any_id: str, scorer: str | None) -> bool:
        """Call this before a reward is stored. If the open episode has another scorer, its whole group is dropped."""
        # Nearly no reward is foreign, and one statement shows that for less than a transaction costs.
        has_other_scorer = await self._database.fetch(
            f"""SELECT 1 FROM _episodes e JOIN _groups g ON g.id = e.group_id
                WHERE e.id = {EPISODE_ID.replace(":id", "$1")} AND g.scorer <> $2""",
            jsontext.storable(any_id),
            scorer_digest(scorer or ""),
        )
        return bool(has_other_scorer) and await self._drop_foreign(any_id, scorer)

    @transactional
    async def _drop_foreign(self, tx: Transaction, any_id: str, scorer: str | None) -> bool:
        group_id = await tx.value(
            f"""SELECT g.id FROM _episodes e JOIN _groups g ON g.id = e.group_id
                WHERE e.id = {EPISODE_ID} AND e.state = 'open' AND g.scorer <> :scorer FOR NO KEY UPDATE OF g""",
            id=jsontext.storable(any_id),
            scorer=scorer_digest(scorer or ""),
        )
        if group_id is None:
            return False
        await drop_group(tx, group_id, "foreign_reward")
        await tx.run(
            """UPDATE _episodes SET state = 'failed', error = :why, finished_at = now()
               WHERE group_id = :id AND state = 'open'""",
            id=group_id,
            why=_FOREIGN_REWARD,
        )
        return True

    @transactional
    async def is_guarded(self, tx: Transaction, any_id: str) -> bool:
        """Whether a launcher opened the episode, and any run is alive: its agents could name another run's episodes."""
        guarded = await tx.value(
            f"""SELECT EXISTS (SELECT FROM _run_locks WHERE renewed_at > now() - make_interval(secs => :silent))
                FROM _episodes e JOIN _groups g ON g.id = e.group_id
                WHERE e.id = {EPISODE_ID} AND g.scorer IS NOT NULL""",
            id=jsontext.storable(any_id),
            silent=SILENT_SECONDS,
        )
        return bool(guarded)


def scorer_digest(token: str) -> bytes:
    """Only this is stored, so that reading the database does not reveal the token."""
    return hashlib.sha256(token.encode()).digest()


async def _set_step_limit(tx: Transaction) -> None:
    """The lowest limit of the runs that are alive. It is written only when it changes, as that locks the window."""
    await tx.run(
        """UPDATE _experiment SET step_limit = alive.lowest
           FROM (
               SELECT min(max_steps) AS lowest FROM _run_locks WHERE renewed_at > now() - make_interval(secs => :silent)
           ) alive
           WHERE step_limit IS DISTINCT FROM alive.lowest""",
        silent=SILENT_SECONDS,
    )
