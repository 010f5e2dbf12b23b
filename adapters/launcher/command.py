"""`forgeway run` and `forgeway eval`.

Invariant: the task files, the program and the flags are checked before a stack is started or a group is opened.
"""

import json
import os
import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from forgeway import ForgewayError
from forgeway.commands.options import EXPERIMENT, HOME, MODEL, PORT, Flags, shared
from forgeway.up.open_files import USUAL_LIMIT, allow_open_files

from . import evaluation, options
from .argv import is_isolated
from .checks.running_gateway import check_running_gateway
from .display import Display
from .dry_run import dry_run_task
from .episode import Program
from .gateway import find_or_start
from .periodic_eval import PeriodicEval
from .session import Session, SessionOptions, run_session
from .tasks.files import all_tasks, read_task_files
from .training import Plan, digest, train

T = TypeVar("T")

# Only this run sends groups to a stack that it starts, so the trainer need not wait to fill the last batch.
_STACK_DEFAULTS = {"train.flush_seconds": 2}
# An episode holds a socket to its reaper, and up to two to the gateway.
_FILES_PER_EPISODE, _OTHER_FILES = 3, 32
_NO_ISOLATION = (
    "warning: the agent is not isolated: unless its command changes the user or starts a container, it can read the "
    "tasks' answers and the admin key. See Isolation in docs/guides/run.md"
)


@shared(MODEL, EXPERIMENT, HOME, PORT)
def run(
    flags: Flags,
    arguments: options.Arguments,
    scaffold: options.Scaffold = "sdk",
    setup: options.Setup = None,
    verify: options.Verify = None,
    teardown: options.Teardown = None,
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
    """Train any agent program on files of tasks. The same command again resumes.

    Examples:
      forgeway run tasks.jsonl --dry-run -- python agent.py {prompt}
      forgeway run tasks.jsonl --verify ./verify.sh --epochs 3 \\
        --set train.learning_rate=2e-4 -- python agent.py {prompt}
    """
    names, agent = options.split_arguments(arguments, sys.argv)
    files = read_task_files(names)
    eval_tasks = all_tasks(read_task_files(held_out or []))
    if gate and len(eval_tasks) < 2:
        raise ForgewayError("--gate needs at least two tasks to judge by; name a file of them with --eval")
    typed = Program(agent, scaffold, setup, verify, teardown, timeout, hook_timeout)
    program = options.prepare_program(typed, [*all_tasks(files), *eval_tasks], needs_verifier=not dry_run)
    plan = Plan(
        run=digest(agent, scaffold, setup, verify),
        files=files,
        epochs=epochs,
        group_size=group_size,
        rest_epochs=rest_epochs,
        restart=restart,
        periodic_eval=PeriodicEval(tasks=eval_tasks, samples=samples, every=eval_every, gate=gate)
        if eval_tasks
        else None,
    )
    overrides = {"train.max_steps": max_steps, "gateway.promote": "manual" if gate else None}
    settings = flags.load(overrides, defaults=_STACK_DEFAULTS)
    chosen = SessionOptions(program=program, settings=settings, concurrency=concurrency, max_calls=max_calls)
    if dry_run:
        _launch(chosen, flags, lambda session: dry_run_task(session, files[0].tasks[0]), trainer=False)
    else:
        _launch(chosen, flags, lambda session: train(session, plan), trainer=True)


@shared(MODEL, EXPERIMENT, HOME, PORT)
def evaluate(
    flags: Flags,
    arguments: options.Arguments,
    versions: Annotated[
        str, typer.Option(help="Numbers or `live`, with commas. The first is the baseline.")
    ] = "0,live",
    samples: Annotated[int, typer.Option(min=1, help="Episodes of each task on each version.")] = 4,
    report: Annotated[Path | None, typer.Option(help="A file for the figures and every reward, as JSON.")] = None,
    scaffold: options.Scaffold = "sdk",
    setup: options.Setup = None,
    verify: options.Verify = None,
    teardown: options.Teardown = None,
    concurrency: options.Concurrency = 8,
    timeout: options.Timeout = 1800,
    hook_timeout: options.HookTimeout = 1800,
    max_calls: options.MaxCalls = None,
) -> None:
    """Compare versions on files of tasks. Nothing is trained.

    Example:
      forgeway eval held-out.jsonl --versions 0,live --verify ./verify.sh \\
        -- python agent.py {prompt}
    """
    names, agent = options.split_arguments(arguments, sys.argv)
    tasks = all_tasks(read_task_files(names))
    program = options.prepare_program(Program(agent, scaffold, setup, verify, teardown, timeout, hook_timeout), tasks)
    wanted = [name.strip().lower() for name in versions.split(",")]
    if not all(name == "live" or (name.isascii() and name.isdigit() and len(name) < 10) for name in wanted):
        raise ForgewayError(f"--versions {versions!r} must be numbers or `live`, with commas, as in 0,live")
    if report and (report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK)):
        raise ForgewayError(f"cannot write the report to {report}; name a file in a folder that exists")

    async def compare(session: Session) -> list[evaluation.Scores]:
        pinned = [session.status["version"] if name == "live" else int(name) for name in wanted]
        if max(pinned) > (newest := session.status["newest_version"]):
            raise ForgewayError(f"there is no version {max(pinned)}; the newest is {newest}")
        if len(set(pinned)) < len(pinned):
            session.display.say(
                f"--versions {versions} is {','.join(map(str, pinned))}; each version is evaluated once"
            )
        return await evaluation.score(session, tasks, pinned, samples)

    settings = flags.load()
    chosen = SessionOptions(program=program, settings=settings, concurrency=concurrency, max_calls=max_calls)
    scores = _launch(chosen, flags, compare, trainer=False)
    evaluation.show(Display(), scores, baseline=scores[0])
    if report:
        report.write_text(json.dumps(evaluation.report(scores, samples), indent=2) + "\n")
    if unscored := next((result for result in scores if not result.means()), None):
        raise ForgewayError(f"every episode on version {unscored.version} ended in an error; see the lines above")


def _launch(chosen: SessionOptions, flags: Flags, work: Callable[[Session], Awaitable[T]], *, trainer: bool) -> T:
    async def check_then_work(session: Session) -> T:
        if not session.gateway.supervise:
            await check_running_gateway(session, flags, training=trainer)
        if not is_isolated(chosen.program.agent):
            session.display.say(_NO_ISOLATION)
        return await work(session)

    display = Display()
    chosen = replace(chosen, concurrency=_concurrency_that_fits(chosen.concurrency, display))
    with find_or_start(chosen.settings, trainer=trainer, on_problem=display.say) as gateway:
        return run_session(chosen, gateway, display, check_then_work)


def _concurrency_that_fits(wanted: int, display: Display) -> int:
    """Raises the limit on open files, for the stack and the agents too. If that is not enough, fewer episodes run."""
    needed = _OTHER_FILES + _FILES_PER_EPISODE * wanted
    allowed = allow_open_files(needed + USUAL_LIMIT)
    fitting = min(wanted, max(1, (allowed - _OTHER_FILES) // _FILES_PER_EPISODE))
    if fitting < wanted:
        display.say(
            f"warning: {fitting} episodes run at once, not {wanted}, because only {allowed} files may be open; "
            f"raise the hard limit (`ulimit -Hn`) to {needed}"
        )
    return fitting
