"""The `forgeway` command.

Invariant: a command's module is imported only when that command is called. So `--help` is quick, and a machine needs
only the install group of the commands that it runs.
"""

import importlib
import logging
import os
import sys
from typing import NamedTuple

import typer
from rich.console import Console

from . import __version__
from .commands.terminal import printable
from .errors import ForgewayError
from .spelling import nearest
from .up.children import follow_parent, report_error
from .up.imports import long_lived_imports


class _Command(NamedTuple):
    target: str
    """`module:attribute`; the attribute is a function, or a `typer.Typer` if the command has subcommands."""
    install_group: str
    summary: str


_SECTIONS = {
    "Train and evaluate": {
        "demo": _Command("adapters.demo.command:demo", "all", "Watch a small model learn a tool task on this machine."),
        "init": _Command("adapters.launcher.starter.command:init", "all", "Write a starter that trains as it is."),
        "run": _Command("adapters.launcher.command:run", "all", "Train any agent program or function on tasks."),
        "eval": _Command("adapters.launcher.command:evaluate", "all", "Compare model versions on a file of tasks."),
        "up": _Command("commands.up:up", "all", "Serve and train a model for agents that you run yourself."),
        "import": _Command("gateway.importing.command:import_episodes", "gateway", "Store trajectories for `sft`."),
        "sft": _Command("trainer.command:sft", "trainer", "Fine-tune on the best stored episodes."),
        "rescore": _Command("commands.rescore.command:rescore", "gateway", "Correct stored rewards."),
    },
    "Use inside `run` and `eval`": {
        "agent": _Command("adapters.agent.command:agent", "all", "Run the built-in tool agent on a prompt."),
        "verify": _Command("adapters.verifiers.command:app", "all", "Score an episode by tests, an answer or a judge."),
    },
    "Inspect a run": {
        "status": _Command("commands.status:status", "gateway", "Show the run's progress and what it waits for."),
        "show": _Command("commands.show:show", "gateway", "Print an episode or a group."),
        "sql": _Command("commands.sql:sql", "gateway", "Query episodes, calls and steps with SQL."),
        "doctor": _Command("gateway.doctor:doctor", "gateway", "Check the model, database and engines."),
        "diagnose": _Command("diagnose.command:diagnose", "gateway", "Find out why the run is not learning."),
    },
    "Release weights and data": {
        "export": _Command("commands.export.command:app", "all", "Write episodes or weights to files."),
        "promote": _Command("commands.release:promote", "gateway", "Serve a newer version."),
        "rollback": _Command("commands.release:rollback", "gateway", "Resume from an earlier version."),
    },
    "Run one process of a cluster": {
        "gateway": _Command("gateway.command:gateway", "gateway", "Serve agents and record their calls."),
        "trainer": _Command("trainer.command:trainer", "trainer", "Train on the recorded episodes."),
        "engine": _Command("engine.command:engine", "engine", "Run the built-in engine, or print vLLM's command line."),
    },
    "Maintain the database": {
        "prune": _Command("commands.prune:prune", "gateway", "Delete old episodes or checkpoints."),
        "analyst": _Command("commands.analyst:analyst", "gateway", "Create a read-only database role."),
        "migrate": _Command("commands.migrate:migrate", "gateway", "Upgrade the database to this release's format."),
    },
}
_COMMANDS = {name: command for section in _SECTIONS.values() for name, command in section.items()}
_USUAL_NAMES = {"train": "run", "evaluate": "eval", "serve": "up"}
"""What other tools call these commands."""

_INTRODUCTION = """\
Usage: forgeway COMMAND [OPTIONS]

Turn any LLM agent into an RL loop.

Start with `forgeway demo`. Then `forgeway init` writes a Python agent to edit.
Or train any program on your own tasks:
  forgeway run tasks.jsonl --verify ./verify.sh -- python agent.py {prompt}"""

_CLOSING = """
`forgeway COMMAND --help` shows a command's options and an example.
Settings come from forgeway.toml; `--set KEY=VALUE` overrides any of them."""


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    follow_parent()
    if logging.lastResort:  # it prints the warnings of the commands that set up no logging
        logging.lastResort.setFormatter(logging.Formatter("warning: %(message)s"))
    try:
        if name == "help" and arguments:
            _run(arguments[0], [*arguments[1:], "--help"])
        elif name in ("--help", "-h", "help"):
            _print_help()
        elif name == "--version":
            print(f"forgeway {__version__}")
        else:
            _run(name, arguments)
    except ForgewayError as error:
        report_error(ForgewayError(printable(str(error))))  # it may quote stored text, or a query's value
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def load_command(name: str) -> typer.Typer:
    """Imports one command, and returns it ready to be called with its arguments."""
    module, attribute = _COMMANDS[name].target.split(":")
    found = getattr(importlib.import_module(f"forgeway.{module}"), attribute)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    if isinstance(found, typer.Typer):
        app.info.help = found.info.help
        app.add_typer(found)
    else:
        app.command(name)(found)
    return app


def _run(name: str, arguments: list[str]) -> None:
    if name.startswith("-"):
        raise ForgewayError(f"options go after the command, as in `forgeway COMMAND {name}`")
    if name not in _COMMANDS:
        meant = _USUAL_NAMES.get(name) or nearest(name, _COMMANDS)
        advice = f"did you mean {meant}?" if meant else f"the commands are {', '.join(_COMMANDS)}"
        raise ForgewayError(f"there is no command {name!r}; {advice}")
    # transformers warns when torch is absent, but the gateway's install group leaves torch out on purpose.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # With telemetry on, the Hub's client makes a request even to load a model that is in the cache.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with long_lived_imports():
            command = load_command(name)
        command(arguments, prog_name=f"forgeway {name}")
    except ModuleNotFoundError as error:
        if error.name is None or error.name.startswith("forgeway"):
            raise
        group = _COMMANDS[name].install_group
        raise ForgewayError(
            f"`forgeway {name}` needs the {group} install group ({error.name} is missing); "
            f'in Forgeway\'s folder, run: pip install ".[{group}]"'
        ) from None


def _print_help() -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(_INTRODUCTION)
    for title, section in _SECTIONS.items():
        console.print(f"\n{title}:")
        for name, command in section.items():
            console.print(f"  [bold]{name:<11}[/bold]{command.summary}")
    console.print(_CLOSING)
