"""Runs one episode of the user's program: set-up, agent, verifier and teardown, in a fresh folder.

Invariants:
- Every process is started by the episode's reaper (`reaper/`), which cleans up even if the launcher is killed.
- Only hooks are told where the task's row, with its answer, and the reward file are.
"""

import asyncio
import json
import os
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from forgeway import jsontext

from ...scaffolds import SCAFFOLDS, Connection
from ...verdict import Verdict, read_reward_file
from ..checks.agent_files import AgentFiles
from ..checks.verifier import verdict_of
from ..reaper import folders
from ..reaper.connection import ReaperConnection
from ..rollout import Episode
from ..sandbox.choice import Sandbox
from ..sandbox.episode import EpisodeSandbox
from ..tasks.files import Task
from . import environment
from .argv import fill_placeholders, program_files
from .process import ProcessResult, Stage

NO_VERIFIER = "there is no --verify to score it"


@dataclass(frozen=True)
class Program:
    """What the user asked to be run for each episode."""

    agent: Sequence[str]
    scaffold: str
    setup: str | None
    verify: str | None
    teardown: str | None
    timeout: float
    hook_timeout: float
    sandbox: Sandbox | None = None


@dataclass(repr=False)  # it holds keys
class EpisodeRunner:
    """Leaving the block ends every process of the episode, runs the teardown and removes the folders."""

    program: Program
    task: Task
    episode: Episode
    inherited: Mapping[str, str]
    results: list[ProcessResult] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    left_behind: list[Path] = field(default_factory=list)
    """The folders that could not be removed."""

    async def __aenter__(self) -> Self:
        with ExitStack() as undo:
            # Two folders, so that the agent's can be handed to a container or another user without the task's answer.
            self._shared = Path(tempfile.mkdtemp(prefix="forgeway-episode-")).resolve()
            undo.callback(folders.remove, self._shared)
            self._private = Path(tempfile.mkdtemp(prefix="forgeway-")).resolve()
            undo.callback(folders.remove, self._private)
            self._write_files()
            self._sandbox = self.program.sandbox and EpisodeSandbox(self.program.sandbox, self._workdir, self._private)
            self._reaper = ReaperConnection(self._workdir, [self._shared, self._private], self.inherited)
            await self._reaper.start()
            undo.pop_all()
        return self

    def _write_files(self) -> None:
        self._workdir, self._env_file = self._shared / "work", self._shared / "env"
        self._workdir.mkdir()
        (self._shared / "prompt.txt").write_bytes(self.task.prompt.encode())
        (self._shared / "messages.json").write_bytes(jsontext.dumps(self.task.messages))
        row = json.dumps(self.task.row, ensure_ascii=False)
        (self._private / "task.json").write_bytes(row.encode("utf-8", "backslashreplace"))
        episode = self.episode
        connection = Connection(
            episode.base_url, episode.api_key, episode.model, episode.context_limit, self._shared / "config"
        )
        self.variables = {
            **self.task.env,
            **SCAFFOLDS[self.program.scaffold](connection),
            "FORGE_EPISODE": episode.id,
            "FORGE_BASE_URL": episode.base_url,
            "FORGE_API_KEY": episode.api_key,
            "FORGE_WORKDIR": str(self._workdir),
            "FORGE_ENV_FILE": str(self._env_file),
            "FORGE_MESSAGES_FILE": str(self._shared / "messages.json"),
            "FORGE_CONTEXT_LIMIT": str(episode.context_limit),
        }
        environment.write_env_file(self._env_file, self.variables)

    async def __aexit__(self, *_: object) -> None:
        closing = asyncio.create_task(self._close())
        try:
            await asyncio.shield(closing)
        except asyncio.CancelledError:
            await closing
            raise

    async def _close(self) -> None:
        start = time.monotonic()
        if (reply := await self._reaper.close()) and self.program.teardown:
            self._record(Stage.TEARDOWN, self.program.teardown, reply, start)
        self.left_behind = [folder for folder in (self._shared, self._private) if os.path.lexists(folder)]

    async def run_agent(self) -> Verdict | None:
        """Runs the set-up and the agent. Returns an error if the set-up failed or the agent could not be started."""
        if self.program.setup:
            request = self._hook(self.program.setup) | {"keep_children": True}
            setup = await self._run(Stage.SETUP, self.program.setup, request)
            if setup.code != 0:
                return Verdict(error=str(setup))
            self.variables |= environment.read_env_file(self._env_file)
        values = {
            "prompt": self.task.prompt,
            "prompt_file": str(self._shared / "prompt.txt"),
            "episode": self.episode.id,
            "workdir": str(self._workdir),
        }
        argv = fill_placeholders(self.program.agent, values)
        base = environment.for_agent(self.inherited)
        request = self._request(argv, base, self.program.timeout) | {"stdout_file": str(self._private / "agent.stdout")}
        if self._sandbox:
            request = self._sandbox.agent(request, self.variables, program_files(self.program.agent))
        agent = await self._run(Stage.AGENT, shlex.join(argv), request)
        if (agent.timed_out or agent.killed) and (removal := self._container_removal()):
            await self._reaper.run(removal, self._teardown())
        return Verdict(error=str(agent)) if agent.start_error else None

    async def verify(self) -> Verdict:
        if not self.program.verify:
            return Verdict(error=NO_VERIFIER)
        # Named only now that every process of the agent is gone, so that it cannot have written its own reward.
        reward_file = self._private / f"reward-{os.urandom(8).hex()}" / "reward"
        reward_file.parent.mkdir()
        agent_exit = self.results[-1].code
        more = {
            "FORGE_AGENT_EXIT": str(agent_exit),
            "FORGE_AGENT_STDOUT": str(self._private / "agent.stdout"),
            "FORGE_REWARD_FILE": str(reward_file),
        }
        request = self._hook(self.program.verify, more)
        if self._sandbox:
            request = self._sandbox.verifier(request, self.variables)
        result = await self._run(Stage.VERIFIER, self.program.verify, request)
        if self._sandbox and reward_file.is_symlink():
            return Verdict(error="FORGE_REWARD_FILE is a symbolic link, which may lead out of the sandbox")
        agent_files = AgentFiles(self._workdir, self.task.prompt, Path.cwd())
        return verdict_of(result, read_reward_file(reward_file), agent_exit, agent_files)

    def _hook(self, command: str, more: Mapping[str, str] | None = None) -> dict[str, Any]:
        request = self._request(["/bin/sh", "-c", command], self.inherited, self.program.hook_timeout)
        request["env"] |= {"FORGE_TASK_FILE": str(self._private / "task.json"), **(more or {})}
        return request

    def _request(self, argv: Sequence[str], base: Mapping[str, str], timeout: float) -> dict[str, Any]:
        """What the reaper needs to start one process."""
        proxy_exemption = environment.without_proxy(base, self.episode.base_url)
        return {
            "argv": argv,
            "env": {**base, **proxy_exemption, **self.variables, "PWD": str(self._workdir)},
            "cwd": str(self._workdir),
            "stdout_file": None,
            "timeout": timeout,
            "keep_children": False,
        }

    def _container_removal(self) -> dict[str, Any] | None:
        argv = self._sandbox and self._sandbox.removal()
        return self._request(argv, self.inherited, self.program.hook_timeout) if argv else None

    def _teardown(self) -> dict[str, Any] | None:
        """What the reaper runs last, even if the launcher is killed."""
        hook = self._hook(self.program.teardown) if self.program.teardown else None
        removal = self._container_removal()
        return hook | {"argv": [*removal["argv"], *hook["argv"]]} if hook and removal else hook or removal

    async def _run(self, stage: Stage, command: str, request: dict[str, Any]) -> ProcessResult:
        start = time.monotonic()
        try:
            reply = await self._reaper.run(request, self._teardown())
        except ChildProcessError as error:
            raise ChildProcessError(f"{stage}: {error}") from None
        result = self._record(stage, command, reply, start)
        # At a timeout the sandbox is killed with its command, which is no failure of its own.
        if self._sandbox and not result.timed_out and (failure := self._sandbox.failure()):
            raise ChildProcessError(f"the sandbox of {stage} failed: {failure}. {result.end_of_output}".strip())
        return result

    def _record(self, stage: Stage, command: str, reply: Mapping[str, Any], start: float) -> ProcessResult:
        self.results.append(ProcessResult(stage=stage, command=command, seconds=time.monotonic() - start, **reply))
        return self.results[-1]
