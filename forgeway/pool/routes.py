"""The routes of calls, which are kept only for as long as a step may need them.

- An episode's routes are deleted together, because a call's prompt relies on those of its bases.
- A trained group keeps them until a checkpoint covers its step: a restarted trainer takes that step again.
"""

from .db import Part, retried
from .versions import CHECKPOINTED_STEP

_EPISODES_PER_STATEMENT = 20
# A scored episode without a group waits to be gathered, unless it has no call to train on.
_DROP_SPENT = f"""
    DELETE FROM _routes WHERE call_id IN (
        SELECT call_id FROM _routes WHERE episode_id IN (
            SELECT e.id FROM _episodes e LEFT JOIN _groups g ON g.id = e.group_id
            WHERE e.id = ANY(ARRAY(SELECT DISTINCT episode_id FROM _routes)) AND (
                e.state IN ('failed', 'expired')
                OR e.state = 'scored' AND g.id IS NULL AND e.gather_key IS NULL
                OR g.split = 'eval' OR g.state = 'dropped'
                OR g.state = 'trained' AND g.step <= {CHECKPOINTED_STEP}
            ) LIMIT {_EPISODES_PER_STATEMENT}
        ) FOR UPDATE SKIP LOCKED
    ) RETURNING true
"""


class StoredRoutes(Part):
    @retried
    async def covered_tokens(self, call_id: str) -> int:
        """How many of the first tokens of the call's prompt and reply have routes, with it or with its bases."""
        rows = await self._database.fetch("SELECT stop FROM _routes WHERE call_id = $1", call_id)
        return int(rows[0][0]) if rows else 0

    @retried
    async def drop_spent(self) -> None:
        """Delete the routes that no step can need any more. Any number of gateways may do so at once."""
        while await self._database.fetch(_DROP_SPENT):
            pass
