"""The reaper's main loop. The launcher writes one JSON request for each process, and reads one reply.

Invariants:
- However the launcher ends, the connection closes. The reaper then runs the teardown, ends every process and removes
  the folders that its arguments name.
- Every wait reads the processes' output, so that none of them blocks on a full pipe.
"""

import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from . import folders, process_tree
from .output import SAVED_BYTES, SHOWN_BYTES, Output
from .parent import Parent

GRACE_SECONDS = 3.0
_STDIN, _STDOUT = 0, 1
_HARMLESS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Reaper:
    def __init__(self) -> None:
        self._parents: list[Parent] = []
        self._outputs: list[Output] = []
        self._wakeups, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Handlers, because an ignored signal would stay ignored in the agent. Only the launcher ends a reaper.
        for number in (signal.SIGCHLD, *_HARMLESS_SIGNALS):
            signal.signal(number, lambda *_: None)
        process_tree.adopt_orphans()

    def next_request(self) -> dict[str, Any] | None:
        """None once the launcher has closed the connection, or is gone."""
        while not self._wait(None, [_STDIN]):
            pass
        try:
            line = sys.stdin.buffer.readline()
        except ConnectionError:
            return None
        return json.loads(line) if line.endswith(b"\n") else None

    def run(self, request: dict[str, Any], *, stop_with_launcher: bool = True) -> dict[str, Any]:
        """Runs one process. Unless `keep_children` is set, what it leaves running is ended with it."""
        spared = self._roots()
        deadline = time.monotonic() + request["timeout"]
        with ExitStack() as files:
            saved = request["stdout_file"] and files.enter_context(Path(request["stdout_file"]).open("wb"))
            stdout, stderr = Output(SAVED_BYTES if saved else SHOWN_BYTES), Output(SHOWN_BYTES)
            self._outputs += [stdout, stderr]
            with stdout.writer, stderr.writer:
                parent = Parent(request, stdout.writer, stderr.writer)
            self._parents.append(parent)
            # The launcher sends nothing while a process runs, so readable input means that it has gone.
            watched = [parent.reports, _STDIN] if stop_with_launcher else [parent.reports]
            while not (ending := parent.ending()) and (left := deadline - time.monotonic()) > 0:
                if _STDIN in self._wait(min(left, 3600), watched):
                    break
            if not ending or not request["keep_children"]:
                self.end(lambda: self._roots() - spared)
            self._wait(0)
            if saved:
                saved.write(stdout.kept())
        output = {"stdout": stdout.shown(), "stderr": stderr.shown(), "stdout_cut": bool(saved and stdout.dropped)}
        # 124 is the status of the `timeout` command.
        return (ending or {"code": 124, "timed_out": True}) | output

    def end(self, find_roots: Callable[[], frozenset[int]] | None = None) -> None:
        """Ends these processes and their descendants; by default, all of ours.

        SIGTERM comes before SIGKILL, so that `docker run` and `sudo` can pass the signal on.
        """
        find_roots = find_roots or self._roots
        terminated: set[int] = set()
        start = time.monotonic()
        while (roots := find_roots()) and (waited := time.monotonic() - start) < 2 * GRACE_SECONDS:
            # A parent ends by itself after its last descendant, which is how we know that none has been missed.
            groups = process_tree.groups_under(roots) - {parent.pid for parent in self._parents if parent.is_alive}
            for group in groups:
                with suppress(OSError):
                    if waited >= GRACE_SECONDS:
                        os.killpg(group, signal.SIGKILL)
                    elif group not in terminated:
                        os.killpg(group, signal.SIGTERM)
            terminated |= groups
            self._wait(0.02)

    def _wait(self, seconds: float | None, watched: Collection[int] = ()) -> set[int]:
        """Waits for output, a signal or one of the `watched` descriptors. Returns those of them that can be read."""
        outputs = {output.reader.fileno(): output for output in self._outputs if not output.reader.closed}
        ready = set(select.select([self._wakeups, *outputs, *watched], [], [], seconds)[0])
        for descriptor in ready & outputs.keys():
            outputs[descriptor].read()
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
            self._collect_children()
        return ready.intersection(watched)

    def _collect_children(self) -> bool:
        """Collects the children that have ended, and resumes those that were stopped. False if none is left."""
        try:
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = changed
                for parent in self._parents:
                    if parent.pid == pid:
                        parent.notice(status)
        except ChildProcessError:
            return False
        return True

    def _roots(self) -> frozenset[int]:
        """Our living children, adopted ones included; or, where there is no adoption, the groups that we started."""
        has_children = self._collect_children()
        if not process_tree.LINUX:
            return process_tree.living_groups(parent.group for parent in self._parents if parent.group)
        return process_tree.children_of(os.getpid()) if has_children else frozenset()


def _reply(message: dict[str, Any]) -> None:
    data = json.dumps(message).encode() + b"\n"
    with suppress(OSError):
        while data:
            data = data[os.write(_STDOUT, data) :]


def _serve(reaper: Reaper, request: dict[str, Any]) -> None:
    if marker := request.get("orphans"):
        reaper.end(lambda: process_tree.with_variable(marker))
        return
    try:
        _reply({"process": reaper.run(request["process"])})
    except OSError as error:
        _reply({"error": str(error)})


def main() -> None:
    reaper, teardown = Reaper(), None
    with ExitStack() as cleanup:
        for folder in sys.argv[1:]:
            cleanup.callback(folders.remove, Path(folder))
        # The teardown may want to stop the set-up's services itself, so they are ended only afterwards.
        cleanup.callback(reaper.end)
        while request := reaper.next_request():
            teardown = request["teardown"]
            _serve(reaper, request)
        if teardown:
            _reply({"teardown": reaper.run(teardown, stop_with_launcher=False)})
