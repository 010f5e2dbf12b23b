"""Bringing an experiment's schema to this release's format."""

import logging
from importlib.resources import files
from pathlib import Path

import asyncpg
from sqlalchemy import Connection

from ...errors import ForgewayError
from .database import Database, Transaction

log = logging.getLogger(__name__)

VERSION_TABLE = "_format"
OLDEST_POSTGRES = 15
_FOLDER = Path(str(files("forgeway.migrations")))


async def migrate(database: Database) -> None:
    """Safe to run from many processes at once. A migration that fails leaves the schema as it was."""
    async with database.transaction() as tx:
        await _check_server(tx)
        stored = await _stored_format(tx, database.schema)
        if stored == _revisions()[-1]:
            return await _check_schema(tx, database.schema)
    if stored:
        log.info("upgrading the database from format %s; a large one takes a while", stored)
    async with database.long_transaction() as tx:
        await tx.run("SELECT pg_advisory_xact_lock(hashtext('forgeway migrate ' || :schema))", schema=database.schema)
        try:
            if not await tx.value("SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = :s)", s=database.schema):
                await tx.run(f'CREATE SCHEMA "{database.schema}"')
            await _check_schema(tx, database.schema)
            await tx.connection.run_sync(_upgrade, database.schema)
        except Exception as error:
            database.raise_if_lost(error)
            cause = getattr(error, "orig", error)
            if not isinstance(cause.__cause__ or cause, asyncpg.PostgresError):
                raise
            raise ForgewayError(
                f"cannot set up the schema {database.schema}: {cause.__cause__ or cause}. Use a role that may create "
                "tables there, or set `experiment` to a name that no schema has yet"
            ) from None


async def _check_schema(tx: Transaction, schema: str) -> None:
    """Our SQL names no schema, so a session in another would read and write another experiment's tables."""
    if await tx.value("SELECT current_schema()") != schema:
        raise ForgewayError(
            f"the database does not keep this session in the schema {schema}; "
            "grant the role USAGE on it, and put any pooler in session mode"
        )


async def _stored_format(tx: Transaction, schema: str) -> str | None:
    table = f'"{schema}".{VERSION_TABLE}'
    if await tx.value("SELECT to_regclass(:table) IS NULL", table=table):
        return None
    stored: str | None = await tx.value(f"SELECT version_num FROM {table}")
    if stored is not None and stored not in _revisions():
        raise ForgewayError(f"the database has format {stored}, from a later Forgeway; upgrade this installation")
    return stored


async def _check_server(tx: Transaction) -> None:
    server = await tx.one(
        "SELECT current_setting('server_version_num')::int / 10000 AS major, current_setting('server_encoding') AS code"
    )
    if server.major < OLDEST_POSTGRES:
        raise ForgewayError(f"the database is Postgres {server.major}; use version {OLDEST_POSTGRES} or later")
    if server.code != "UTF8":
        raise ForgewayError(f"the database's encoding is {server.code}; create one with ENCODING 'UTF8'")


def _revisions() -> list[str]:
    # From the files' names, so that a start with nothing to migrate does not import Alembic.
    return sorted(path.name.partition("_")[0] for path in (_FOLDER / "versions").glob("[0-9]*.py"))


def _upgrade(connection: Connection, schema: str) -> None:
    from alembic import command, config

    alembic = config.Config(attributes={"connection": connection, "schema": schema, "version_table": VERSION_TABLE})
    alembic.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    command.upgrade(alembic, "head")
