"""The checks of the user's program.

Invariant: a mistake that can be seen in the command line is reported before anything starts.
"""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from forgeway import ForgewayError

from ...scaffolds import SCAFFOLDS
from ..tasks.files import Task
from .argv import check_program, fill_placeholders, resolve_hook_programs, resolve_programs
from .episode import Program

MAX_ARGUMENT_BYTES = 131_000
"""Linux refuses an argument or a variable of 128 KiB."""


def prepare_program(program: Program, tasks: Sequence[Task], *, needs_verifier: bool = True) -> Program:
    """Checks the program against every task, and returns it with absolute paths, as episodes run it."""
    if program.scaffold not in SCAFFOLDS:
        raise ForgewayError(f"there is no scaffold {program.scaffold!r}; use one of {', '.join(SCAFFOLDS)}")
    if needs_verifier and not program.verify:
        raise ForgewayError(
            "episodes need a score; add --verify with a command that exits 0 for success, such as "
            "'forgeway verify answer', or 'exit $FORGE_AGENT_EXIT' if the agent checks its own work"
        )
    start = Path.cwd()
    setup, verify, teardown = (
        hook and resolve_hook_programs(hook, start) for hook in (program.setup, program.verify, program.teardown)
    )
    agent = resolve_programs(program.agent, start)
    sandbox = program.sandbox and program.sandbox.for_commands(agent, verify)
    in_image = bool(sandbox and sandbox.image)
    may_appear = bool(setup) or in_image or any("PATH" in task.env for task in tasks)
    check_program(agent[0], "the agent", may_appear=may_appear)
    for flag, hook in (("--setup", setup), ("--verify", verify), ("--teardown", teardown)):
        with suppress(ValueError, IndexError):
            first = shlex.split(hook or "")[0]
            if re.fullmatch(r"[\w./ -]*/[\w.-]+", first):
                may_appear = (bool(setup) and flag != "--setup") or (in_image and flag == "--verify")
                check_program(first, f"the {flag} program", may_appear=may_appear)
    for task in tasks:
        _check_lengths(agent, task)
    return replace(program, agent=agent, setup=setup, verify=verify, teardown=teardown, sandbox=sandbox)


def _check_lengths(agent: Sequence[str], task: Task) -> None:
    filled = fill_placeholders(agent, {"prompt": task.prompt, "prompt_file": "", "episode": "", "workdir": ""})
    if any(len(argument.encode(errors="replace")) > MAX_ARGUMENT_BYTES for argument in filled):
        raise ForgewayError(f"{task.where}: the prompt is too long for a command line; pass {{prompt_file}} instead")
    if name := next((name for name, value in task.env.items() if len(value.encode()) > MAX_ARGUMENT_BYTES), None):
        raise ForgewayError(f"{task.where}: {name} in `env` is too long for a variable; have --setup write a file")
