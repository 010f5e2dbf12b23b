"""The help of every command: it has an example, and the example is a valid command line."""

import inspect
import os
import re
import shlex
from pathlib import Path

import pytest
import typer

from forgeway import cli
from forgeway.settings.load import load_settings, parse_assignments
from tests.support.stack import run_command

WITHOUT_SETTINGS = {"agent", "verify", "init"}
"""Two run inside an episode, and read the launcher's variables. `init` writes the first settings."""


def parser_of(name):
    return typer.main.get_command(cli.load_command(name))


def with_subcommands(name):
    """The command and each of its subcommands, by the words that start it."""
    parser = parser_of(name)
    subcommands = getattr(parser, "commands", {})
    return {f"forgeway {name}": parser} | {f"forgeway {name} {word}": one for word, one in subcommands.items()}


def examples_in(text):
    _, *paragraphs = re.split(r"^Examples?:\n", inspect.cleandoc(text), flags=re.MULTILINE)
    lines = "".join(paragraphs).replace("\\\n", " ").splitlines()
    return [line.strip() for line in lines if line.strip()]


def parse(example):
    """Raises a usage error unless the command would accept these arguments. Nothing is run."""
    program, name, *arguments = shlex.split(example)
    assert program == "forgeway"
    parser = parser_of(name)
    if hasattr(parser, "commands"):
        parser = parser.commands[arguments.pop(0)]
    parsed = parser.make_context(name, arguments).params
    load_settings(Path(os.devnull), assigned=parse_assignments(parsed.get("assignments") or ()))


@pytest.mark.parametrize("name", cli._COMMANDS)
def test_every_command_and_subcommand_has_an_example_that_parses(name):
    for words, parser in with_subcommands(name).items():
        examples = examples_in(parser.help or "")
        assert any(f"{example} ".startswith(f"{words} ") for example in examples), f"`{words}` has no example"
        for example in examples:
            parse(example)


@pytest.mark.parametrize(
    ("example", "reason"),
    [
        ("forgeway prune --colour red", "No such option"),
        ("forgeway promote", "Missing"),
        ("forgeway up --set train.colour=red", "unknown setting"),
    ],
)
def test_a_wrong_example_is_noticed(example, reason):
    with pytest.raises(Exception, match=reason):
        parse(example)


@pytest.mark.parametrize("name", sorted(cli._COMMANDS.keys() - WITHOUT_SETTINGS))
def test_every_command_that_reads_settings_takes_config_and_set(name):
    for words, parser in with_subcommands(name).items():
        if not hasattr(parser, "commands"):
            assert {"--config", "--set"} <= {flag for option in parser.params for flag in option.opts}, words


def test_the_printed_help_shows_each_example_on_a_line_of_its_own():
    printed = [line.strip() for line in run_command("up", "--help", COLUMNS="80").stdout.splitlines()]
    examples = examples_in(parser_of("up").help)
    assert len(examples) > 1 and set(examples) <= set(printed)


def test_the_main_help_says_where_to_start_and_lists_every_command_under_a_heading():
    introduction, _, sections = run_command("--help").stdout.partition("\nTrain and evaluate:\n")
    assert "Start with `forgeway demo`" in introduction
    parse(introduction.strip().splitlines()[-1])
    assert re.findall(r"^  (\w+) ", sections, re.MULTILINE) == list(cli._COMMANDS)


def test_a_mistyped_command_gets_a_suggestion_only_if_one_is_near():
    assert "did you mean status?" in run_command("stauts").stderr
    far = run_command("banana")
    assert far.returncode == 1 and "the commands are demo, " in far.stderr and "did you mean" not in far.stderr


def test_the_habits_of_other_tools_lead_to_the_right_command():
    assert "did you mean run?" in run_command("train").stderr
    assert "options go after the command" in run_command("--set", "model=x", "status").stderr
    assert "Usage: forgeway status" in run_command("help", "status").stdout


def test_set_reaches_the_command_and_a_bad_one_is_one_message():
    printed = run_command("engine", "--print-vllm-command", "--set", "train.lora_rank=64", "--set", "engine.port=9000")
    assert "--max-lora-rank 64" in printed.stdout and "--port 9000" in printed.stdout
    refused = run_command("engine", "--set", "train.lora_rnak=64")
    assert refused.returncode == 1
    assert refused.stderr == "error: unknown setting train.lora_rnak in --set; did you mean train.lora_rank?\n"
