"""Flags that several commands share. Each overrides the setting of the same name."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[Path | None, typer.Option("--config", help="The settings file, if not forgeway.toml.")]
Model = Annotated[str | None, typer.Option("--model", help="The model: a Hugging Face name or a folder.")]
Experiment = Annotated[str | None, typer.Option("--experiment", help="The experiment's name.")]
Home = Annotated[Path | None, typer.Option("--home", help="The folder for weights, logs, keys and the database.")]
DatabaseUrl = Annotated[str | None, typer.Option("--database-url", help="A Postgres, in place of the embedded one.")]
Host = Annotated[str | None, typer.Option("--host", help="The address to listen on.")]
Port = Annotated[int | None, typer.Option("--port", help="The port to listen on.")]
EngineUrls = Annotated[list[str] | None, typer.Option("--engine-url", help="A vLLM server; may be repeated.")]
