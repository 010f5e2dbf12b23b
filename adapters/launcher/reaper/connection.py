"""The launcher's side of a reaper.

Invariant: an episode is cleaned up even if its reaper is stopped or killed. A stopped one is resumed, and a second one
does the work of one that was killed.
"""

import asyncio
import json
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

RESUME_SECONDS = 2.0
# The reaper imports this package alone, under a short name, because importing Forgeway would slow every episode.
_PROGRAM = "import sys; sys.path.append(sys.argv.pop(1)); from reaper.main import main; main()"
_MARKER = "FORGE_WORKDIR"


class ReaperConnection:
    def __init__(self, workdir: Path, folders: Sequence[Path], inherited: Mapping[str, str]) -> None:
        """`folders` are removed at the end. `workdir` marks the episode's processes, which have it in a variable."""
        self._folders = folders
        self._variables = {name: value for name, value in inherited.items() if name.endswith("LD_LIBRARY_PATH")}
        self._variables[_MARKER] = str(workdir)
        self._teardown: Mapping[str, Any] | None = None

    async def start(self) -> None:
        # Not asyncio's subprocesses: those are killed with their loop, and a reaper must outlive us to clean up.
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-Xutf8", "-c", _PROGRAM, Path(__file__).parents[1], *self._folders],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=self._variables,
                start_new_session=True,
            )
        self._replies, self._requests = await asyncio.open_connection(sock=ours, limit=2**20)

    async def run(self, process: Mapping[str, Any], teardown: Mapping[str, Any] | None) -> dict[str, Any]:
        """Runs one process. `teardown` comes with each, so that it has the latest variables if we are killed."""
        self._teardown = teardown
        self._send({"process": process})
        reply = await self._next_reply() or {"error": "the process that watched over it was killed"}
        if "error" in reply:
            raise ChildProcessError(reply["error"])
        return dict(reply["process"])

    async def close(self) -> dict[str, Any] | None:
        """Waits for the clean-up. Returns the teardown's result, if there is a teardown."""
        teardown = await self._finish()
        if self._process.returncode != 0:
            if teardown:
                self._teardown = None
            await self.start()
            self._send({"orphans": f"{_MARKER}={self._variables[_MARKER]}"})
            teardown = await self._finish() or teardown
        return teardown

    async def _finish(self) -> dict[str, Any] | None:
        teardown = None
        with suppress(OSError):
            self._requests.write_eof()
        while reply := await self._next_reply():
            teardown = reply.get("teardown")
        self._requests.close()
        await asyncio.to_thread(self._process.wait)
        return teardown

    def _send(self, request: Mapping[str, Any]) -> None:
        self._requests.write(json.dumps({**request, "teardown": self._teardown}).encode() + b"\n")

    async def _next_reply(self) -> dict[str, Any] | None:
        """None once the reaper has ended."""
        while True:
            try:
                async with asyncio.timeout(RESUME_SECONDS):
                    return dict(json.loads(await self._replies.readuntil(b"\n")))
            except TimeoutError:
                self._process.send_signal(signal.SIGCONT)
            except (asyncio.IncompleteReadError, ConnectionError):
                return None
