"""Chooses the executor: in this process, or on a Ray cluster.

Invariant: Ray is imported only when `--ray` is given.
"""

import importlib.util
import os
import re
from collections.abc import Sequence

from forgeway import ForgewayError

from ..program.episode import Program
from ..rollout import Rollout
from ..tasks.files import Task
from . import Executor
from .function import FunctionExecutor
from .program import ProgramExecutor


def function_executor(ray: str | None, rollout: Rollout | None, tasks: Sequence[Task], timeout: float) -> Executor:
    if ray is None:
        return FunctionExecutor(rollout, tasks, timeout)
    _prepare_for_ray(ray)
    from ..cluster.executors import RayFunctionExecutor

    return RayFunctionExecutor(ray, rollout, tasks, timeout)


def program_executor(ray: str | None, program: Program, tasks: Sequence[Task], *, needs_verifier: bool) -> Executor:
    if ray is None:
        return ProgramExecutor(program, tasks, needs_verifier=needs_verifier)
    _prepare_for_ray(ray)
    from ..cluster.executors import RayProgramExecutor

    return RayProgramExecutor(ray, program, tasks, needs_verifier=needs_verifier)


def _prepare_for_ray(address: str) -> None:
    # Given some other addresses, such as "local", Ray would start a cluster of its own.
    if not re.fullmatch(r"auto|([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", str(address)):
        raise ForgewayError(f"--ray {address!r} must be `auto`, or the HOST:PORT of the cluster's head")
    if not importlib.util.find_spec("ray"):
        raise ForgewayError('--ray needs Ray; in Forgeway\'s folder, run: pip install ".[ray]"')
    # Or Ray would print a stack trace on SIGTERM, which for us is an orderly stop.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
