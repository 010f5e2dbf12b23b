"""Python functions as tools."""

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
        for described in parameters.get("properties", {}).values():
            described.pop("title", None)
        about = {"name": self.name, "description": inspect.getdoc(function) or "", "parameters": parameters}
        self.schema = {"type": "function", "function": about}

    def call(self, arguments: str) -> str:
        """Mistakes come back as text: they are the policy's to recover from."""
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
    """A tool that runs commands in `folder`. It is no sandbox."""

    def shell(command: str) -> str:
        """Run a shell command and return its output."""
        code, output = run_command(["/bin/sh", "-c", command], Path(folder), timeout)
        ending = f"[stopped after {timeout:g} s]" if code is None else f"[exit status {code}]" if code else ""
        return "\n".join(filter(None, [output.rstrip("\n"), ending])) or "[no output]"

    return shell


def run_command(argv: list[str], folder: Path, timeout: float) -> tuple[int | None, str]:
    """The exit status, None after a timeout, and the output. Code that a model wrote gets no `FORGE…` variable."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            argv,
            cwd=folder,
            env=_without_ours(os.environ),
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


def read_ends(file: IO[bytes], most: int) -> str:
    """A binary file's text; of a long one, the start and the end."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= most:
        return file.read(most).decode(errors="replace")
    start = file.read(most // 2)
    file.seek(size - most // 2)
    return (start + f"\n[{size - most} bytes left out]\n".encode() + file.read(most // 2)).decode(errors="replace")


def clip(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most} characters left out]\n{text[len(text) - most // 2 :]}"


def _without_ours(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not name.startswith(("FORGE_", "FORGEWAY_"))}
