"""Filling a pool without a gateway."""

from datetime import timedelta
from pathlib import Path

from forgeway.advantages import advantages
from forgeway.ids import new_id
from forgeway.pool import GroupRequest, NewCall, NewEpisode, Weights
from forgeway.pool.db import Part, retried
from forgeway.types import Probe


class _RawSql(Part):
    @retried
    async def fetch(self, sql, *values):
        return await self._database.fetch(sql, *values)


async def fetch_retrying(pool, seconds, sql, *values):
    """Run a statement, waiting this long for Postgres to come back."""
    return await _RawSql(pool.retrying(seconds)._context).fetch(sql, *values)


async def add_call(pool, episode_id, *, task=None, **fields):
    """With `task`, the episode is made too, as one that came without a group."""
    call = NewCall(
        **{
            "id": new_id("call"),
            "episode_id": episode_id,
            "protocol": "chat",
            "history": b"h",
            "tools_digest": b"t",
            "tools": [],
            "new_messages": [{"role": "user", "content": "Hello"}],
            "new_ids": [1, 2, 3],
            "completion_ids": [4, 5],
            "logprobs": [-1.0, -2.0],
            "sampling": {"temperature": 1.0},
            "reply": {"role": "assistant", "content": "Hi"},
            "finish_reason": "stop",
            **fields,
        }
    )
    await pool.calls.store(call, episode=task and NewEpisode("named", task))
    return call.id


async def open_group(pool, size=2, task="task", **fields):
    """The group as the control API describes it, or None if the window is full."""
    group_id = await pool.admission.admit(GroupRequest(task=task, size=size, **fields))
    return group_id and await pool.admission.describe(group_id)


async def score(pool, group, rewards=(0.0, 1.0), **call_fields):
    for episode, reward in zip(group["episodes"], rewards, strict=False):
        await add_call(pool, episode["id"], **call_fields)
        await pool.episodes.finish(episode["id"], reward=reward)


async def score_ungrouped(pool, task, reward, domain=None, **call_fields):
    episode_id = new_id("named")
    await add_call(pool, episode_id, task=task, **call_fields)
    await pool.episodes.finish(episode_id, reward=reward, domain=domain)


def some_weights():
    return Weights(path=Path("/", new_id("weights")), lora_rank=1, probe=Probe(ids=[], logprobs=[], base_logprobs=[]))


async def commit(pool, lock, batch, weights=None):
    credit = {call: value for group in batch.groups for call, value in advantages(group, pool.settings.reward).items()}
    return await lock.steps.commit(batch, weights or some_weights(), advantages=credit, metrics={}, config={})


async def publish(pool):
    """Make the newest version live, as a gateway would."""
    async with pool._database.transaction() as tx:
        await tx.run("UPDATE _versions SET state = 'retired' WHERE state IN ('live', 'pending')")
        await tx.run("UPDATE _versions SET state = 'live' WHERE version = (SELECT max(version) FROM _versions)")


async def jump_clock(database, seconds):
    """What a jump of the database's clock looks like: all at once, every stored time is that much older."""
    columns = await database.fetch(
        """SELECT table_name, string_agg(format('%I = %1$I - $1::interval', column_name), ', ')
           FROM information_schema.columns WHERE table_schema = current_schema() AND starts_with(table_name, '_')
               AND data_type = 'timestamp with time zone' GROUP BY 1"""
    )
    async with database.session() as connection, connection.transaction():
        await connection.execute("SELECT FROM _clock FOR UPDATE")
        for table, changes in columns:
            await connection.execute(f"UPDATE {table} SET {changes}", timedelta(seconds=seconds))


async def states(pool):
    """Each group's state, or its drop reason, in the order of the queue."""
    rows = await pool._database.fetch("SELECT coalesce(drop_reason, state) FROM groups ORDER BY position, created_at")
    return [state for (state,) in rows]
