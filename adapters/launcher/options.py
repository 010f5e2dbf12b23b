"""The flags that `run` and `eval` share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from forgeway import ForgewayError

from ..scaffolds import SCAFFOLDS
from .tasks.environments import is_environment

Arguments = Annotated[
    list[str],
    typer.Argument(
        metavar="TASKS... [-- COMMAND...]",
        help="Task files (JSONL, JSON or CSV), each FILE or FILE:WEIGHT; then the agent's command, in which "
        "{prompt}, {prompt_file}, {episode} and {workdir} are replaced.",
    ),
]
Rollout = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="A Python function that plays and scores, in place of a command."),
]
Fields = Annotated[
    list[str] | None,
    typer.Option("--field", metavar="FIELD=COLUMN", help="Names a column, as in prompt=question; may be repeated."),
]
Scaffold = Annotated[str, typer.Option(help=f"How to connect the agent: {', '.join(SCAFFOLDS)}.")]
Setup = Annotated[str | None, typer.Option(help="A shell command that prepares the episode's folder.")]
Verify = Annotated[str | None, typer.Option(help="A shell command that scores the episode.")]
Teardown = Annotated[str | None, typer.Option(help="A shell command that always runs last.")]
Sandbox = Annotated[
    str | None, typer.Option(metavar="bwrap|docker:IMAGE", help="Isolates the agent, and the code that it wrote.")
]
SandboxShow = Annotated[list[Path] | None, typer.Option(help="A path that the sandbox shows, read-only; repeatable.")]
SandboxHide = Annotated[list[Path] | None, typer.Option(help="A path that the sandbox hides; repeatable.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Runs the episodes on this Ray cluster.")]
Concurrency = Annotated[int, typer.Option(min=1, help="Episodes that run at once.")]
Timeout = Annotated[float, typer.Option(min=0.01, help="Seconds after which the agent or function is stopped.")]
HookTimeout = Annotated[float, typer.Option(min=0.01, help="Seconds after which a hook is stopped, as an error.")]
MaxCalls = Annotated[int | None, typer.Option(min=1, help="Model calls that an episode may make.")]


def split_arguments(
    arguments: Sequence[str], argv: Sequence[str], *, has_rollout: bool
) -> tuple[Sequence[str], Sequence[str]]:
    """The tasks and the agent's command. The parser drops the `--` between them, so it is found in `argv`."""
    length = len(argv) - argv.index("--") - 1 if "--" in argv else 0
    if length and has_rollout:
        raise ForgewayError("--rollout takes the place of the agent's command; leave one of them out")
    if not length and (has_rollout or all(map(is_environment, arguments))):
        return arguments, []
    if not 0 < length < len(arguments):
        missing = "task file" if length else "agent command"
        raise ForgewayError(
            f"there is no {missing}; write it as: tasks.jsonl --verify ./verify.sh -- agent {{prompt}}, "
            "or as: tasks.jsonl --rollout MODULE:FUNCTION"
        )
    return arguments[:-length], arguments[-length:]


def parse_fields(assignments: Sequence[str] | None) -> dict[str, str]:
    fields = {}
    for assignment in assignments or ():
        field, _, column = (part.strip() for part in assignment.partition("="))
        if not field or not column:
            raise ForgewayError(f"--field {assignment!r} is not FIELD=COLUMN; write it as in --field prompt=question")
        fields[field] = column
    return fields
