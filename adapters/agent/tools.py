"""Python functions as tools, and the shell tool.

Invariant: a bad call or a failing tool gives the model an error as text. Only `ToolFailure` ends the run.
"""

import contextlib
import inspect
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, cast

from pydantic import TypeAdapter, ValidationError

_MAX_OUTPUT_BYTES = 100_000


class Tool:
    """The name, the docstring and the annotations of a function are what the model is told."""

    def __init__(self, function: Callable[..., object]) -> None:
        if inspect.iscoroutinefunction(function):
            raise ValueError(f"the tool {function.__name__} is async; tools are plain functions, run in threads")
        self.name = function.__name__
        self._adapter: TypeAdapter[object] = TypeAdapter(cast(Any, function))
        parameters = self._adapter.json_schema()
        for parameter in parameters.get("properties", {}).values():
            parameter.pop("title", None)
        definition = {"name": self.name, "description": inspect.getdoc(function) or "", "parameters": parameters}
        self.schema = {"type": "function", "function": definition}

    def call(self, arguments: str) -> str:
        try:
            values = json.loads(arguments)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            return "Error: the arguments must be a JSON object."
        try:
            result = self._adapter.validate_python(values)
        except ValidationError as error:
            return "Error: " + "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
        except ToolFailure:
            raise
        except Exception as error:
            return f"Error: {type(error).__name__}: {error}"
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


class ToolFailure(Exception):
    """Carries, as its cause, a failure that is not the policy's and must end the run."""


def shell(folder: Path | str = ".", *, timeout: float = 120) -> Callable[[str], str]:
    """A tool that runs commands in `folder`. It is no sandbox of its own."""

    def shell(command: str) -> str:
        """Run a shell command and return its output."""
        code, output = run_command(["/bin/sh", "-c", command], Path(folder), timeout)
        output = output.rstrip("\n")
        if code == 0:
            return output or "[no output]"
        ending = f"[stopped after {timeout:g} s]" if code is None else f"[exit status {code}]"
        return f"{output}\n{ending}" if output else ending

    return shell


def run_command(argv: list[str], folder: Path, timeout: float, *, shared: str = "") -> tuple[int | None, str]:
    """The exit status, None after a timeout, and the output. Code that a model wrote gets no `FORGE…` variable.

    In a verifier of a run with `--sandbox`, the command runs in that sandbox, and may also write to the folder `shared`.
    """
    variables = _without_forgeway_variables(os.environ)
    if sandbox := os.environ.get("FORGE_SANDBOX"):
        argv, variables = [sandbox, *argv], variables | {"FORGE_SANDBOX_SHARE": shared}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            argv,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        code = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(timeout)
        finally:
            if code is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return code, read_ends(output, _MAX_OUTPUT_BYTES)


def read_ends(file: IO[bytes], limit: int) -> str:
    """A process's output as text. If it is over `limit` bytes, only its start and its end."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= limit:
        return file.read(limit).decode(errors="replace")
    start = file.read(limit // 2)
    file.seek(size - limit // 2)
    return (start + f"\n[{size - limit} bytes left out]\n".encode() + file.read(limit // 2)).decode(errors="replace")


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[len(text) - limit // 2 :]}"


def _without_forgeway_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not name.startswith(("FORGE_", "FORGEWAY_"))}
