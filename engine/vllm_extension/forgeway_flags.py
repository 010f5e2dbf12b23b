"""Joining a user's flags for vLLM with Forgeway's.

As a script, it runs the command line that is in the file of its first argument, with the other arguments added.
compose.yaml starts vLLM so. It then runs in vLLM's image, so it must import only the standard library.
"""

import json
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_OVERRIDES = "--hf-overrides"
_SERVER_COUNT = "--api-server-count"


def joined(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    """vLLM takes the last of a repeated flag. That suits every flag but `--hf-overrides`, whose keys are merged here.

    Raises `ValueError` if a value of that flag is not a JSON object.
    """
    if "--headless" in theirs and _SERVER_COUNT in ours:
        theirs = [*theirs, _SERVER_COUNT, "0"]  # vLLM refuses any other count on a node that serves no API
    others: list[str] = []
    overrides: dict[str, Any] = {}
    words = iter([*ours, *theirs])
    for word in words:
        flag, equals, value = word.partition("=")
        name, *keys = flag.split(".")
        if name.replace("_", "-") == _OVERRIDES:
            _merge(overrides, _parse(keys, value if equals else next(words, "")))
        else:
            others.append(word)
    return [*others, _OVERRIDES, json.dumps(overrides)]


def _parse(keys: Sequence[str], text: str) -> dict[str, Any]:
    """`keys` are those of vLLM's dotted form, as in `--hf-overrides.rope_parameters.factor 4`."""
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    if keys and keys[-1].endswith("+"):  # vLLM's form for a list, whose items have commas between them
        keys, value = [*keys[:-1], keys[-1][:-1]], text.split(",")
    for key in reversed(keys):
        value = {key: value}
    if not isinstance(value, dict):
        raise ValueError(f"""{_OVERRIDES} is {text!r}; give it a JSON object in quotes, as in '{{"key": 1}}'""")
    return value


def _merge(into: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(into[key], value)
        else:
            into[key] = value


if __name__ == "__main__":
    try:
        command = joined(shlex.split(Path(sys.argv[1]).read_text()), sys.argv[2:])
    except ValueError as error:
        sys.exit(f"error: {error}")
    os.execvp("env", ["env", *command])  # the command line begins with variables
