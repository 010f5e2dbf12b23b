"""Reads the settings.

Invariants:
- Each layer overrides the one before: a command's defaults, the file, the environment, named flags, `--set`.
- An error names the setting and where it was given, and never shows the value of a key or of `database_url`.
"""

import functools
import json
import logging
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from .. import textfiles
from ..errors import ForgewayError
from ..spelling import nearest
from .root import Settings
from .running import SettingsFile, digests
from .tables import merged, nested

log = logging.getLogger(__name__)

DEFAULT_FILE = Path("forgeway.toml")
_PREFIX = "FORGEWAY_"
_PARENTS_FILE = "FORGEWAY_PARENTS_FILE"
"""A child process reads no file. This tells it which one its parent read, so that it can notice an edit."""
_HOW_TO_WRITE = {"list_type": ', such as ["a", "b"]', "dict_type": ", such as {name = 1}"}


class _FromEnvironment(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_nested_delimiter="__", env_ignore_empty=True)


def load_settings(
    config: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    assigned: Mapping[str, Any] | None = None,
) -> Settings:
    """The mappings have dotted keys, such as `gateway.port`. None stands for a flag that was not given.

    `assigned` holds the values of `--set`.
    """
    assigned = assigned or {}
    in_file, file = _read_file(config)
    layers = [nested(defaults or {}), in_file, _read_environment(), nested(flags or {}), nested(assigned)]
    try:
        return Settings.model_validate(functools.reduce(merged, layers)).read_from(file)
    except ValidationError as error:
        raise ForgewayError("\n".join(_explain(detail, assigned) for detail in error.errors())) from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """The values of `--set KEY=VALUE`, by dotted key. The last one for a key wins."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or "" in key.split("."):
            raise ForgewayError(f"--set {assignment!r} is not KEY=VALUE; write it as in --set train.learning_rate=2e-4")
        values[key] = _parse_value(key, text)
    return values


def _parse_value(key: str, text: str) -> Any:
    """A value as the settings file would hold it, except that text needs no quotes."""
    # A declared setting converts plain text to its own type, so `experiment=007` stays a name.
    if key in _known_keys() and not text.startswith(("[", "{", '"', "'")):
        return text
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def as_environment(settings: Settings) -> dict[str, str]:
    """The variables that give a child process exactly these settings, whatever file lies in its folder."""
    variables = {"FORGEWAY_CONFIG": os.devnull}
    if settings.file.path:
        variables[_PARENTS_FILE] = json.dumps(asdict(settings.file))
    for key, value in settings:
        if isinstance(value, BaseModel):
            variables |= {_variable_name((key, name)): _variable_value(item) for name, item in value}
        else:
            variables[_variable_name((key,))] = _variable_value(value)
    return variables


def _variable_value(value: object) -> str:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if isinstance(value, str | Path):
        return str(value)
    return "" if value is None else json.dumps(to_jsonable_python(value))


def _read_file(config: Path | None) -> tuple[dict[str, Any], SettingsFile]:
    named = config or os.environ.get("FORGEWAY_CONFIG")
    if not named and not DEFAULT_FILE.exists():
        return {}, SettingsFile(str(DEFAULT_FILE.absolute()))
    path = Path(named or DEFAULT_FILE)
    try:
        tables = tomllib.loads(textfiles.decode(path.read_bytes(), path))
    except OSError as error:
        raise ForgewayError(f"cannot read the settings file {path}: {error.strerror}; check --config") from None
    except tomllib.TOMLDecodeError as error:
        raise ForgewayError(f'{path} is not valid TOML: {error}. Write key = value, with text in "quotes"') from None
    if path.is_file():
        return tables, SettingsFile(str(path.absolute()), digests(tables))
    # A pipe cannot be read again, and a child process is given the null device.
    return tables, SettingsFile(**json.loads(os.environ.get(_PARENTS_FILE, "{}")))


def _read_environment() -> dict[str, Any]:
    # Only a warning, and only for a near miss: Kubernetes, for one, sets FORGEWAY_ variables of its own.
    known = [_variable_name(key.split(".")).removeprefix(_PREFIX) for key in _known_keys()]
    for variable in os.environ:
        name = variable.removeprefix(_PREFIX)
        unknown = variable.startswith(_PREFIX) and "__" not in name and name not in known
        if unknown and (meant := nearest(name, known, cutoff=0.8)):
            log.warning("%s is not a setting and is ignored; did you mean %s?", variable, _PREFIX + meant)
    try:
        return EnvSettingsSource(_FromEnvironment)()
    except SettingsError as error:
        raise ForgewayError(
            f"a FORGEWAY_ variable cannot be read ({error}); write lists and tables as JSON, "
            "such as FORGEWAY_ENGINE__URLS='[\"http://127.0.0.1:8000\"]'"
        ) from None


def _variable_name(path: Sequence[str | int]) -> str:
    return _PREFIX + "__".join(str(part) for part in path[:2]).upper()


def _known_keys(table: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    for name, field in table.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _known_keys(field.annotation, f"{prefix}{name}.")


def _explain(detail: ErrorDetails, assigned: Iterable[str]) -> str:
    key = ".".join(str(part) for part in detail["loc"])
    variable = _variable_name(detail["loc"])
    if any(_overlap(key, other) for other in assigned):
        where = "--set"
    elif os.environ.get(variable):
        where = variable
    else:
        where = "the settings file or the flags"

    if detail["type"] == "extra_forbidden":
        meant = _meant_key(key)
        advice = f"did you mean {meant}?" if meant else "docs/reference/settings.md lists the settings"
        return f"unknown setting {key} in {where}; {advice}"
    if detail["type"] == "model_type":
        return f"bad setting {key} = {detail['input']!r} in {where}: it is a table, so name one of its keys, as in {key}.KEY"
    reason = detail["msg"].removeprefix("Value error, ") + _HOW_TO_WRITE.get(detail["type"], "")
    # A provider's key may have been pasted into an upstream's URL, or in the place of its variable's name.
    may_be_secret = key.endswith(("_key", "database_url")) or key.startswith("upstreams")
    value = "" if may_be_secret else f" = {detail['input']!r}"
    return f"bad setting {key}{value} in {where}: {reason[:1].lower()}{reason[1:]}"


def _overlap(key: str, other: str) -> bool:
    """Whether the two are the same key, or one is a table that holds the other."""
    return all(mine == theirs for mine, theirs in zip(key.split("."), other.split("."), strict=False))


def _meant_key(key: str) -> str | None:
    """The setting with the nearest name, in whichever table. Tables are not compared, or siblings would all be near."""
    table, _, name = key.rpartition(".")
    # The key's own table comes last, so that it wins where two tables have the same name, such as `port`.
    known = sorted(_known_keys(), key=lambda other: other.rpartition(".")[0] == table)
    by_name = {other.rpartition(".")[2]: other for other in known}
    meant = "learning_rate" if name == "lr" else nearest(name, by_name)
    return by_name[meant] if meant else None
