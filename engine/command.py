"""`forgeway engine`."""

import logging
import signal
import sys
from typing import Annotated

import typer

from forgeway.commands import options
from forgeway.errors import ForgewayError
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
    vllm_flags: Annotated[
        list[str] | None, typer.Argument(metavar="[-- VLLM_FLAGS...]", help="Flags to merge into vLLM's command line.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    print_vllm_command: Annotated[
        bool, typer.Option("--print-vllm-command", help="Print the vLLM command line that these settings need.")
    ] = False,
) -> None:
    """Run the built-in engine, or print vLLM's command line.

    Examples:
      forgeway engine --port 8401
      forgeway engine --model Qwen/Qwen3-8B --print-vllm-command -- -tp 2
    """
    settings = flags.load()
    host = host or "127.0.0.1"  # an empty host would mean every address
    if print_vllm_command:
        port = settings.engine.port if flags.given("engine.port") else _VLLM_PORT
        print(vllm_command(settings, host=host, port=port, own_flags=vllm_flags or ()))
        return
    if vllm_flags:
        raise ForgewayError(
            f"the built-in engine does not take {vllm_flags[0]!r}; flags for vLLM need --print-vllm-command"
        )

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
