"""Python values as JSON, for the tasks and the metadata that a user's own code builds.

Invariant: equal values give the same JSON in every process, since a task's key is a hash of it.
"""

import json
import re
from collections.abc import Mapping, Set
from typing import Any

_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-f]+>")


def as_json(value: object) -> Any:
    """A copy that holds only JSON's types, with null for NaN and the infinities. Raises ValueError if there is none."""
    try:
        return json.loads(json.dumps(value, default=_simpler), parse_constant=lambda _: None)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _simpler(value: Any) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if _MEMORY_ADDRESS.search(text := str(value)):
        raise TypeError(f"{text[:80]} cannot be stored, so use plain data such as text, numbers, lists and dicts")
    return text
