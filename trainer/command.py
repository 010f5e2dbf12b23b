"""`forgeway trainer` and `forgeway sft`."""

import os
import signal
from typing import Annotated

import typer

from forgeway.commands import options
from forgeway.settings import load_settings


def trainer(
    config: options.Config = None,
    model: options.Model = None,
    experiment: options.Experiment = None,
    home: options.Home = None,
    database_url: options.DatabaseUrl = None,
    max_steps: Annotated[int | None, typer.Option(help="The step at which to exit.")] = None,
) -> None:
    """Run the trainer."""
    flags = {"model": model, "experiment": experiment, "home": home, "database_url": database_url}
    settings = load_settings(config, flags | {"train.max_steps": max_steps})
    for number in (signal.SIGINT, signal.SIGTERM):  # importing torch takes seconds, with nothing yet to put away
        signal.signal(number, lambda *_: os._exit(0))
    from .loop import train
    from .process import run_process

    run_process(settings, train, status_if_stopped=0)
