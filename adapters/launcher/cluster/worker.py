"""What runs on a node: a Ray actor that plays many episodes at once, with the same code as the launcher would.

Invariant: a node that lacks something that the run needs says so before it plays an episode.
"""

import asyncio
import os
import pickle
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import httpx

import forgeway
from forgeway import ForgewayError
from forgeway.up.open_files import USUAL_LIMIT, allow_open_files

from ...verdict import Verdict
from ..checks.verifier import fingerprint
from ..executors.function import call_rollout
from ..program.episode import EpisodeRunner, Program
from ..program.process import ProcessResult
from ..rollout import Episode, Rollout
from ..tasks.files import Task

T = TypeVar("T")

_OF_THE_MACHINE = ("HOME", "HOSTNAME", "LOGNAME", "TMPDIR", "USER")
_REACH_SECONDS = 20


@dataclass(frozen=True, kw_only=True)
class Job:
    """What every worker is given once."""

    version: str
    folder: Path
    open_files: int
    rollouts: Sequence[bytes] = ()
    """Pickled, so that one which a node cannot load gives an error of ours."""
    program: Program | None = None
    files: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)
    """The fingerprint of each script that the commands name."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class RunnerState:
    """What the launcher reads of an `EpisodeRunner`."""

    results: list[ProcessResult]
    variables: dict[str, str] = field(repr=False)
    left_behind: list[Path]


class Worker:
    def __init__(self) -> None:
        self._runners: dict[str, EpisodeRunner] = {}
        self._steps: dict[str, asyncio.Task[Any]] = {}

    async def prepare(self, job: Job) -> None:
        if job.version != forgeway.__version__:
            raise ForgewayError(f"it has Forgeway {forgeway.__version__}; install {job.version}, as the launcher has")
        with suppress(OSError):
            os.chdir(job.folder)
        allow_open_files(job.open_files + USUAL_LIMIT)
        self._job = job
        self._rollouts = [_load(pickled) for pickled in job.rollouts]
        for path, digest in job.files.items():
            if fingerprint([path]) != digest:
                problem = "differs from the launcher's" if path.is_file() else "is missing"
                raise ForgewayError(f"its {path} {problem}; share that folder between the nodes, or copy it to each")
        if job.program and job.program.sandbox:
            await asyncio.to_thread(job.program.sandbox.check)

    async def why_unreachable(self, gateway: str) -> str | None:
        try:
            async with httpx.AsyncClient(timeout=_REACH_SECONDS, trust_env=gateway.startswith("https")) as client:
                await client.get(f"{gateway}/health")
        except httpx.TransportError as error:
            return str(error) or type(error).__name__
        return None

    async def call(self, rollout: int, task: dict[str, Any], episode: Episode, timeout: float) -> Verdict:
        return await self._step(episode.id, call_rollout(self._rollouts[rollout], task, episode, timeout))

    async def run_agent(self, task: Task, episode: Episode) -> tuple[Verdict | None, RunnerState]:
        assert self._job.program is not None
        runner = EpisodeRunner(self._job.program, task, episode, _on_this_machine(self._job.variables))

        async def start_and_run() -> Verdict | None:
            self._runners[episode.id] = await runner.__aenter__()
            return await runner.run_agent()

        return await self._step(episode.id, start_and_run()), _state(runner)

    async def verify(self, episode_id: str) -> tuple[Verdict, RunnerState]:
        runner = self._runners[episode_id]
        return await self._step(episode_id, runner.verify()), _state(runner)

    async def end(self, episode_id: str) -> RunnerState | None:
        """Stops whatever the episode is doing, and cleans up. `ray.cancel` would leave its processes running."""
        if step := self._steps.get(episode_id):
            step.cancel()
            await asyncio.wait([step])
        if runner := self._runners.pop(episode_id, None):
            await runner.__aexit__()
            return _state(runner)
        return None

    async def _step(self, episode_id: str, work: Coroutine[Any, Any, T]) -> T:
        step: asyncio.Task[T] = asyncio.create_task(work)
        self._steps[episode_id] = step
        try:
            return await step
        finally:
            del self._steps[episode_id]


def _load(pickled: bytes) -> Rollout:
    try:
        rollout: Rollout = pickle.loads(pickled)
    except Exception as error:
        raise ForgewayError(
            f"it cannot load the rollout function ({type(error).__name__}: {error}); install what the function imports "
            "on every node, or share this folder between them"
        ) from None
    return rollout


def _on_this_machine(launchers: Mapping[str, str]) -> dict[str, str]:
    """Ray's own variables are left out, because one may hold the cluster's token."""
    kept = {
        name: value for name, value in launchers.items() if not name.startswith("RAY_") and name not in _OF_THE_MACHINE
    }
    own = {name: os.environ[name] for name in _OF_THE_MACHINE if name in os.environ}
    return kept | own | {"PATH": os.pathsep.join([launchers["PATH"], os.environ.get("PATH", os.defpath)])}


def _state(runner: EpisodeRunner) -> RunnerState:
    return RunnerState(results=runner.results, variables=runner.variables, left_behind=runner.left_behind)
