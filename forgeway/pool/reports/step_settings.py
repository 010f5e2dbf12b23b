"""The settings that the steps ran with, and when each of them changed."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..db import Transaction

MAX_CHANGES = 200

_CHANGED_CONFIGS = """
    SELECT step, config FROM (
        SELECT step, config, lag(config) OVER (ORDER BY step) AS before FROM _steps WHERE step >= :first
    ) steps WHERE config IS DISTINCT FROM before ORDER BY step DESC LIMIT :limit
"""


class SettingValue(NamedTuple):
    first_step: int
    value: Any


async def settings_history(tx: Transaction, first_step: int = 1) -> dict[str, list[SettingValue]]:
    """By dotted name, each value that a setting has had since `first_step`, oldest first.

    A step that does not record a setting, as one of an earlier release may not, says nothing about it.
    """
    history: dict[str, list[SettingValue]] = {}
    for step, config in reversed(await tx.all(_CHANGED_CONFIGS, first=first_step, limit=MAX_CHANGES)):
        in_force = {name: table for name, table in config.items() if name != "configured"}
        for name, value in _flattened(in_force):
            values = history.setdefault(name, [])
            if not values or values[-1].value != value:
                values.append(SettingValue(step, value))
    return history


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
