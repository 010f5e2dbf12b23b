"""`forgeway trainer` and `forgeway sft`."""

import os
import signal
from functools import partial
from typing import Annotated, Literal

import typer

from forgeway.commands import options
from forgeway.errors import ForgewayError
from forgeway.up.imports import long_lived_imports


@options.shared(options.MODEL, *options.POOL)
def trainer(
    flags: options.Flags,
    max_steps: Annotated[int | None, typer.Option(help="The step at which to exit.")] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Idle after the last step, for a supervisor that restarts whatever exits.")
    ] = False,
) -> None:
    """Train on the recorded episodes, and commit a new version after each step.

    Example:
      forgeway trainer --max-steps 100 --set train.lora_rank=32
    """
    settings = flags.load({"train.max_steps": max_steps})
    # Importing torch takes seconds. A signal in that time can exit at once, as there is nothing to clean up yet.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    with long_lived_imports():
        from .loop import train
        from .main import run_process

    run_process(settings, train, status_if_stopped=0, stay=stay)


@options.shared(options.MODEL, *options.POOL)
def sft(
    flags: options.Flags,
    min_reward: Annotated[float, typer.Option(help="Episodes with a lower reward are left out.")] = 1.0,
    source: Annotated[Literal["all", "imported", "pooled"], typer.Option(help="Which episodes to use.")] = "all",
    domain: Annotated[list[str] | None, typer.Option(help="Only this domain; may be repeated.")] = None,
    upstream: Annotated[list[str] | None, typer.Option(help="Learn this upstream's replies; may be repeated.")] = None,
    held_out: Annotated[float, typer.Option(help="The fraction of tasks held out to measure the loss.")] = 0.1,
    epochs: Annotated[int, typer.Option(min=1, max=1000, help="Passes over the episodes.")] = 1,
    episodes_per_step: Annotated[int, typer.Option(min=1, help="Episodes in each update.")] = 8,
    learning_rate: Annotated[float | None, typer.Option(help="Overrides train.learning_rate.")] = None,
) -> None:
    """Fine-tune the newest version on the best stored episodes, and commit the result as the next version.

    Example:
      forgeway sft --source imported --epochs 3 --learning-rate 1e-4
    """
    settings = flags.load({"train.learning_rate": learning_rate})
    # Fine-tuning has a loss of its own, so a reference model would only take memory.
    supervised = settings.train.model_copy(update={"loss": "cispo", "reference_model": None, "kl_weight": 0.0})
    settings = settings.model_copy(update={"train": supervised})
    if not 0 <= held_out < 1:
        raise ForgewayError("--held-out is a fraction of the tasks: at least 0 and below 1, as in 0.1")
    with long_lived_imports():
        from .main import run_process
        from .sft import Recipe, fine_tune

    recipe = Recipe(
        min_reward=min_reward,
        imported=None if source == "all" else source == "imported",
        domains=domain or (),
        upstreams=upstream or (),
        held_out=held_out,
        epochs=epochs,
        episodes_per_step=episodes_per_step,
    )
    run_process(settings, partial(fine_tune, recipe), status_if_stopped=130)
