"""Reading settings: the file, overridden by the environment, overridden by flags."""

import codecs
import difflib
import json
import logging
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from ..errors import ForgewayError
from .root import Settings

log = logging.getLogger(__name__)

DEFAULT_FILE = Path("forgeway.toml")


class _FromEnvironment(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix="FORGEWAY_", env_nested_delimiter="__", env_ignore_empty=True)


def load_settings(
    config: Path | None = None, flags: Mapping[str, Any] | None = None, *, defaults: Mapping[str, Any] | None = None
) -> Settings:
    """`flags` and `defaults` have dotted keys, such as `gateway.port`. A value of None is a flag that was not given."""
    values: dict[str, Any] = {}
    for layer in (_nest(defaults or {}), _read_file(config), _read_environment(), _nest(flags or {})):
        values = _merge(values, layer)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise ForgewayError("\n".join(_explain(detail) for detail in error.errors())) from None


def as_environment(settings: Settings) -> dict[str, str]:
    """The variables that give a child process exactly these settings, whatever file lies in its folder."""
    variables = {"FORGEWAY_CONFIG": os.devnull}
    for key, value in settings:
        if isinstance(value, BaseModel):
            variables |= {_variable((key, name)): _text(item) for name, item in value}
        else:
            variables[_variable((key,))] = _text(value)
    return variables


def _text(value: object) -> str:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if isinstance(value, str | Path):
        return str(value)
    return "" if value is None else json.dumps(to_jsonable_python(value))


def _read_file(config: Path | None) -> dict[str, Any]:
    named = config or os.environ.get("FORGEWAY_CONFIG")
    if not named and not DEFAULT_FILE.exists():
        return {}
    path = Path(named or DEFAULT_FILE)
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise ForgewayError(f"cannot read the settings file {path}: {error.strerror}; check --config") from None
    except UnicodeDecodeError:
        raise ForgewayError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ForgewayError(f'{path} is not valid TOML: {error}. Write key = value, with text in "quotes"') from None


def _read_environment() -> dict[str, Any]:
    # Only a warning, and only for a near miss: Kubernetes, for one, sets FORGEWAY_ variables of its own.
    known = [_variable(tuple(key.split("."))) for key in _known_keys()]
    for name in os.environ:
        if name.startswith("FORGEWAY_") and "__" not in name and name not in known:
            typed = {one.removeprefix("FORGEWAY_"): one for one in known}
            for nearest in difflib.get_close_matches(name.removeprefix("FORGEWAY_"), typed, n=1, cutoff=0.8):
                log.warning("%s is not a setting and is ignored; did you mean %s?", name, typed[nearest])
    try:
        return EnvSettingsSource(_FromEnvironment)()
    except SettingsError as error:
        raise ForgewayError(
            f"a FORGEWAY_ variable cannot be read ({error}); write lists and tables as JSON, "
            "such as FORGEWAY_ENGINE__URLS='[\"http://127.0.0.1:8000\"]'"
        ) from None


def _nest(dotted: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in dotted.items():
        if value is not None:
            for part in reversed(key.split(".")):
                value = {part: value}
            nested = _merge(nested, value)
    return nested


def _merge(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both_tables else value
    return merged


def _variable(path: tuple[str | int, ...]) -> str:
    return "FORGEWAY_" + "__".join(str(part) for part in path[:2]).upper()


def _known_keys(table: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    for name, field in table.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _known_keys(field.annotation, f"{prefix}{name}.")


def _explain(detail: ErrorDetails) -> str:
    path = detail["loc"]
    key = ".".join(str(part) for part in path)
    where = _variable(path) if os.environ.get(_variable(path)) else "the settings file or the flags"
    if detail["type"] == "extra_forbidden":
        known = list(_known_keys())
        misplaced = [name for name in known if name.rpartition(".")[2] == path[-1]]
        nearest = misplaced or difflib.get_close_matches(key, known, n=1, cutoff=0)
        return f"unknown setting {key} in {where}; did you mean {nearest[0]}?"
    reason = detail["msg"].removeprefix("Value error, ")
    value = "" if key.endswith(("_key", "database_url")) else f" = {detail['input']!r}"
    return f"bad setting {key}{value} in {where}: {reason[:1].lower()}{reason[1:]}"
