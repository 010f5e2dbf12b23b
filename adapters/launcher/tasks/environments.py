"""Task sources such as `reasoning-gym:chain_sum,size=200`, where a library supplies the tasks and the rollout function.

Invariant: a library is imported only when a source names it, so each is an optional install.
"""

import importlib
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from forgeway import ForgewayError

from ..rollout import Rollout

Split = Literal["train", "eval"]

MODULES = {
    "harbor": "forgeway.adapters.environments.harbor",
    "reasoning-gym": "forgeway.adapters.environments.reasoning_gym",
    "textarena": "forgeway.adapters.environments.textarena",
    "verifiers": "forgeway.adapters.environments.verifiers",
}
"""By the prefix that names it, each module that has `load(name, options, split) -> Environment`."""
_WHERE_TO_INSTALL = {"harbor": " and with Python 3.12 or later"}


@dataclass(frozen=True, kw_only=True)
class Environment:
    tasks: Iterable[Mapping[str, Any]]
    """The same rows every time, so that a run resumes. If the environment is split, the two parts share none."""
    rollout: Rollout


def is_environment(source: str) -> bool:
    prefix, colon, _ = source.partition(":")
    return bool(colon) and prefix in MODULES


def load_environment(source: str, split: Split) -> tuple[str, Environment]:
    """`source` is `PREFIX:NAME`, and then any number of `,OPTION=VALUE`. Returns it without those, and what it names."""
    prefix, _, rest = source.partition(":")
    name, *assignments = re.split(r",(?=[\w.-]+=)", rest)
    options = {key: _parse_value(text) for key, _, text in (one.partition("=") for one in assignments)}
    try:
        environment: Environment = importlib.import_module(MODULES[prefix]).load(name, options, split)
    except ModuleNotFoundError as error:
        raise ForgewayError(
            f"{prefix}:{name} needs the module {error.name}; in Forgeway's folder{_WHERE_TO_INSTALL.get(prefix, '')}, "
            f'run: pip install ".[{prefix}]"'
        ) from None
    return f"{prefix}:{name}", environment


def _parse_value(text: str) -> Any:
    """As TOML reads it, except that text needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
