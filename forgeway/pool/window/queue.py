"""Reading the queue into the form that `rules.py` works on."""

from ..db import Transaction
from .rules import Queue


async def read_queue(tx: Transaction) -> Queue:
    row = await tx.one(
        """SELECT next_position,
                  ARRAY(SELECT position FROM _groups WHERE split = 'train' AND state = 'open' AND position >= 0) AS open,
                  ARRAY(SELECT position FROM _groups WHERE split = 'train' AND state = 'finished' AND position >= 0)
                      AS finished,
                  ARRAY(SELECT position FROM _groups WHERE split = 'train' AND state = 'claimed' AND claimed_ahead)
                      AS claimed_ahead
           FROM _experiment"""
    )
    return Queue(**row._asdict())


async def take_position(tx: Transaction, *, gathered: bool) -> int:
    position: int = await tx.value(
        "UPDATE _experiment SET next_position = next_position + 1, gathered_last = :last RETURNING next_position - 1",
        last=gathered,
    )
    return position


async def count_unpublished(tx: Transaction) -> int:
    """How many versions are committed but not yet live."""
    count: int = await tx.value(
        """SELECT count(*) FROM _versions
           WHERE version > (SELECT version FROM _versions WHERE state = 'live') AND state <> 'abandoned'"""
    )
    return count
