"""The parent of one episode's processes. It is run as a script, with the standard library alone.

The launcher writes one JSON request for each process and reads one reply. On Linux the reaper adopts orphans, so it
also finds a process that has left its session. Elsewhere it ends process groups.

Invariant: however the launcher ends, the connection closes, and the reaper then runs the teardown, ends every process
and removes the episode's folders.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

GRACE_SECONDS = 3.0
_STDIN = 0
_TAIL_BYTES = 8192
_PR_SET_CHILD_SUBREAPER = 36
_LINUX = sys.platform == "linux"


class Reaper:
    def __init__(self) -> None:
        self._started: list[subprocess.Popen[bytes]] = []
        self._wakeups, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Handlers, because an ignored signal would stay ignored in the agent. Only the launcher ends a reaper.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        if _LINUX:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def run(self, request: dict[str, Any], *, stop_with_launcher: bool = True) -> dict[str, Any]:
        """Runs one process. Unless `keep_children` is set, what it leaves running is ended with it."""
        spared = self._roots()
        try:
            with Path(request["stdout"]).open("ab") as stdout, Path(request["stderr"]).open("ab") as stderr:
                # An agent may have deleted its folder, and must be scored all the same.
                Path(request["cwd"]).mkdir(parents=True, exist_ok=True)
                process = subprocess.Popen(
                    request["argv"],
                    cwd=request["cwd"],
                    env=request["env"],
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            return {"code": 127, "start_error": str(error)}
        self._started.append(process)
        deadline = time.monotonic() + request["timeout"]
        # The launcher sends nothing while a process runs, so readable input means that it has gone.
        watched = [self._wakeups, _STDIN] if stop_with_launcher else [self._wakeups]
        while (code := _reap(process.pid)) is None and (left := deadline - time.monotonic()) > 0:
            ready = select.select(watched, [], [], min(left, 3600))[0]
            if _STDIN in ready:
                break
            if ready:
                os.read(self._wakeups, 4096)
        if code is None or not request["keep_children"]:
            self.end(spared)
        output = {stream: _tail(Path(request[stream])) for stream in ("stdout", "stderr")}
        # The codes follow the shell: 124 after a timeout, and 128 plus the signal after a kill.
        if code is None:
            return {"code": 124, "timed_out": True, **output}
        return {"code": code if code >= 0 else 128 - code, "killed": code < 0, **output}

    def end(self, spared: frozenset[int] = frozenset()) -> None:
        """Sends SIGTERM before SIGKILL, so that `docker run` and `sudo` can pass the signal on."""
        terminated: set[int] = set()
        start = time.monotonic()
        while (roots := self._roots() - spared) and (waited := time.monotonic() - start) < 2 * GRACE_SECONDS:
            for target in _with_descendants(roots) if _LINUX else [-root for root in roots]:
                with contextlib.suppress(OSError):
                    if waited >= GRACE_SECONDS:
                        os.kill(target, signal.SIGKILL)
                    elif target not in terminated:
                        os.kill(target, signal.SIGTERM)
                terminated.add(target)
            time.sleep(0.02)

    def _roots(self) -> frozenset[int]:
        """Our living children, adopted ones included; or, where there is no adoption, the groups that we started."""
        try:
            _reap(0)
        except ChildProcessError:
            if _LINUX:
                return frozenset()
        if _LINUX:
            return frozenset(_children().get(os.getpid(), ()))
        return frozenset(process.pid for process in self._started if _group_is_alive(process.pid))


def _reap(wanted: int) -> int | None:
    """Collect the children that have ended, adopted ones too, until `wanted` is among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == wanted:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""


def _children() -> dict[int, list[int]]:
    """The ids of every process's children, from /proc."""
    children: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(folder.name))
    return children


def _with_descendants(roots: frozenset[int]) -> list[int]:
    children, found = _children(), list(roots)
    for pid in found:
        found += children.pop(pid, [])
    return found


def _group_is_alive(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    # Go's module cache, for one, makes its folders read-only.
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    reaper = Reaper()
    cleanup: dict[str, Any] = {}

    def reply(result: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            data = json.dumps(result).encode() + b"\n"
            while data:
                data = data[os.write(1, data) :]

    try:
        for line in sys.stdin.buffer:
            if not line.endswith(b"\n"):
                break
            request = json.loads(line)
            cleanup = request["cleanup"]
            reply(reaper.run(request))
    except ConnectionError:
        pass
    finally:
        if teardown := cleanup.get("teardown"):
            # The teardown may want to stop the set-up's services itself, so they are ended only afterwards.
            reply(reaper.run(teardown, stop_with_launcher=False))
        reaper.end()
        for folder in cleanup.get("folders", ()):
            _remove(folder)


if __name__ == "__main__":
    main()
