"""Versions, from the trainer's commit to the engines.

States: `pending` (committed), `live` (exactly one), `retired` (was live, or was passed over), `failed` (did not load or
did not pass its probe), `abandoned` (undone by a rollback).
"""

from typing import Any

from sqlalchemy import Row

from ..types import Probe, Version
from .database import Database, Transaction

_SELECT = """
    SELECT version, state, path, _versions.lora_rank, probe, current_schema() || '-' || token || '-v' || version AS name
    FROM _versions, _experiment
"""


class Versions:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, version: int) -> Version | None:
        async with self._database.transaction() as tx:
            row = await tx.first(f"{_SELECT} WHERE version = :version", version=version)
        return _version(row) if row else None

    async def live(self) -> Version:
        async with self._database.transaction() as tx:
            return _version(await tx.one(f"{_SELECT} WHERE state = 'live'"))

    async def newest(self) -> Version:
        async with self._database.transaction() as tx:
            return await newest_version(tx)


async def newest_version(tx: Transaction) -> Version:
    """The weights that the next step starts from."""
    return _version(await tx.one(f"{_SELECT} ORDER BY version DESC LIMIT 1"))


def _version(row: Row[Any]) -> Version:
    return Version(**{**row._asdict(), "probe": Probe(**row.probe) if row.probe else None})
