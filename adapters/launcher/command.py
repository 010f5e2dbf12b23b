"""`forgeway run` and `forgeway eval`: they read the command line, and hand the job to the driver."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from forgeway import ForgewayError
from forgeway.commands.options import EXPERIMENT, HOME, MODEL, PORT, Flags, shared
from forgeway.up.imports import load_function

from . import options
from .driver import Driver
from .executors import Executor
from .executors.choice import function_executor, program_executor
from .program.episode import Program
from .sandbox.choice import Sandbox
from .tasks.files import RowFormat, Task, TaskFile, all_tasks
from .tasks.sources import read_sources
from .training import Plan


@shared(MODEL, EXPERIMENT, HOME, PORT)
def run(
    flags: Flags,
    arguments: options.Arguments,
    rollout: options.Rollout = None,
    fields: options.Fields = None,
    scaffold: options.Scaffold = "sdk",
    setup: options.Setup = None,
    verify: options.Verify = None,
    teardown: options.Teardown = None,
    sandbox: options.Sandbox = None,
    sandbox_show: options.SandboxShow = None,
    sandbox_hide: options.SandboxHide = None,
    ray: options.Ray = None,
    concurrency: options.Concurrency = 8,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the tasks.")] = 1,
    group_size: Annotated[
        int | None, typer.Option(min=1, help="Episodes per task; by default window.group_size.")
    ] = None,
    timeout: options.Timeout = 1800,
    hook_timeout: options.HookTimeout = 1800,
    max_calls: options.MaxCalls = None,
    max_steps: Annotated[int | None, typer.Option(min=0, help="The step at which to stop.")] = None,
    rest_epochs: Annotated[int, typer.Option(min=0, help="Epochs that a task sits out after equal rewards.")] = 0,
    held_out: Annotated[list[str] | None, typer.Option("--eval", help="Tasks to evaluate on; repeatable.")] = None,
    eval_every: Annotated[int, typer.Option(min=1, help="Steps between evaluations.")] = 10,
    samples: Annotated[int, typer.Option(min=1, help="Episodes of each task in an evaluation.")] = 4,
    gate: Annotated[bool, typer.Option("--gate", help="Serve no version that is worse on the --eval tasks.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Run one episode without training, and print its transcript.")
    ] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Start the tasks over. The weights stay.")] = False,
) -> None:
    """Train any agent program or rollout function on files of tasks. The same command again resumes.

    Examples:
      forgeway run tasks.jsonl --rollout rollout:rollout --epochs 3
      forgeway run tasks.jsonl --dry-run -- python agent.py {prompt}
      forgeway run tasks.jsonl --verify ./verify.sh --epochs 3 \\
        --set train.learning_rate=2e-4 -- python agent.py {prompt}
    """
    names, agent = options.split_arguments(arguments, sys.argv, has_rollout=bool(rollout))
    row_format = RowFormat(for_program=bool(agent), fields=options.parse_fields(fields))
    files = read_sources(names, row_format, "train")
    eval_files = read_sources(held_out or [], row_format, "eval")
    eval_tasks = all_tasks(eval_files)
    isolation = _sandbox(sandbox, sandbox_show or [], sandbox_hide or [], [*files, *eval_files])
    program = Program(agent, scaffold, setup, verify, teardown, timeout, hook_timeout, isolation)
    executor = _executor(program, rollout, ray, [*all_tasks(files), *eval_tasks], needs_verifier=not dry_run)
    plan = Plan(
        files=files,
        epochs=epochs,
        group_size=group_size,
        rest_epochs=rest_epochs,
        restart=restart,
        eval_tasks=eval_tasks,
        eval_every=eval_every,
        samples=samples,
        gate=gate,
    )
    driver = Driver(executor=executor, flags=flags, concurrency=concurrency, max_calls=max_calls)
    driver.train(plan, max_steps=max_steps, dry_run=dry_run)


@shared(MODEL, EXPERIMENT, HOME, PORT)
def evaluate(
    flags: Flags,
    arguments: options.Arguments,
    rollout: options.Rollout = None,
    fields: options.Fields = None,
    versions: Annotated[
        str, typer.Option(help="Numbers or `live`, with commas. The first is the baseline.")
    ] = "0,live",
    samples: Annotated[int, typer.Option(min=1, help="Episodes of each task on each version.")] = 4,
    report: Annotated[Path | None, typer.Option(help="A file for the figures and every reward, as JSON.")] = None,
    scaffold: options.Scaffold = "sdk",
    setup: options.Setup = None,
    verify: options.Verify = None,
    teardown: options.Teardown = None,
    sandbox: options.Sandbox = None,
    sandbox_show: options.SandboxShow = None,
    sandbox_hide: options.SandboxHide = None,
    ray: options.Ray = None,
    concurrency: options.Concurrency = 8,
    timeout: options.Timeout = 1800,
    hook_timeout: options.HookTimeout = 1800,
    max_calls: options.MaxCalls = None,
) -> None:
    """Compare versions on files of tasks. Nothing is trained.

    Examples:
      forgeway eval held-out.jsonl --rollout rollout:rollout
      forgeway eval held-out.jsonl --versions 0,live --verify ./verify.sh \\
        -- python agent.py {prompt}
    """
    names, agent = options.split_arguments(arguments, sys.argv, has_rollout=bool(rollout))
    row_format = RowFormat(for_program=bool(agent), fields=options.parse_fields(fields))
    files = read_sources(names, row_format, "eval")
    tasks = all_tasks(files)
    isolation = _sandbox(sandbox, sandbox_show or [], sandbox_hide or [], files)
    program = Program(agent, scaffold, setup, verify, teardown, timeout, hook_timeout, isolation)
    executor = _executor(program, rollout, ray, tasks, needs_verifier=True)
    driver = Driver(executor=executor, flags=flags, concurrency=concurrency, max_calls=max_calls)
    driver.evaluate(tasks, versions.split(","), samples, report)


def _sandbox(written: str | None, shown: list[Path], hidden: list[Path], files: Sequence[TaskFile]) -> Sandbox | None:
    if written is None:
        if shown or hidden:
            raise ForgewayError("--sandbox-show and --sandbox-hide need a sandbox; add --sandbox bwrap")
        return None
    task_files = [file.path for file in files if isinstance(file.path, Path) and file.path.is_file()]
    return Sandbox.parse(written, shown=shown, hidden=[*hidden, *task_files])


def _executor(
    program: Program, rollout: str | None, ray: str | None, tasks: Sequence[Task], *, needs_verifier: bool
) -> Executor:
    if program.agent:
        return program_executor(ray, program, tasks, needs_verifier=needs_verifier)
    if program.sandbox:
        raise ForgewayError(
            "--sandbox is for an agent's command, which goes after `--`; a rollout function is your own code, and has "
            "to isolate what it runs"
        )
    if program.setup or program.verify or program.teardown or program.scaffold != "sdk":
        raise ForgewayError(
            "--setup, --verify, --teardown and --scaffold are for an agent's command, which goes after `--`; "
            "a rollout function does their work itself"
        )
    return function_executor(ray, load_function(rollout) if rollout else None, tasks, program.timeout)
