"""Starting a `forgeway` command quickly, from the fork server of `fork_server.py` where that changes nothing."""

import atexit
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

_GATEWAY_LIBRARIES = (
    *("typer", "rich.console", "rich.table", "pydantic_settings", "httpx"),
    *("alembic.command", "asyncpg", "sqlalchemy.ext.asyncio", "sqlalchemy.dialects.postgresql.asyncpg"),
    *("aiohttp", "fastapi", "jsonschema", "prometheus_client", "uvicorn", "uvloop"),
    *("transformers.tokenization_utils_tokenizers", "transformers.utils.chat_parsing"),
)
_MODEL_LIBRARIES = (*_GATEWAY_LIBRARIES, "peft", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama")
_MODEL_COMMANDS = ("engine", "sft", "trainer")
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "HOME", "XDG_", "TMPDIR", "LD_", "HF_", "OMP_", "CUDA_")
"""The prefixes of the variables that Python or a library reads only once, before the fork."""
_TESTS_ENVIRONMENT = dict(os.environ)


def command_line(*arguments):
    return [sys.executable, "-P", "-m", "forgeway", *map(str, arguments)]


def start_command(arguments, *, env, stdout, stderr, cwd=None):
    """Starts `forgeway ARGUMENTS`, which writes to the two files. Returns a `Popen`, or an object that acts as one."""
    arguments = [str(argument) for argument in arguments]
    if _read_at_start(env) != _read_at_start(_TESTS_ENVIRONMENT):
        return subprocess.Popen(command_line(*arguments), env=env, stdout=stdout, stderr=stderr, cwd=cwd)
    server = _server(_MODEL_LIBRARIES if arguments and arguments[0] in _MODEL_COMMANDS else _GATEWAY_LIBRARIES)
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        socket.send_fds(server, [b"."], [theirs.fileno(), stdout.fileno(), stderr.fileno()])
    ours.send((arguments, {name: os.fspath(value) for name, value in env.items()}, Path(cwd or ".").absolute()))
    return _ForkedCommand(command_line(*arguments), ours)


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


@cache
def _server(libraries):
    """The socket on which a server that has imported these libraries takes requests."""
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), str(theirs.fileno()), *libraries]
    with theirs:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        process = subprocess.Popen(command, env=_TESTS_ENVIRONMENT, pass_fds=[theirs.fileno()], **streams)
    atexit.register(process.wait)
    atexit.register(process.kill)
    return ours


class _ForkedCommand:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, args, connection):
        self.args = args
        self.pid = connection.recv()
        self.returncode = None
        self._connection = connection
        self._receiving = threading.Lock()

    def poll(self):
        with self._receiving:
            if self.returncode is None and self._connection.poll():
                self.returncode = self._connection.recv()
        return self.returncode

    def wait(self, timeout=None):
        # The connection stays readable once the command has ended, as its other end is then closed.
        if not self._connection.poll(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
