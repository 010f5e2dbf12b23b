"""`forgeway engine`."""

import logging
import signal
import sys
from typing import Annotated

import typer

from forgeway.commands import options
from forgeway.logs import start_logging
from forgeway.up.imports import long_lived_imports
from forgeway.up.ports import listen

from .vllm_command import vllm_command

log = logging.getLogger(__name__)

_PORT = options.Flag("port", "engine.port", int, "The port to listen on.")
_VLLM_PORT = 8000


@options.shared(options.MODEL, options.EXPERIMENT, options.HOME, _PORT)
def engine(
    flags: options.Flags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    print_vllm_command: Annotated[
        bool, typer.Option("--print-vllm-command", help="Print the vLLM command line that these settings need.")
    ] = False,
) -> None:
    """Run the built-in engine, or print vLLM's command line.

    Examples:
      forgeway engine --port 8401
      forgeway engine --model Qwen/Qwen3-8B --print-vllm-command
    """
    settings = flags.load()
    host = host or "127.0.0.1"  # an empty host would mean every address
    if print_vllm_command:
        port = settings.engine.port if flags.given("engine.port") else _VLLM_PORT
        print(vllm_command(settings, host=host, port=port))
        return

    with listen(host, settings.engine.port, setting="engine.port") as listener:
        # uvicorn handles these signals while it serves, and raises them again once it has shut down.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: sys.exit(0))
        start_logging("engine")
        log.info("loading %s", settings.model)
        # torch takes seconds to import, and printing the command must work without it.
        with long_lived_imports():
            from .server import serve

        serve(settings.model, listener)
