"""Telling a verifier that is broken, or was edited, from one that found a wrong answer.

Invariant: the agent's doing is scored. That includes an exit status that the verifier only passes on from the agent, and
a program that the agent should have written but did not.
"""

import functools
import hashlib
import re
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from forgeway import ForgewayError
from forgeway.commands.terminal import printable

from ...verdict import ERROR_EXIT, Verdict
from ..program.process import ProcessResult
from .agent_files import AgentFiles

SAME_CRASHES = 8
"""A run stops if this many of its first verifiers, on more than one task, all end in the same traceback."""
STORED_STDERR_CHARACTERS = 1000

_USAGE, _NOT_EXECUTABLE, _NOT_FOUND = 2, 126, 127
# Python and sh exit with 2 if their script is missing, and so does sh if it cannot parse the hook itself.
_NO_SCRIPT = re.compile(r"^(\S*python[\d.]*: can't open file |\S*sh: 0: |/bin/sh: \d+: Syntax error)", re.M)
# A frame as Python, Node.js, Java, Ruby, Go or Rust prints it, or `python -m` with a module that does not exist.
_TRACEBACK = re.compile(
    r'^ +File ".*", line \d+|^\s+at .*:\d+|:\d+:in [`\']|^goroutine \d+ |panicked at |: No module named ', re.M
)
# What stands for a traceback where a shell cannot parse a script, or a program rejects its command line.
_COMPLAINT = re.compile(r"^\S+: (line )?\d+: [Ss]yntax error(:| near)|^usage: .*(\n .*)*\n\S+: error: ", re.M)
# These are how a verifier that works says no.
_FAILED_CHECK = re.compile(r"AssertionError|CalledProcessError")
_DIFFERS_BY_EPISODE = re.compile(r"/(forgeway-|reward-|tmp)[\w-]+|\bep_\w+|0x[0-9a-f]+")


def verdict_of(verifier: ProcessResult, written: Verdict | None, agent_exit: int, agent_files: AgentFiles) -> Verdict:
    """`written` is what the reward file holds, if there is one."""
    printed = {}
    if verifier.code != 0:
        printed = {"verifier_exit": verifier.code, "verifier_stderr": verifier.stderr[-STORED_STDERR_CHARACTERS:]}
    # A reward that was written before the failure does not count: it may be a default that was still to be replaced.
    if failure := _failure(verifier, agent_exit, agent_files):
        return Verdict(error=failure, metadata=printed)
    if written:
        return Verdict(reward=written.reward, error=written.error, metadata={**printed, **written.metadata})
    if verifier.code == ERROR_EXIT:
        return Verdict(error=str(verifier), metadata=printed)
    return Verdict(reward=float(verifier.code == 0), metadata=printed)


def _failure(verifier: ProcessResult, agent_exit: int, agent_files: AgentFiles) -> str | None:
    if verifier.timed_out or verifier.start_error:
        return str(verifier)
    if verifier.code in (_USAGE, _NOT_EXECUTABLE, _NOT_FOUND) and agent_files.explain(verifier.stderr):
        return None
    if verifier.code == _USAGE and _NO_SCRIPT.search(verifier.stderr):
        return f"the verifier could not start: {verifier.end_of_output}"
    passed_on = verifier.code == agent_exit and not verifier.killed
    if verifier.code in (_NOT_EXECUTABLE, _NOT_FOUND) and not passed_on:
        return f"the verifier could not start (exit {verifier.code}): {verifier.end_of_output}"
    # A shell reports a command that signal N killed as 128 + N.
    if (number := verifier.code - 128) in signal.valid_signals() and not passed_on:
        killed = f"the verifier was killed by signal {number} ({signal.strsignal(number)})"
        return f"{killed}: {verifier.end_of_output}" if verifier.end_of_output else killed
    return None


@dataclass
class FirstVerifiers:
    """Watches a command's verifiers until one of them ends in something other than the first one's traceback."""

    _crashes: list[ProcessResult] = field(default_factory=list)
    _tasks: set[str] = field(default_factory=set)
    _varied: bool = False

    def add(self, verifier: ProcessResult, verdict: Verdict, task_key: str) -> None:
        crash = None if verdict.reward else _crash(verifier)
        self._varied = self._varied or not crash or any(_crash(first) != crash for first in self._crashes[:1])
        if not self._varied:
            self._crashes.append(verifier)
            self._tasks.add(task_key)

    def check(self, *, run_is_over: bool = False) -> None:
        """Raises if the verifier is broken. One task is not enough to stop a run, because its row may be at fault."""
        count = len(self._crashes)
        enough = count > 1 if run_is_over else count >= SAME_CRASHES and len(self._tasks) > 1
        if enough and not self._varied:
            raise ForgewayError(
                f"the first {count} verifiers all ended in the same traceback, so their rewards say nothing about the "
                "agent. Mend the verifier; --restart plays the tasks that it scored again. If this is how it rejects "
                f"an answer, have it catch the error and exit with 1.\n{printable(self._crashes[-1].stderr.strip())}"
            )


def _crash(verifier: ProcessResult) -> str | None:
    """The traceback that it ended in, without what differs between two episodes."""
    if verifier.code == 0 or not (start := _TRACEBACK.search(verifier.stderr) or _COMPLAINT.search(verifier.stderr)):
        return None
    traceback = verifier.stderr[start.start() :]
    return None if _FAILED_CHECK.search(traceback) else _DIFFERS_BY_EPISODE.sub("", traceback)


def fingerprint(files: Sequence[Path]) -> dict[str, str]:
    """A digest of each of the verifier's files, by its name alone, so that moving the project changes nothing."""
    digests = {}
    for path in files:
        with suppress(OSError):
            digests[path.name] = _digest(path, path.stat().st_ctime_ns)
    return digests


def edited_files(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return sorted(name for name in now if before.get(name, now[name]) != now[name])


@functools.lru_cache(maxsize=64)
def _digest(path: Path, _changed_at: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
