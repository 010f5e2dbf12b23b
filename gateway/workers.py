"""Several gateway processes on one port. Each is a whole gateway; like any two, they share state through Postgres."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait

from forgeway.errors import ForgewayError

log = logging.getLogger(__name__)

_SHORTEST_LIFE_SECONDS = 10


def run_workers(count: int, work: Callable[[], None]) -> None:
    """Run `work` in `count` processes until SIGINT or SIGTERM. A worker that dies is replaced.

    Each worker waits for a pipe to close, so all of them end even if this process is killed outright.
    """
    read_end, write_end = os.pipe()
    stopping = threading.Event()

    def stop(*_: object) -> None:
        if not stopping.is_set():
            stopping.set()
            os.close(write_end)

    def follow_parent() -> None:
        os.read(read_end, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def worker() -> None:
        stop()  # only the parent may hold the pipe open
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=follow_parent, daemon=True).start()
        work()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    # Forked, so that the workers share the listening socket and the tokenizer's memory.
    context = multiprocessing.get_context("fork")
    started: dict[multiprocessing.process.BaseProcess, float] = {}
    try:
        while not stopping.is_set():
            while len(started) < count:
                process = context.Process(target=worker)
                started[process] = time.monotonic()
                process.start()
            wait([process.sentinel for process in started], timeout=1)
            for ended in [process for process in started if not process.is_alive() and not stopping.is_set()]:
                if time.monotonic() - started.pop(ended) < _SHORTEST_LIFE_SECONDS and ended.exitcode == 1:
                    raise ForgewayError("a worker failed as it started; its error is above")
                log.warning("worker %s ended with code %s; starting another", ended.pid, ended.exitcode)
    finally:
        stop()
        for one in started:
            one.join()
