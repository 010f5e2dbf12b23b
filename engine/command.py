"""`forgeway engine`."""

import logging
import signal
import sys
from typing import Annotated

import typer

from forgeway.commands import options
from forgeway.logs import start_logging
from forgeway.ports import listen
from forgeway.settings import load_settings

from .vllm_command import vllm_command

log = logging.getLogger(__name__)


def engine(
    config: options.Config = None,
    model: options.Model = None,
    experiment: options.Experiment = None,
    home: options.Home = None,
    host: options.Host = None,
    port: options.Port = None,
    print_vllm_command: Annotated[
        bool, typer.Option("--print-vllm-command", help="Print the vLLM command line that these settings need.")
    ] = False,
) -> None:
    """Run the built-in engine, or print vLLM's command line."""
    settings = load_settings(config, {"model": model, "experiment": experiment, "home": home, "engine.port": port})
    host = host or "127.0.0.1"
    if print_vllm_command:
        print(vllm_command(settings, host=host, port=port or 8000))
        return

    with listen(host, settings.engine.port, setting="engine.port") as listener:
        # uvicorn takes these signals while it serves, and raises them again once it has shut down.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: sys.exit(0))
        start_logging("engine")
        log.info("loading %s", settings.model)
        from .server import serve  # torch takes seconds to import, and printing the command must work without it

        serve(settings.model, listener)
