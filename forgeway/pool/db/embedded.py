"""The embedded Postgres: one server per home, on loopback, behind a generated password.

Every process that uses it holds a shared lock. The first starts the server and the last stops it, so `sql` works
whether or not `up` is running, and a server that outlived a killed process is simply taken over.
A copy of a home never uses or stops its original's server, although it holds the same pid file, port and password.
"""

import fcntl
import logging
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Self

import psutil

from ...errors import ForgewayError
from ...home import generated_secret, make_home
from ...up.ports import free_port
from . import disk
from .binaries import as_account, find_binaries, unprivileged_account

log = logging.getLogger(__name__)

START_SECONDS = 120
WATCH_SECONDS = 2.0
_ORPHANED_BACKENDS = "shared memory block"
"""Part of Postgres' error when backends of a killed server are still running. They soon exit, so the start is retried."""


class EmbeddedPostgres:
    def __init__(self, home: Path, *, use_reserve: bool = False) -> None:
        """With `use_reserve`, the room that is kept for a full disk is free for as long as the server is in use."""
        self._use_reserve = use_reserve
        self._home = home
        self.folder = home / "postgres"
        self._data = self.folder / "data"
        self._log = home / "logs" / "postgres.log"
        self._reserve = self.folder / "reserve"
        self._port = 0
        self._users_lock: IO[str] | None = None
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def exists(self) -> bool:
        return (self._data / "PG_VERSION").exists()

    @property
    def url(self) -> str:
        return f"postgresql://forgeway:{self._password()}@127.0.0.1:{self._port}/postgres?sslmode=disable"

    def __enter__(self) -> Self:
        if self._use_reserve and disk.free_bytes(self.folder) < disk.LOW_BYTES:
            self._reserve.unlink(missing_ok=True)
        make_home(self._home)
        self.folder.mkdir(mode=0o711, exist_ok=True)
        self._log.parent.mkdir(exist_ok=True)
        self._users_lock = self._open_lock("users.lock")
        try:
            fcntl.flock(self._users_lock, fcntl.LOCK_SH)
            self.ensure_running()
            if not self._use_reserve:
                with self._start_lock():
                    disk.keep_reserve(self._reserve)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        assert self._users_lock is not None
        with self._start_lock(), self._users_lock:
            if self._use_reserve:
                disk.keep_reserve(self._reserve)
            try:
                fcntl.flock(self._users_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            self._stop()

    def ensure_running(self) -> None:
        """Start the server unless it runs. After a crash it comes back on the same port."""
        with self._start_lock(), self._naming_a_full_disk():
            if self._child is not None:
                self._child.poll()
            if not self.exists:
                self._create()
            deadline = time.monotonic() + START_SECONDS
            while True:
                if self._server() is None:
                    self._start()
                try:
                    return self._await_ready()
                except ForgewayError as error:
                    if _ORPHANED_BACKENDS not in str(error) or time.monotonic() > deadline:
                        raise
                time.sleep(0.5)

    @contextmanager
    def kept_running(self) -> Iterator[None]:
        """Restart the server whenever it dies. Without `forgeway up`, no other process would."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(WATCH_SECONDS):
                try:
                    self.ensure_running()
                except (ForgewayError, OSError) as error:
                    log.error("%s", error)

        watcher = threading.Thread(target=watch, name="postgres", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    @contextmanager
    def _naming_a_full_disk(self) -> Iterator[None]:
        """Postgres' log cannot say so: it is on the same disk."""
        try:
            yield
        except (ForgewayError, OSError):
            if problem := disk.full_disk(self.folder):
                raise ForgewayError(f"the embedded Postgres cannot start: {problem}") from None
            raise

    def _password(self) -> str:
        return generated_secret(self._home / "database_password")

    def _open_lock(self, name: str) -> IO[str]:
        try:
            return (self.folder / name).open("a")
        except PermissionError:
            raise ForgewayError(f"{self.folder} belongs to another user; run as that user, or set `home`") from None

    @contextmanager
    def _start_lock(self) -> Iterator[None]:
        with self._open_lock("start.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _create(self) -> None:
        # Create it under a temporary name, so that an interrupted start leaves no partial database.
        staging = self.folder / "draft"
        shutil.rmtree(staging, ignore_errors=True)
        (staging / "data").mkdir(mode=0o700, parents=True)
        staging.chmod(0o700)
        (staging / "password").write_text(self._password())
        if account := unprivileged_account():
            for path in (staging, staging / "data", staging / "password"):
                os.chown(path, account.pw_uid, account.pw_gid)
        options = ["--username=forgeway", "--pwfile={}/password", "--auth=scram-sha-256", "--encoding=UTF8"]
        if self._spawn(find_binaries() / "initdb", staging, ["--pgdata={}/data", "--locale=C", *options]).wait():
            raise self._failure("could not be created")
        (staging / "data").rename(self._data)
        shutil.rmtree(staging)

    def _start(self) -> None:
        binaries = find_binaries(int((self._data / "PG_VERSION").read_text()))
        if (self._data / "global" / "pg_control").stat().st_nlink > 1:
            raise ForgewayError(
                f"the files in {self._data} are hard links, so writing them would damage the other copy; "
                "delete the copy, and make it again with `cp -a`"
            )
        # A dead server's pid may have been reused, and Postgres would then refuse to start.
        # It still detects a surviving backend of the dead server, through shared memory.
        (self._data / "postmaster.pid").unlink(missing_ok=True)
        options = ["listen_addresses=127.0.0.1", "unix_socket_directories=", f"port={self._choose_port()}"]
        self._child = self._spawn(binaries / "postgres", self._data, ["-D", "{}", *(f"--{one}" for one in options)])

    def _choose_port(self) -> int:
        """Reuse the previous port if it is free: running processes and the URLs of read-only roles still name it."""
        port_file, owner_file = self.folder / "port", self.folder / "port_owner"
        owner = str(self._data.stat().st_ino)
        # On its original's port, a copy would get the original's connections whenever that server was down.
        is_copy = owner_file.exists() and owner_file.read_text() != owner
        port = self._port or free_port()
        with suppress(OSError, ValueError, OverflowError):
            previous = int(port_file.read_text())
            socket.create_server(("127.0.0.1", previous)).close()
            port = port if is_copy else previous
        for file, text in ((port_file, str(port)), (owner_file, owner)):
            if not file.exists() or file.read_text() != text:  # a write to a full disk would leave the file empty
                file.write_text(text)
        return port

    def _spawn(self, program: Path, folder: Path, arguments: list[str]) -> subprocess.Popen[bytes]:
        """`{}` in an argument stands for the folder."""
        account = unprivileged_account()
        # The account may not be allowed into root's folders, so it reaches its own through an open descriptor.
        descriptor = os.open(folder, os.O_RDONLY)
        place = f"/proc/self/fd/{descriptor}" if account else str(folder)
        try:
            with self._log.open("ab") as output:
                return subprocess.Popen(
                    [*as_account(account, program), *(argument.replace("{}", place) for argument in arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd="/",
                    env={"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"},
                    pass_fds=[descriptor],
                    start_new_session=True,  # Ctrl-C must not reach it before the processes that still write to it
                )
        finally:
            os.close(descriptor)

    def _pid_file(self) -> list[str]:
        try:
            return (self._data / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return []

    def _server(self) -> psutil.Process | None:
        try:
            process = psutil.Process(int(self._pid_file()[0]))
            if process.status() == psutil.STATUS_ZOMBIE or process.name() != "postgres":
                return None
            return process if self._serves_this_folder(process) else None
        except (IndexError, ValueError, FileNotFoundError, psutil.Error):
            return None

    def _serves_this_folder(self, process: psutil.Process) -> bool:
        """The pid may be that of another home's server: the file was copied from there, or the pid has been reused."""
        try:
            return self._data.samefile(process.cwd())
        except psutil.AccessDenied:
            # Root in a container may not look into another user's process. But the file holds the server's start time,
            # and the key of its shared memory, which Postgres takes from the inode of its folder.
            lines = self._pid_file()
            started_with_file = abs(process.create_time() - int(lines[2])) < 60
            return started_with_file and (int(lines[6].split()[0]) - self._data.stat().st_ino) % 2**32 == 0

    def _await_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            lines = self._pid_file()
            if len(lines) >= 8 and lines[7].strip() == "ready" and self._server():
                self._port = int(lines[3])
                return
            if self._server() is None and (self._child is None or self._child.poll() is not None):
                break
            time.sleep(0.02)
        raise self._failure("did not start")

    def _stop(self) -> None:
        if server := self._server():
            server.send_signal(signal.SIGINT)  # a fast shutdown
            deadline = time.monotonic() + START_SECONDS
            while self._server() and time.monotonic() < deadline:
                time.sleep(0.02)
        if self._child is not None:
            self._child.wait(START_SECONDS)

    def _failure(self, what: str) -> ForgewayError:
        lines = self._log.read_text(errors="replace").splitlines()[-10:]
        cause = next((line for line in reversed(lines) if "FATAL" in line or "error" in line), "")
        return ForgewayError(f"the embedded Postgres {what}: {cause.strip()} (see {self._log}, or set database_url)")
