"""A gateway on its own embedded Postgres, and the CPU time that the two use."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from forgeway.pool import EmbeddedPostgres
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import Gateway, make_settings


def cpu_seconds(pid: int) -> float:
    """Of a process and all its descendants, living and ended."""
    root, total = psutil.Process(pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Served(NamedTuple):
    gateway: Gateway
    postgres_pid: int

    def cpu(self) -> tuple[float, float]:
        """The gateway's seconds, and Postgres'."""
        return cpu_seconds(self.gateway.process.pid), cpu_seconds(self.postgres_pid)

    def database_bytes(self) -> int:
        return self.gateway.sql("SELECT pg_database_size(current_database()) AS size")[0]["size"]


@contextmanager
def served(engine: ScriptedEngine, **overrides: Any) -> Iterator[Served]:
    """Postgres has its default settings: every call waits for the disk."""
    with tempfile.TemporaryDirectory() as folder, EmbeddedPostgres(Path(folder)) as postgres:
        own = {"home": folder, "database_url": postgres.url, "engine.urls": [engine.url], "window.capacity": 10_000}
        # With a variable of Python's own, it starts as a user's does. A fork would pay for copying its parent's pages.
        with Gateway(make_settings(own | overrides), engine, PYTHONHASHSEED="random").start() as gateway:
            yield Served(gateway, int((Path(folder) / "postgres/data/postmaster.pid").read_text().split()[0]))
