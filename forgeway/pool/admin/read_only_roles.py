"""Database roles that may read an experiment and change nothing. `forgeway analyst` adds and removes them."""

import re
import secrets
from urllib.parse import quote, urlencode

import asyncpg
from sqlalchemy.exc import DBAPIError

from ...errors import ForgewayError
from ..db import Part, Transaction
from ..db.migrate import VERSION_TABLE

_MARK = "A Forgeway analyst"
"""The comment by which our roles are recognised. Existing databases hold it, so it must not change."""
# The schema may be `public` and hold other people's tables, so select only views that are built on ours. The role also
# needs `_calls`, because the public functions run as their caller, and the format's table, which `forgeway sql` reads.
_READABLE = f"""
    SELECT string_agg(quote_ident(name), ', ') FROM (
        SELECT view_name FROM information_schema.view_table_usage
        WHERE view_schema = current_schema() AND starts_with(table_name, '_')
        UNION VALUES ('_calls'), ('{VERSION_TABLE}')
    ) readable(name)
"""


class ReadOnlyRoles(Part):
    async def add(self, name: str) -> str:
        """Create the role and return its URL. If it exists, it gets a new password."""
        password = secrets.token_hex(24)
        try:
            async with self._database.transaction() as tx:
                if not await _exists(tx, name):
                    await tx.run(f'CREATE ROLE "{name}" LOGIN')
                for statement in (
                    f"""COMMENT ON ROLE "{name}" IS '{_MARK}'""",
                    f"""ALTER ROLE "{name}" PASSWORD '{password}'""",
                    f'ALTER ROLE "{name}" SET search_path = "{self._database.schema}"',
                    f'ALTER ROLE "{name}" SET default_transaction_read_only = on',
                    # A forgotten transaction would keep Postgres from reusing the space of changed rows.
                    f"""ALTER ROLE "{name}" SET idle_in_transaction_session_timeout = '10min'""",
                    f'GRANT USAGE ON SCHEMA "{self._database.schema}" TO "{name}"',
                    f'GRANT SELECT ON {await tx.value(_READABLE)} TO "{name}"',
                ):
                    await tx.run(statement)
                path = await tx.value("SELECT current_database()")
        except DBAPIError as error:
            raise _refused(error) from None
        url = self._database.url
        query = urlencode({key: value for key, value in url.options.items() if key in ("sslmode", "host", "port")})
        return f"postgresql://{name}:{password}@{url.address}/{url.path or quote(path)}?{query}".rstrip("?")

    async def remove(self, name: str) -> None:
        try:
            async with self._database.transaction() as tx:
                if not await _exists(tx, name):
                    raise ForgewayError(f"there is no analyst {name!r}; check the name")
                schemas = await tx.column(
                    "SELECT DISTINCT table_schema FROM information_schema.role_table_grants WHERE grantee = :name",
                    name=name,
                )
                for schema in schemas:
                    quoted = await tx.value("SELECT quote_ident(:schema)", schema=schema)
                    await tx.run(f'REVOKE ALL ON ALL TABLES IN SCHEMA {quoted} FROM "{name}"')
                    await tx.run(f'REVOKE ALL ON SCHEMA {quoted} FROM "{name}"')
                await tx.run(f'DROP ROLE "{name}"')
        except DBAPIError as error:
            raise _refused(error) from None


async def _exists(tx: Transaction, name: str) -> bool:
    """Whether the role exists. A role that we did not create is refused, so that a typo cannot reset its password."""
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,62}", name):
        raise ForgewayError(f"{name!r} cannot name a role; use at most 63 small letters, digits and _, a letter first")
    role = await tx.first("SELECT shobj_description(oid, 'pg_authid') AS mark FROM pg_roles WHERE rolname = :n", n=name)
    if role is not None and role.mark != _MARK:
        raise ForgewayError(f"the role {name!r} exists and is not an analyst's; choose another name")
    return role is not None


def _refused(error: DBAPIError) -> ForgewayError:
    cause = error.orig and error.orig.__cause__
    denied = isinstance(cause, asyncpg.InsufficientPrivilegeError | asyncpg.ReadOnlySQLTransactionError)
    fix = "give database_url a role that has CREATEROLE" if denied else "nothing was changed"
    return ForgewayError(f"Postgres refused: {cause}; {fix}")
