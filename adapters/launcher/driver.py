"""The two jobs, training and evaluation, as the commands and the Python functions both do them.

Invariant: the tasks, the executor and the options are checked before a stack is started or a group is opened.
"""

import json
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from forgeway import ForgewayError
from forgeway.commands.options import Flags
from forgeway.settings import Settings
from forgeway.up.open_files import USUAL_LIMIT, allow_open_files

from . import evaluation, training
from .checks.running_gateway import check_running_gateway
from .display import Display
from .dry_run import dry_run_task
from .executors import Executor
from .gateway import LauncherClient, find_or_start
from .interrupts import run_interruptibly
from .session import Session, SessionOptions
from .tasks.files import Task

T = TypeVar("T")

# Only this run sends groups to a stack that it starts, so the trainer need not wait to fill the last batch.
_STACK_DEFAULTS = {"train.flush_seconds": 2}
_OTHER_FILES = 32


@dataclass(frozen=True, kw_only=True)
class Driver:
    executor: Executor
    flags: Flags
    concurrency: int
    max_calls: int | None

    def train(self, plan: training.Plan, *, max_steps: int | None, dry_run: bool) -> training.TrainResult:
        if plan.gate and len(plan.eval_tasks) < 2:
            raise ForgewayError("--gate needs at least two tasks to judge by; name a file of them with --eval")
        overrides = {"train.max_steps": max_steps, "gateway.promote": "manual" if plan.gate else None}
        settings = self.flags.load(overrides, defaults=_STACK_DEFAULTS)
        if dry_run:
            return self._launch(settings, lambda session: dry_run_task(session, plan.files[0].tasks[0]), trainer=False)
        return self._launch(settings, lambda session: training.train(session, plan), trainer=True)

    def evaluate(
        self, tasks: Sequence[Task], versions: Sequence[int | str], samples: int, report: Path | None
    ) -> list[evaluation.Evaluation]:
        """Returns one result for each of `versions`, even if two of them name the same one."""
        wanted = [str(name).strip().lower() for name in versions]
        written = ",".join(wanted)
        if not wanted or not all(map(_is_version, wanted)):
            raise ForgewayError(f"--versions {written!r} must be numbers or `live`, with commas, as in 0,live")
        if report and (report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK)):
            raise ForgewayError(f"cannot write the report to {report}; name a file in a folder that exists")

        async def compare(session: Session) -> tuple[list[int], list[evaluation.Scores]]:
            pinned = [session.status["version"] if name == "live" else int(name) for name in wanted]
            if max(pinned) > (newest := session.status["newest_version"]):
                raise ForgewayError(f"there is no version {max(pinned)}; the newest is {newest}")
            if len(set(pinned)) < len(pinned):
                session.display.say(
                    f"--versions {written} is {','.join(map(str, pinned))}; each version is evaluated once"
                )
            return pinned, await evaluation.score(session, tasks, pinned, samples)

        pinned, scores = self._launch(self.flags.load(), compare, trainer=False)
        evaluation.show(Display(), scores, baseline=scores[0])
        if report:
            report.write_text(json.dumps(evaluation.report(scores, samples), indent=2) + "\n")
        if unscored := next((result for result in scores if not result.means()), None):
            raise ForgewayError(f"every episode on version {unscored.version} ended in an error; see the lines above")
        by_version = {result.version: result.summary(baseline=scores[0]) for result in scores}
        return [by_version[version] for version in pinned]

    def _launch(self, settings: Settings, work: Callable[[Session], Awaitable[T]], *, trainer: bool) -> T:
        display = Display()
        concurrency = self._concurrency_that_fits(display)
        options = SessionOptions(
            executor=self.executor, settings=settings, concurrency=concurrency, max_calls=self.max_calls
        )

        async def check(session: Session) -> None:
            if not session.gateway.supervise:
                await check_running_gateway(session, self.flags, training=trainer)

        async def main() -> T:
            with display:
                async with LauncherClient(gateway.url, gateway.admin_key) as client:
                    return await Session(options, gateway, client, display).run(check, work)

        with find_or_start(settings, trainer=trainer, on_problem=display.say) as gateway:
            return run_interruptibly(main())

    def _concurrency_that_fits(self, display: Display) -> int:
        """Raises the limit on open files, for the stack and the agents too. If that is too little, fewer episodes run."""
        wanted, per_episode = self.concurrency, self.executor.open_files
        needed = _OTHER_FILES + per_episode * wanted
        allowed = allow_open_files(needed + USUAL_LIMIT)
        if allowed >= needed:
            return wanted
        fitting = max(1, (allowed - _OTHER_FILES) // max(per_episode, 1))
        display.say(
            f"warning: {fitting} episodes run at once, not {wanted}, because only {allowed} files may be open; "
            f"raise the hard limit (`ulimit -Hn`) to {needed}"
        )
        return fitting


def _is_version(name: str) -> bool:
    return name == "live" or (name.isascii() and name.isdigit() and len(name) < 10)
