"""Running a user's own SQL: one read-only query, or an interactive psql."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import asyncpg

from ...errors import ForgewayError
from ..db import Part
from ..db.binaries import find_binaries


class UserSql(Part):
    @asynccontextmanager
    async def query(self, sql: str) -> AsyncIterator[tuple[list[str], AsyncIterator[Sequence[Any]]]]:
        """Yield the column names and the rows, which are fetched as they are read."""
        connection = await self._database.connect(timeout=None)
        try:
            for kind in ("json", "jsonb"):
                await connection.set_type_codec(kind, encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
            await connection.execute("SET idle_in_transaction_session_timeout = 0")  # a pager may hold the output
            await connection.execute("RESET statement_timeout; RESET timezone")  # as they are for the role in psql
            async with connection.transaction(readonly=True):
                statement = await connection.prepare(sql)
                names = [column.name for column in statement.get_attributes()]
                yield names, (tuple(row) async for row in statement.cursor(prefetch=200))
        except asyncpg.ReadOnlySQLTransactionError:
            raise ForgewayError(
                "a query may only read; `forgeway sql` with no query opens psql, which may write"
            ) from None
        except (asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            raise ForgewayError(f"{error}\nThe views are groups, episodes, calls, steps and versions.") from None
        finally:
            await connection.close()

    def run_psql(self) -> int:
        """Open psql on the experiment's schema, and return its exit status."""
        program = shutil.which("psql") or shutil.which("psql", path=find_binaries())
        if program is None:
            raise ForgewayError("psql was not found; install Postgres' client, or give the query as an argument")
        database, variables = self._database, dict(os.environ)
        if database.url.password:
            # Other users can read a command line, but not the environment.
            variables["PGPASSWORD"] = database.url.password
        if not database.behind_pooler:  # a pooler refuses or drops this, so the start-up file sets the schema too
            variables["PGOPTIONS"] = f'-c search_path="{database.schema}"'
        own_start_up = Path(os.environ.get("PSQLRC", "~/.psqlrc")).expanduser()
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is psql's, to cancel a query
        with tempfile.NamedTemporaryFile() as start_up:
            start_up.write(f"SELECT set_config('search_path', '\"{database.schema}\"', false) \\gset\n".encode())
            start_up.write(own_start_up.read_bytes() if own_start_up.is_file() else b"")
            start_up.flush()
            command = [program, "--dbname", database.url.without_secrets()]
            return subprocess.run(command, env=variables | {"PSQLRC": start_up.name}, check=False).returncode
