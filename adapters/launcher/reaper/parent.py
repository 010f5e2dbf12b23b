"""The parent of one of an episode's processes: a fork of the reaper that only starts it and waits.

Invariants:
- A process that kills its parent has not killed the reaper. It counts as killed itself.
- On Linux the parent adopts the process's orphans, and lives until the last of them has ended.
"""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from . import folders, process_tree


class Parent:
    def __init__(self, request: dict[str, Any], stdout: BinaryIO, stderr: BinaryIO) -> None:
        # We keep `writer` open too, so that `reports` is readable only when it holds a report.
        self.reports, writer = os.pipe()
        os.set_blocking(self.reports, False)
        self._reported: dict[str, Any] = {}
        self._own_returncode: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _start_and_wait(request, stdout, stderr, writer)
            finally:
                os._exit(0)

    @property
    def is_alive(self) -> bool:
        return self._own_returncode is None

    @property
    def group(self) -> int | None:
        """The process group of the process that it started."""
        return self._reported.get("pid")

    def notice(self, status: int) -> None:
        """Takes the parent's own status, as `waitpid` gave it."""
        if os.WIFSTOPPED(status):
            os.kill(self.pid, signal.SIGCONT)
        else:
            self._own_returncode = os.waitstatus_to_exitcode(status)

    def ending(self) -> dict[str, Any] | None:
        """How the process ended, or None while it runs. As in a shell, a kill by signal N gives 128 + N."""
        with suppress(BlockingIOError):
            for line in os.read(self.reports, 2**16).splitlines():
                self._reported |= json.loads(line)
        if "start_error" in self._reported:
            return {"code": 127, "start_error": self._reported["start_error"]}
        code = self._reported.get("returncode", self._own_returncode)
        if code is None:
            return None
        return {"code": code if code >= 0 else 128 - code, "killed": code < 0}


def _start_and_wait(request: dict[str, Any], stdout: BinaryIO, stderr: BinaryIO, reports: int) -> None:
    def report(**fields: object) -> None:
        os.write(reports, json.dumps(fields).encode() + b"\n")

    try:
        os.setsid()
        process_tree.adopt_orphans()
        # Let go of the connection, whose end tells the launcher that the reaper is gone.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1):
            os.dup2(nowhere, descriptor)
        folders.make_usable(Path(request["cwd"]))
        process = subprocess.Popen(
            request["argv"],
            cwd=request["cwd"],
            env=request["env"],
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        # Cut so that the report is one atomic write to the pipe.
        report(start_error=str(error)[:300])
        return
    report(pid=process.pid)
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == process.pid:
                report(returncode=os.waitstatus_to_exitcode(status))
