"""Runs the driver to its end from synchronous code: a command, a script, or a notebook's cell.

The driver has a thread and an event loop of its own, because a notebook's thread already runs a loop.

Invariant: after Ctrl-C, SIGTERM or a closed terminal, the driver has unwound before the caller hears of it.
"""

import asyncio
import concurrent.futures
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from forgeway.up.threads import in_own_thread

T = TypeVar("T")

_WAKE_SECONDS = 0.1
"""Python runs a signal's handler only in the main thread, and only while that thread is awake."""


def run_interruptibly(main: Coroutine[Any, Any, T]) -> T:
    """Raises KeyboardInterrupt after SIGINT, and SystemExit after the other signals."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(main)
    received: list[int] = []

    def stop(number: int) -> None:
        received.append(number)
        if not task.done():
            loop.call_soon_threadsafe(task.cancel)

    def drive() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([task]))

    with _handling_signals(stop):
        driver = in_own_thread(drive)
        try:
            while not driver.done():
                concurrent.futures.wait([driver], _WAKE_SECONDS)
        finally:
            if not driver.done():  # a handler of the user's own has raised
                loop.call_soon_threadsafe(task.cancel)
            driver.result()
    if received:
        print("stopped; episodes that were under way have been failed", file=sys.stderr)
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
    error = task.exception()
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error:
        raise error
    return task.result()


@contextmanager
def _handling_signals(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # no other thread may set handlers
        numbers = []
    previous = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
