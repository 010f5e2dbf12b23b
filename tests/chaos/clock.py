"""A clock for Postgres alone that can be made to jump, through libfaketime.

Postgres' own timeouts do not fire while this clock is ahead, as if it had stepped back under each of them.
"""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from forgeway.pool.db import embedded

LIBFAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)


class Clock:
    def __init__(self, file):
        self._file = file
        self._offset = 0
        self.jump(0)

    def jump(self, seconds):
        self._offset += seconds
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{self._offset:+d}\n")
        draft.chmod(0o644)
        draft.replace(self._file)


@contextmanager
def postgres_clock():
    """Every embedded Postgres that this process starts meanwhile goes by the clock that is yielded."""
    as_account = embedded.as_account
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # Postgres may run as another user
        file = Path(folder, "offset")
        variables = [f"LD_PRELOAD={LIBFAKETIME}", f"FAKETIME_TIMESTAMP_FILE={file}"]
        variables += ["FAKETIME_NO_CACHE=1", "FAKETIME_DONT_FAKE_MONOTONIC=1"]

        def with_clock(account, program):
            *change_of_user, path = as_account(account, program)
            return [*change_of_user, *(["env", *variables] if program.name == "postgres" else []), path]

        with patch.object(embedded, "as_account", with_clock):
            yield Clock(file)
