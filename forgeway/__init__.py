"""Forgeway turns any LLM agent into a reinforcement-learning loop.

Public are the names below, and those that the docs give for `forgeway.trainer` and `forgeway.adapters`. Every other
module and name is private, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ForgewayError

if TYPE_CHECKING:
    from .client import AsyncClient, Client, ControlError

__version__ = "0.2.0"
__all__ = [
    "AsyncClient",
    "Client",
    "ControlError",
    "Episode",
    "Evaluation",
    "ForgewayError",
    "TrainResult",
    "evaluate",
    "train",
]

_CLIENT_NAMES = ("AsyncClient", "Client", "ControlError")


def __getattr__(name: str) -> Any:
    # These are imported on first use, so that the trainer's code runs without their HTTP and JSON libraries.
    if name in __all__:
        module = "forgeway.client" if name in _CLIENT_NAMES else "forgeway.adapters.launcher.api"
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
