"""`forgeway.train` and `forgeway.evaluate`: the commands `run` and `eval`, with their flags as keyword arguments."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from forgeway import ForgewayError
from forgeway.commands.options import EXPERIMENT, HOME, MODEL, PORT, Flags

from .driver import Driver
from .evaluation import Evaluation
from .executors.choice import function_executor
from .rollout import Episode, Rollout
from .tasks.environments import Split
from .tasks.files import RowFormat, TaskFile, all_tasks
from .tasks.sources import Source, read_sources
from .training import Plan, TrainResult

__all__ = ["Episode", "Evaluation", "TrainResult", "evaluate", "train"]

FilePath = str | os.PathLike[str]
Tasks = FilePath | Iterable[Source]


def train(
    tasks: Tasks,
    rollout: Rollout | None = None,
    *,
    epochs: int = 1,
    group_size: int | None = None,
    concurrency: int = 8,
    timeout: float = 1800,
    max_calls: int | None = None,
    ray: str | None = None,
    max_steps: int | None = None,
    rest_epochs: int = 0,
    eval_tasks: Tasks | None = None,
    eval_every: int = 10,
    samples: int = 4,
    gate: bool = False,
    dry_run: bool = False,
    restart: bool = False,
    field: Mapping[str, str] | None = None,
    model: FilePath | None = None,
    experiment: str | None = None,
    home: FilePath | None = None,
    port: int | None = None,
    config: FilePath | None = None,
    set: Mapping[str, Any] | None = None,
) -> TrainResult:
    """Trains the model on `tasks`, and returns when the last of them has been trained. The same call again resumes.

    `tasks` is an iterable of dicts, or the files and environments that `forgeway run` takes. `rollout(task, episode)`
    may be async. It calls the model at `episode.base_url` with `episode.api_key`, and returns the reward. An exception
    fails its episode. An environment brings its own rollout function.

    The other arguments are the flags of `forgeway run`. `eval_tasks` is `--eval`, and `field` and `set` are dicts, as
    in `set={"train.learning_rate": 2e-4}`. If no gateway is running, Forgeway is started, and stopped at the end.
    """
    _check_counts(1, epochs=epochs, concurrency=concurrency, eval_every=eval_every, samples=samples)
    _check_counts(1, **_given(group_size=group_size, max_calls=max_calls))
    _check_counts(0, rest_epochs=rest_epochs, **_given(max_steps=max_steps))
    files = _read(tasks, field, "train", name="tasks")
    held_out = [] if eval_tasks is None else all_tasks(_read(eval_tasks, field, "eval", name="eval_tasks"))
    executor = function_executor(ray, rollout, [*all_tasks(files), *held_out], _seconds(timeout))
    plan = Plan(
        files=files,
        epochs=epochs,
        group_size=group_size,
        rest_epochs=rest_epochs,
        restart=restart,
        eval_tasks=held_out,
        eval_every=eval_every,
        samples=samples,
        gate=gate,
    )
    flags = _flags(model, experiment, home, port, config, set)
    driver = Driver(executor=executor, flags=flags, concurrency=concurrency, max_calls=max_calls)
    return driver.train(plan, max_steps=max_steps, dry_run=dry_run)


def evaluate(
    tasks: Tasks,
    rollout: Rollout | None = None,
    *,
    versions: Sequence[int | Literal["live"]] | int | str = (0, "live"),
    samples: int = 4,
    report: FilePath | None = None,
    concurrency: int = 8,
    timeout: float = 1800,
    max_calls: int | None = None,
    ray: str | None = None,
    field: Mapping[str, str] | None = None,
    model: FilePath | None = None,
    experiment: str | None = None,
    home: FilePath | None = None,
    port: int | None = None,
    config: FilePath | None = None,
    set: Mapping[str, Any] | None = None,
) -> list[Evaluation]:
    """Plays every task `samples` times on each version, and compares each with the first. Nothing is trained.

    It returns one result for each of `versions`. The arguments are those of `train`, and the flags of `forgeway eval`.
    """
    _check_counts(1, samples=samples, concurrency=concurrency, **_given(max_calls=max_calls))
    held_out = all_tasks(_read(tasks, field, "eval", name="tasks"))
    executor = function_executor(ray, rollout, held_out, _seconds(timeout))
    flags = _flags(model, experiment, home, port, config, set)
    driver = Driver(executor=executor, flags=flags, concurrency=concurrency, max_calls=max_calls)
    wanted = str(versions).split(",") if isinstance(versions, int | str) else versions
    return driver.evaluate(held_out, wanted, samples, None if report is None else Path(report))


def _read(tasks: Tasks, fields: Mapping[str, str] | None, split: Split, *, name: str) -> list[TaskFile]:
    advice = 'pass a list of dicts, such as [{"prompt": "Say hello."}], or the name of a file'
    if type(tasks).__name__ == "DataFrame":  # iterating over one gives its columns
        raise ForgewayError(f"`{name}` is a DataFrame; pass its rows as dicts, as with pandas' to_dict('records')")
    sources = [tasks] if isinstance(tasks, str | os.PathLike) else tasks
    try:
        # Not `isinstance`: a data set may be iterable through `__getitem__` alone.
        each = iter(sources)
    except TypeError:
        each = None
    if each is None or isinstance(sources, Mapping):
        raise ForgewayError(f"`{name}` is a {type(tasks).__name__}; {advice}")
    files = read_sources(each, RowFormat(for_program=False, fields=fields or {}), split)
    if not files:
        raise ForgewayError(f"`{name}` is empty, or is a generator that has been used up; {advice}")
    return files


def _flags(
    model: FilePath | None,
    experiment: str | None,
    home: FilePath | None,
    port: int | None,
    config: FilePath | None,
    assigned: Mapping[str, Any] | None,
) -> Flags:
    values = {MODEL: model and os.fspath(model), EXPERIMENT: experiment, HOME: home, PORT: port}
    named = {flag.setting: value for flag, value in values.items() if value is not None}
    return Flags(None if config is None else Path(config), named, assigned or {})


def _given(**values: int | None) -> dict[str, int]:
    return {name: value for name, value in values.items() if value is not None}


def _check_counts(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < least:
            raise ForgewayError(f"`{name}` must be a whole number of at least {least}, not {count!r}")


def _seconds(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ForgewayError(f"`timeout` must be a number of seconds above 0, not {timeout!r}")
    return timeout
