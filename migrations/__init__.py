"""Alembic revisions of the pool. Private."""
