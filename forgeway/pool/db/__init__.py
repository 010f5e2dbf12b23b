"""Connections, transactions, retries, migrations and the embedded Postgres."""

from .database import Database, Record, Transaction
from .part import Context, Part, long_transactional, retried, transactional
from .server import Connection

__all__ = [
    "Connection",
    "Context",
    "Database",
    "Part",
    "Record",
    "Transaction",
    "long_transactional",
    "retried",
    "transactional",
]
