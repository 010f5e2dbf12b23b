"""The two executors, with each episode played by a worker on some node.

Invariant: the launcher alone holds the admin key and posts verdicts, so a lost node's late result can never count.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import cloudpickle

import forgeway
from forgeway import ForgewayError

from ...verdict import Verdict
from ..checks.verifier import fingerprint
from ..executors import Context, Executor
from ..executors.function import FunctionExecutor
from ..executors.program import ProgramExecutor
from ..program.argv import hook_files, program_files, scripts_among
from ..program.episode import Program
from ..rollout import Episode, Rollout
from ..tasks.files import Task
from .worker import Job, RunnerState
from .workers import RemoteWorker, Workers

_CLEANUP_SECONDS = 60


class RayFunctionExecutor(FunctionExecutor):
    def __init__(self, address: str, rollout: Rollout | None, tasks: Sequence[Task], timeout: float) -> None:
        super().__init__(rollout, tasks, timeout)
        self._address = address
        rollouts = [rollout] if rollout else [task.rollout for task in tasks]
        self._pickled = {identity: _pickle(one) for identity, one in {id(one): one for one in rollouts}.items()}

    @asynccontextmanager
    async def started(self, context: Context) -> AsyncIterator[None]:
        self._workers = Workers(_job(self, context, rollouts=list(self._pickled.values())), context)
        async with super().started(context), self._workers.running(self._address):
            yield

    async def call(self, rollout: Rollout, task: dict[str, Any], episode: Episode) -> Verdict:
        index = list(self._pickled).index(id(rollout))
        async with self._workers.lend(episode) as worker:
            try:
                return _with_node(await worker.ask("call", index, task, episode, self.timeout), worker)
            except asyncio.CancelledError:
                await worker.end(episode, _CLEANUP_SECONDS)
                raise


class RayProgramExecutor(ProgramExecutor):
    runs_here = False

    def __init__(self, address: str, typed: Program, tasks: Sequence[Task], *, needs_verifier: bool) -> None:
        super().__init__(typed, tasks, needs_verifier=needs_verifier)
        self._address = address

    @asynccontextmanager
    async def started(self, context: Context) -> AsyncIterator[None]:
        async with super().started(context):
            program = self.program
            hooks = (program.setup, program.verify, program.teardown)
            named = [*program_files(program.agent), *(path for hook in hooks for path in hook_files(hook or ""))]
            files = {path: fingerprint([path]) for path in scripts_among(named)}
            self._workers = Workers(
                _job(self, context, program=program, files=files, variables=self.inherited), context
            )
            async with self._workers.running(self._address):
                yield

    @asynccontextmanager
    async def runner(self, task: Task, episode: Episode) -> AsyncIterator["_RemoteRunner"]:
        async with self._workers.lend(episode) as worker:
            # An environment's function and Python values are of no use to a program, and may not be picklable.
            runner = _RemoteRunner(worker, replace(task, original=None, rollout=None), episode)
            try:
                yield runner
            finally:
                runner.update(await worker.end(episode, self.program.hook_timeout + _CLEANUP_SECONDS))


class _RemoteRunner:
    """Stands for the `EpisodeRunner` in a worker."""

    def __init__(self, worker: RemoteWorker, task: Task, episode: Episode) -> None:
        self._worker = worker
        self._task = task
        self._episode = episode
        self.update(RunnerState(results=[], variables={}, left_behind=[]))

    def update(self, state: RunnerState | None) -> None:
        if state:
            self.results, self.variables, self.left_behind = state.results, state.variables, state.left_behind

    async def run_agent(self) -> Verdict | None:
        verdict, state = await self._worker.ask("run_agent", self._task, self._episode)
        self.update(state)
        return _with_node(verdict, self._worker) if verdict else None

    async def verify(self) -> Verdict:
        verdict, state = await self._worker.ask("verify", self._episode.id)
        self.update(state)
        return _with_node(verdict, self._worker)


def _job(executor: Executor, context: Context, **work: Any) -> Job:
    open_files = executor.open_files * context.concurrency
    return Job(version=forgeway.__version__, folder=Path.cwd(), open_files=open_files, **work)


def _pickle(rollout: Rollout | None) -> bytes:
    try:
        return bytes(cloudpickle.dumps(rollout))
    except Exception as error:
        raise ForgewayError(
            f"the rollout function cannot be sent to other nodes ({error}); it may use a client or a lock that was "
            "made outside it. Move both into a module, which each node then imports"
        ) from None


def _with_node(verdict: Verdict, worker: RemoteWorker) -> Verdict:
    return replace(verdict, metadata={**verdict.metadata, "ray_node": worker.node_id})
