"""Executes an episode by running the user's commands: set-up, agent, verifier and teardown.

Invariants:
- An agent that the gateway or the engine let down gets an error, whatever its verifier says.
- A broken verifier stops the run.
"""

from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from ...verdict import Verdict
from ..checks.verifier import FirstVerifiers, fingerprint
from ..gateway import Status
from ..program import environment
from ..program.argv import hook_files, is_isolated
from ..program.episode import EpisodeRunner, Program
from ..program.prepare import prepare_program
from ..program.process import ProcessResult, Stage
from ..reaper.output import SAVED_BYTES
from ..rollout import Episode
from ..tasks.files import Task
from . import Context, Executor, Outcome

_NO_ISOLATION = (
    "warning: the agent is not isolated, so it can read the tasks' answers and the admin key. Add --sandbox bwrap; "
    "see docs/guides/sandbox.md"
)


class Runner(Protocol):
    """An `EpisodeRunner`, or what stands for one on another machine."""

    results: list[ProcessResult]
    variables: dict[str, str]
    left_behind: list[Path]

    async def run_agent(self) -> Verdict | None: ...
    async def verify(self) -> Verdict: ...


class ProgramExecutor(Executor):
    scorer = "the verifier"
    open_files = 3  # a socket to its reaper, and up to two to the gateway
    runs_here = True

    def __init__(self, typed: Program, tasks: Sequence[Task], *, needs_verifier: bool) -> None:
        self.identity = [typed.agent, typed.scaffold, typed.setup, typed.verify]
        self.program = prepare_program(typed, tasks, needs_verifier=needs_verifier)
        if self.program.sandbox and self.runs_here:
            self.program.sandbox.check()
        self._verifier_files = hook_files(self.program.verify or "")
        self._first_verifiers = FirstVerifiers()
        self.inherited: Mapping[str, str] = {}

    def fingerprint(self) -> dict[str, str]:
        return fingerprint(self._verifier_files)

    @asynccontextmanager
    async def started(self, context: Context) -> AsyncIterator[None]:
        database = context.settings.database_url
        # A gateway that was already running may have upstreams that this command's settings do not name.
        key_variables = {*context.settings.upstream_key_variables, *(await context.client.settings())["key_variables"]}
        self.inherited = environment.inherited(
            context.admin_key, database.get_secret_value() if database else "", key_variables
        )
        if sandbox := self.program.sandbox:
            self.program = replace(self.program, sandbox=sandbox.hiding_secrets(context.settings))
            if sandbox.verifier and sandbox.verifier.notice:
                context.display.say(sandbox.verifier.notice)
        elif not is_isolated(self.program.agent):
            context.display.say(_NO_ISOLATION)
        async with super().started(context):
            yield
        self._first_verifiers.check(run_is_over=True)

    def runner(self, task: Task, episode: Episode) -> AbstractAsyncContextManager[Runner]:
        return EpisodeRunner(self.program, task, episode, self.inherited)

    @asynccontextmanager
    async def execute(self, task: Task, episode: Episode) -> AsyncIterator[Outcome]:
        async with self.runner(task, episode) as runner:
            outcome = Outcome(await self._run_and_score(runner, task, episode))
            yield outcome
        self._warn(runner, outcome.verdict)
        outcome.details = _details(runner)

    async def _run_and_score(self, runner: Runner, task: Task, episode: Episode) -> Verdict:
        client = self.context.client
        gateways_before = _gateways(self.context.latest_status())
        if not_started := await runner.run_agent():
            return not_started
        agent = runner.results[-1]
        outage = agent.code != 0 and not await client.is_healthy()
        # A gateway that is killed notes no fault, and its successor may be healthy by the time that the agent gives up.
        restarted = agent.code != 0 and not outage and _gateways(await client.status()) - gateways_before
        after_agent = await client.episode(episode.group_id, episode.id)
        verdict = await runner.verify()
        if outage:
            return Verdict(error=f"the gateway could not serve calls when {agent}")
        if restarted:
            return Verdict(error=f"a gateway started anew during the episode, and {agent}")
        if not after_agent["num_calls"]:
            hint = " (is --scaffold right?)" if agent.code == 0 else ""
            return Verdict(error=f"no call reached the gateway{hint}; {agent}")
        if after_agent["last_call_excluded"] == "engine_error":
            return Verdict(error="the engine failed during the agent's last call")
        after_verifier = await client.episode(episode.group_id, episode.id)
        if after_verifier["num_calls"] > after_agent["num_calls"] and _has_newer_trained_call(
            after_verifier, after_agent
        ):
            return Verdict(
                error="the verifier called the policy, and would be trained as if it were the agent; give its client "
                "a base URL and key of its own, or use the model policy@0"
            )
        self._first_verifiers.add(runner.results[-1], verdict, task.key)
        self._first_verifiers.check()
        return verdict

    def _warn(self, runner: Runner, verdict: Verdict) -> None:
        say_once = self.context.display.say_once
        for folder in runner.left_behind:
            cause = "it may hold a mount or another user's files, which --teardown can remove"
            say_once(f"warning, shown once: {folder} could not be removed; {cause}", kind="left behind")
        for result in runner.results:
            if result.stdout_cut:
                kept = f"FORGE_AGENT_STDOUT holds only the first and last {SAVED_BYTES // 2**20} MiB"
                say_once(f"warning, shown once: {result.stage} printed so much that {kept}")
            # A verifier with a bug exits like one that found a wrong answer, but it usually writes to stderr too.
            may_be_broken = result.stage is Stage.VERIFIER and verdict.reward == 0 and result.stderr.strip()
            if result.code and (may_be_broken or result.stage is Stage.TEARDOWN):
                say_once(f"warning, shown once: {result}", kind=result.stage)


def _details(runner: Runner) -> list[tuple[str, str]]:
    details = [("variables", "\n".join(f"{name}={value}" for name, value in runner.variables.items()))]
    for result in runner.results:
        ending = result.start_error or ("out of time" if result.timed_out else f"exit {result.code}")
        details.append((f"{result.stage}: {ending}, {result.seconds:.1f} s", result.command))
        details += [("  stdout", result.stdout), ("  stderr", result.stderr)]
    return details


def _gateways(status: Status) -> Counter[tuple[str, int]]:
    """A restarted container has its old host and pid. It then counts twice, for as long as the dead one is listed."""
    return Counter((one["host"], one["pid"]) for one in status["processes"] if one["role"] == "gateway")


def _has_newer_trained_call(episode: Mapping[str, Any], earlier: Mapping[str, Any]) -> bool:
    """Ids are in the order of time."""
    return bool((episode["last_trained_call"] or "") > (earlier["last_trained_call"] or ""))
