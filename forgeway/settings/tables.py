"""Nested tables, as TOML has them, and the dotted keys that name their values on a command line."""

from collections.abc import Mapping
from typing import Any


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `{"agent.name": "x"}` into `{"agent": {"name": "x"}}`, and drops the values that are None."""
    tables: dict[str, Any] = {}
    for key, value in dotted.items():
        if value is not None:
            for part in reversed(key.split(".")):
                value = {part: value}
            tables = merged(tables, value)
    return tables


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are merged at every depth. Of any other two values, the one in `over` wins."""
    result = dict(under)
    for key, value in over.items():
        both_are_tables = isinstance(value, Mapping) and isinstance(under.get(key), Mapping)
        result[key] = merged(under[key], value) if both_are_tables else value
    return result
