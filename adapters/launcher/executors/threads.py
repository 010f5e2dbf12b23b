"""Where the user's async functions run: never on the driver's event loop, so one that blocks cannot stall the run.

Invariants:
- Every async function of this process runs on the same loop. A client that is made once then works in a later call too.
- Its thread is a daemon, so a function that hangs cannot keep the process alive.
"""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

CLEANUP_SECONDS = 30
"""How long a coroutine that was cancelled may take to unwind."""


@functools.cache
def _rollout_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # When any task raises one of these, asyncio leaves the loop too. Whatever awaits that task still gets it.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="forgeway-rollouts", daemon=True).start()
    return loop


async def on_rollout_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Cancelling this cancels the coroutine, and waits for its `finally` blocks."""
    loop = _rollout_loop()
    started: Future[asyncio.Task[T]] = Future()
    ended: Future[asyncio.Task[T]] = Future()

    def start() -> None:
        started.set_result(loop.create_task(coroutine))
        started.result().add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(start)
    ending = asyncio.wrap_future(ended)
    try:
        return (await asyncio.shield(ending)).result()
    except asyncio.CancelledError:
        loop.call_soon_threadsafe(lambda: started.result().cancel())
        await asyncio.wait([ending], timeout=CLEANUP_SECONDS)
        raise
