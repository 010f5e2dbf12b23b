"""Reads tasks from wherever the user has them: files, environments, or dicts in memory.

Invariant: no two tasks of one domain have the same id.
"""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forgeway import ForgewayError

from .environments import MODULES, Split, is_environment, load_environment
from .files import MAX_NAME_LENGTH, PROGRAM_ROWS, RowFormat, Task, TaskFile, all_tasks, parse_rows, read_task_file

Source = str | os.PathLike[str] | Mapping[str, Any]
"""`FILE`, `PREFIX:NAME`, either with `:WEIGHT`, or one task."""

MAX_TASKS_IN_MEMORY = 1_000_000
"""So that a generator which never ends is refused."""


def read_sources(
    sources: Iterable[Source], row_format: RowFormat = PROGRAM_ROWS, split: Split = "train"
) -> list[TaskFile]:
    files, rows = [], []
    for source in _bounded(sources, "the iterable of tasks"):
        if isinstance(source, str | os.PathLike):
            files.append(_read_named(os.fspath(source), row_format, split))
        else:
            rows.append(source)
    if rows:
        name = "tasks" if split == "train" else "held-out tasks"
        files.append(TaskFile(path=name, weight=None, tasks=_parse_dicts(rows, name, "default", row_format)))
    _check_ids(all_tasks(files))
    return files


def _read_named(argument: str, row_format: RowFormat, split: Split) -> TaskFile:
    source, weight = _split_weight(argument)
    if not is_environment(source):
        _check_exists(source)
        return read_task_file(Path(source), weight, row_format)
    name, environment = load_environment(source, split)
    tasks = _parse_dicts(_bounded(environment.tasks, name), name, name[:MAX_NAME_LENGTH], row_format)
    if not tasks:
        raise ForgewayError(f"{source} has no task in its {split} split")
    return TaskFile(path=name, weight=weight, tasks=[replace(task, rollout=environment.rollout) for task in tasks])


def _check_exists(source: str) -> None:
    """The text may be a prompt or a misspelt environment. `Path.exists` raises if it is too long for a file's name."""
    if not os.path.exists(source):  # noqa: PTH110
        prefixes = ", ".join(f"{prefix}:…" for prefix in MODULES)
        raise ForgewayError(
            f"cannot read {source[:200]}: no such file was found; name a task file or an environment ({prefixes}), "
            'or in Python pass dicts such as {"prompt": "Say hello."}'
        )


def _bounded(items: Iterable[Source], name: str) -> list[Source]:
    taken = list(itertools.islice(items, MAX_TASKS_IN_MEMORY + 1))
    if len(taken) > MAX_TASKS_IN_MEMORY:
        raise ForgewayError(f"{name} has over {MAX_TASKS_IN_MEMORY:,} tasks; take fewer, as with itertools.islice")
    return taken


def _parse_dicts(rows: Sequence[object], name: str, domain: str, row_format: RowFormat) -> list[Task]:
    placed = ((f"{name}[{index}]", row) for index, row in enumerate(rows))
    return parse_rows(placed, domain, replace(row_format, from_python=True))


def _split_weight(argument: str) -> tuple[str, float | None]:
    name, colon, written = argument.rpartition(":")
    try:
        weight = float(written)
    except ValueError:
        weight = math.nan
    # An environment's own name may hold a colon, so only a number after it is a weight.
    names_environment = is_environment(name) and not math.isnan(weight)
    names_file = os.path.isfile(name) and not os.path.exists(argument)  # noqa: PTH110, PTH113
    if not colon or not (names_environment or names_file):
        return argument, None
    if not 0 < weight < math.inf:
        raise ForgewayError(f"the weight in {argument} must be a number above 0, as in {name}:2 or {name}:0.5")
    return name, weight


def _check_ids(tasks: Sequence[Task]) -> None:
    seen: dict[tuple[str, str], Task] = {}
    for task in tasks:
        if (first := seen.setdefault((task.domain, task.id), task)) is not task:
            raise ForgewayError(
                f"{task.where}: the task {task.id!r} of the domain {task.domain!r} is also at {first.where}; "
                "give each task an id of its own, and each file once"
            )
