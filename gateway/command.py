"""`forgeway gateway`."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
import uvloop

from forgeway.commands import options
from forgeway.home import local_url, publishing_url
from forgeway.logs import start_logging
from forgeway.pool import open_pool
from forgeway.settings import Settings
from forgeway.up.imports import load_function
from forgeway.up.open_files import allow_open_files
from forgeway.up.ports import listen

from .api.connections import WriteTimeoutProtocol
from .api.keys import Keys
from .app import running_app
from .limits import CALLS_IN_FLIGHT
from .offload import favour_the_event_loop
from .rewards import Grader
from .text import Codec
from .upstreams import read_keys
from .workers import run_workers

log = logging.getLogger(__name__)

DRAIN_SECONDS = 120


@options.shared(options.MODEL, *options.POOL, options.HOST, options.PORT, options.ENGINE_URL)
def gateway(flags: options.Flags) -> None:
    """Serve agents from the engines and record their calls. SIGTERM lets the calls in flight finish first.

    Example:
      forgeway gateway --engine-url http://gpu-1:8000 --set gateway.workers=4
    """
    settings = flags.load()
    start_logging("gateway")
    allow_open_files(2 * CALLS_IN_FLIGHT + 2048)  # a call holds two sockets
    # One text is tokenized at a time, so a pool of threads would only spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    keys, grader = Keys(settings), Grader(settings.reward)
    if settings.reward.advantage:
        load_function(settings.reward.advantage)  # now, so that no import holds up the first group
    read_keys(settings)  # A missing one is reported before the model loads, and not by every worker.
    with listen(settings.gateway.host, settings.gateway.port, setting="gateway.port") as listener:
        codec = Codec.load(
            settings.model,
            template_kwargs=settings.gateway.chat_template_kwargs,
            keep_reasoning=settings.gateway.reasoning == "keep",
        )

        def work() -> None:
            uvloop.run(_serve(settings, codec, keys, grader, listener))

        if settings.gateway.workers == 1:
            work()
        else:
            uvloop.run(_check_experiment(settings, codec))
            run_workers(settings.gateway.workers, work)


async def _check_experiment(settings: Settings, codec: Codec) -> None:
    """Fail before forking, so that an error is printed once and not by every worker."""
    async with open_pool(settings, workers=settings.gateway.workers) as pool:
        await pool.experiment.check_identity(tokenizer=codec.fingerprint)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again on exit, and kill the process before the pool is closed."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.handle_exit, number, None)
        yield


async def _serve(settings: Settings, codec: Codec, keys: Keys, grader: Grader, listener: socket.socket) -> None:
    async with open_pool(settings, workers=settings.gateway.workers) as pool:
        await pool.experiment.check_identity(tokenizer=codec.fingerprint)
        async with running_app(pool, codec, keys, grader) as app:
            server = _Server(
                uvicorn.Config(
                    app,
                    http=WriteTimeoutProtocol,
                    ws="none",
                    lifespan="off",
                    log_config=None,
                    access_log=False,
                    server_header=False,
                    proxy_headers=False,
                    backlog=4096,
                    timeout_keep_alive=620,  # longer than clients and load balancers keep an idle connection
                    timeout_graceful_shutdown=DRAIN_SECONDS,
                )
            )
            app.state.stopping = lambda: server.should_exit
            # Imported objects live as long as the process, so the garbage collector can skip them.
            gc.freeze()
            gc.set_threshold(20_000)  # at the default of 700, parsing one long history triggers a collection
            log.info("serving %s at %s/v1", settings.model, local_url(settings))
            favour_the_event_loop()
            with publishing_url(settings):
                await server.serve([listener])
