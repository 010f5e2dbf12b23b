"""Reads task files, and checks each row, wherever it came from.

Invariants:
- Every row is checked before any episode starts.
- A task's key depends on its content and not on its line, so a run resumes after its file is reordered or extended.
"""

import hashlib
import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forgeway.datafiles import TooLarge, open_data
from forgeway.errors import ForgewayError
from forgeway.textfiles import BadLine

from ..rollout import Rollout
from .formats import read_rows, uncompressed_name
from .prompts import prompt_messages, prompt_text
from .values import as_json

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**30
MAX_NAME_LENGTH = 256
_PROBLEMS_SHOWN = 10
_KNOWN_FIELDS = ("prompt", "id", "domain", "env")
_INVALID_IN_ARGV = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    id: str
    domain: str
    prompt: str
    """As one text, even if the row has a list of messages. It and `env` are empty unless the agent is a program."""
    env: Mapping[str, str]
    row: Mapping[str, Any]
    """Every field, for the hooks."""
    key: str
    """A hash of the domain and the row. Identical rows are numbered."""
    where: str
    """The file and the line, for messages."""
    original: Mapping[str, Any] | None = None
    """The row with its Python values, if it came from Python."""
    rollout: Rollout | None = None
    """The function that plays it, if it came from an environment."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The prompt in OpenAI's chat format."""
        return prompt_messages(self.row.get("prompt", self.prompt))


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskFile:
    path: Path | str
    """For tasks that came from no file, a name."""
    weight: float | None
    tasks: Sequence[Task]


@dataclass(frozen=True, kw_only=True)
class RowFormat:
    for_program: bool
    """A program needs a `prompt`, and may have an `env`. A function makes of a row what it likes."""
    fields: Mapping[str, str] = field(default_factory=dict)
    """The column that holds each field, where it has another name."""
    from_python: bool = False

    @property
    def prompt_column(self) -> str | None:
        return self.fields.get("prompt", "prompt" if self.for_program else None)


PROGRAM_ROWS = RowFormat(for_program=True)


def all_tasks(files: Sequence[TaskFile]) -> list[Task]:
    return [task for file in files for task in file.tasks]


def read_task_file(path: Path, weight: float | None = None, row_format: RowFormat = PROGRAM_ROWS) -> TaskFile:
    def placed_rows() -> Iterator[tuple[str, object]]:
        try:
            for place, row in read_rows(file, path, row_format.prompt_column):
                yield f"{path} {place}", row
        except BadLine as error:
            raise _Unreadable(f"{path} {error}") from None

    default_domain = _INVALID_IN_ARGV.sub("\ufffd", uncompressed_name(path).stem)
    try:
        with open_data(path, max_bytes=MAX_FILE_BYTES) as file:
            tasks = parse_rows(placed_rows(), default_domain, row_format)
    except TooLarge:
        raise ForgewayError(f"{path} is over 1 GiB; keep large inputs in files of their own for --setup") from None
    if not tasks:
        raise ForgewayError(f'{path} has no task; write one a line, such as {{"prompt": "Say hello."}}')
    if row_format.for_program and (joined := next((task for task in tasks if len(task.messages) > 1), None)):
        log.warning(
            "%s is the first prompt with several messages. {prompt} joins them into one text; to keep their roles, "
            "have the agent read the file that FORGE_MESSAGES_FILE names",
            joined.where,
        )
    return TaskFile(path=path, weight=weight, tasks=tasks)


class _Unreadable(Exception):
    """No more rows can be read."""


def parse_rows(rows: Iterable[tuple[str, object]], default_domain: str, row_format: RowFormat) -> list[Task]:
    """Each row comes after its place, for messages. The first few bad ones are reported together."""
    tasks: list[Task] = []
    problems: list[str] = []
    repeats: Counter[str] = Counter()
    try:
        for where, row in rows:
            try:
                tasks.append(_parse_task(row, where, default_domain, row_format, repeats))
            except ValueError as error:
                problems.append(f"{where}: {error}")
            if len(problems) == _PROBLEMS_SHOWN:
                problems.append("and perhaps more below")
                break
    except _Unreadable as error:
        problems.append(str(error))
    if problems:
        raise ForgewayError("\n".join(problems))
    return tasks


def _parse_task(value: object, where: str, default_domain: str, row_format: RowFormat, repeats: Counter[str]) -> Task:
    if not isinstance(value, Mapping):
        raise ValueError('a task must be an object, such as {"prompt": "Say hello."}')
    given = _with_fields(value, row_format.fields)
    plain = as_json(given) if row_format.from_python else given
    # Interned, or each row of JSONL would hold its own copy of every field's name.
    row = {sys.intern(_field_name(key)): item for key, item in plain.items()}
    if len(row) < len(given):
        raise ValueError("a field appears twice, in different case; remove one")
    prompt = _parse_prompt(row) if row_format.for_program else ""
    domain = _name_field(row, "domain") or default_domain
    key = hashlib.sha256(json.dumps([domain, row], sort_keys=True).encode()).hexdigest()[:16]
    repeats[key] += 1
    if repeats[key] > 1:
        key += f"-{repeats[key]}"
    env = _parse_env(row.get("env")) if row_format.for_program else {}
    return Task(
        id=_name_field(row, "id") or key,
        domain=domain,
        prompt=prompt,
        env=env,
        row=row | {"env": env} if row_format.for_program and row.get("env") else row,
        key=key,
        where=where,
        original=given if row_format.from_python else None,
    )


def _with_fields(row: Mapping[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    """The row, with each of the named columns under its field's name too."""
    named = {}
    for name, column in fields.items():
        # The headers of a CSV file are read in lower case.
        found = next((spelling for spelling in (column, column.lower()) if spelling in row), None)
        if found is None:
            raise ValueError(f"there is no column {column!r} for --field {name}={column} ({_columns(row)})")
        named[name] = row[found]
    return {**row, **named}


def _parse_prompt(row: Mapping[str, Any]) -> str:
    prompt = "" if row.get("prompt") is None else prompt_text(prompt_messages(row["prompt"]))
    if not prompt.strip():
        advice = "" if "prompt" in row or not row else "; if another column holds it, pass --field prompt=COLUMN"
        raise ValueError(f"`prompt` is missing or empty ({_columns(row)}){advice}")
    return _check_characters(prompt, "`prompt`")


def _columns(row: Mapping[str, Any]) -> str:
    return f"the row has {', '.join(map(repr, row))[:200] or 'no field'}"


def _field_name(key: str) -> str:
    """Our own fields may be written in any case. The user's other fields keep their spelling."""
    name = key.strip().lower()
    return name if name in _KNOWN_FIELDS else key


def _name_field(row: Mapping[str, Any], which: str) -> str:
    value = row.get(which)
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"`{which}` must be text or a number")
    if len(name := str(value).strip()) > MAX_NAME_LENGTH:
        raise ValueError(f"`{which}` has over {MAX_NAME_LENGTH} characters; shorten it")
    return _check_characters(name, f"`{which}`")


def _parse_env(env: object) -> dict[str, str]:
    if isinstance(env, str):
        try:
            env = json.loads(env) if env.strip() else None
        except (ValueError, RecursionError):
            env = []  # refused below
    if env is None:
        return {}
    if not isinstance(env, dict):
        raise ValueError('`env` must be an object of variables, such as {"LEVEL": "3"}')
    for name, value in env.items():
        if not re.fullmatch(r"(?!FORGE(WAY)?_)[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(
                f"{name[:80]!r} in `env` must be a variable's name, and not start with FORGE_ or FORGEWAY_"
            )
        if not isinstance(value, str | int | float):
            raise ValueError(f"{name} in `env` must be text or a number")
    return {
        name: _check_characters(value, f"{name} in `env`") if isinstance(value, str) else json.dumps(value)
        for name, value in env.items()
    }


def _check_characters(text: str, what: str) -> str:
    if found := _INVALID_IN_ARGV.search(text):
        character = "a NUL" if found[0] == "\0" else "half an emoji"
        raise ValueError(f"{what} holds {character} ({found[0]!r}), which no program can be given; remove it")
    return text
