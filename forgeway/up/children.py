"""One child process of the local stack, seen from both sides. Private.

A child writes to its own log file. Its standard input is a socket whose other end only the parent holds.

Invariants:
- No child outlives its parent. However the parent ends, the socket closes and the child shuts down.
- A child sends the `ForgewayError` that it exits with over that socket. So the parent can tell a user's mistake, which
  a restart would not fix, from a crash, without interpreting the log.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import ForgewayError
from ..logs import last_words

_SUPERVISED = "_FORGEWAY_SUPERVISED"
_STDIN = 0
_MAX_ERROR_BYTES = 8000
"""Small enough for any system's socket buffer, since the parent reads the error only after the child has exited."""

has_parent = threading.Event()
"""Set in a process that is a child of the stack."""


def follow_parent() -> None:
    """If this process is a child of the stack, send it SIGTERM once the parent is gone."""

    def watch() -> None:
        os.read(_STDIN, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    # The variable is removed so that this process's own children do not inherit it.
    if os.environ.pop(_SUPERVISED, None):
        has_parent.set()
        threading.Thread(target=watch, name="parent", daemon=True).start()


def report_error(error: ForgewayError) -> None:
    """Report the error that this process is about to exit with: to its parent, or else on standard error."""
    if has_parent.is_set():
        with suppress(OSError):
            os.write(_STDIN, str(error).encode(errors="backslashreplace")[:_MAX_ERROR_BYTES])
            return
    print(f"error: {error}", file=sys.stderr)


class Child:
    """One `forgeway COMMAND` process, seen from the parent."""

    def __init__(self, command: str, environment: Mapping[str, str], logs: Path) -> None:
        self.command = command
        self.log = logs / f"{command}.log"
        self.start_times: list[float] = []
        self._environment = {**environment, _SUPERVISED: "1"}
        self._last_line = ""
        self.log.touch()
        self._log_offset = self.log.stat().st_size
        self.start()

    def start(self) -> None:
        self.start_times.append(time.monotonic())
        self._socket, childs_end = socket.socketpair()
        with childs_end, self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "forgeway", self.command],
                env=self._environment,
                stdin=childs_end.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C goes only to the parent, which stops its children in order
            )

    def new_log_lines(self) -> list[str]:
        """The complete lines that the child has logged since the last call."""
        with self.log.open("rb") as log:
            log.seek(self._log_offset)
            text, newline, _unfinished = log.read().rpartition(b"\n")
        self._log_offset += len(text) + len(newline)
        lines = text.decode(errors="replace").splitlines()
        self._last_line = next(filter(None, reversed(lines)), self._last_line)
        return lines

    def describe_crash(self) -> str:
        if self.process.returncode < 0:
            return f"the {self.command} was killed by {signal.Signals(-self.process.returncode).name}"
        return f"the {self.command} stopped ({last_words(self._last_line)[:300]})"

    def reap(self, seconds: float) -> str:
        """Wait this long for the child to exit, then kill it. Returns the error that it reported, or ""."""
        try:
            self.process.wait(seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            self.process.kill()
            self.process.wait()
        error = ""
        with suppress(OSError):  # nothing was sent, or the child has been reaped before
            error = self._socket.recv(_MAX_ERROR_BYTES, socket.MSG_DONTWAIT).decode(errors="replace")
        self._socket.close()
        if error:
            with self.log.open("a") as log:
                print(f"error: {error}", file=log)
        return error
