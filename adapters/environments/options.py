"""Reads the `OPTION=VALUE` pairs of a source. An adapter takes its own out, and hands the rest to its library."""

import difflib
from collections.abc import Collection
from typing import Any

from forgeway import ForgewayError


def take_count(options: dict[str, Any], name: str, *, least: int = 1) -> int | None:
    value = options.pop(name, None)
    if value is not None and (type(value) is not int or value < least):
        raise ForgewayError(f"the option {name} must be a whole number of at least {least}, not {value!r}")
    return value


def take_share(options: dict[str, Any], name: str) -> float | None:
    value = options.pop(name, None)
    if value is not None and not (isinstance(value, float) and 0 < value < 1):
        raise ForgewayError(f"the option {name} must be a share between 0 and 1, such as 0.2, not {value!r}")
    return value


def check_name(name: str, known: Collection[str], kind: str) -> None:
    if name not in known:
        closest = difflib.get_close_matches(name, known, n=3, cutoff=0)
        raise ForgewayError(f"there is no {kind} {name!r}; the closest are {', '.join(closest)}")
