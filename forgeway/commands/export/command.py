"""`forgeway export`."""

import asyncio
import importlib
from contextlib import aclosing
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from ...errors import ForgewayError
from ...pool import Selection, open_pool
from ...settings import Settings
from ...types import Version
from .. import options
from .files import check_name, writing
from .rows import branch_rows

app = typer.Typer(
    help="""Write episodes or weights to files.

    Examples:
      forgeway export episodes --to episodes.jsonl
      forgeway export weights --to my-adapter
    """
)


class State(StrEnum):  # typer takes a list of enums, but not a list of literals
    open = "open"
    scored = "scored"
    failed = "failed"
    expired = "expired"


@app.command()
@options.shared(*options.POOL)
async def episodes(
    flags: options.Flags,
    to: Annotated[Path, typer.Option(help="A .jsonl, .jsonl.gz or .parquet file. It is replaced.")],
    tokens: Annotated[bool, typer.Option("--tokens", help="Add token ids, a loss mask and logprobs.")] = False,
    state: Annotated[list[State] | None, typer.Option(help="Only this state; may be repeated. Absent: scored.")] = None,
    split: Annotated[Literal["train", "eval"] | None, typer.Option(help="Only this split.")] = None,
    domain: Annotated[list[str] | None, typer.Option(help="Only this domain; may be repeated.")] = None,
    task: Annotated[list[str] | None, typer.Option(help="Only this task; may be repeated.")] = None,
    min_reward: Annotated[float | None, typer.Option(help="Only episodes with at least this reward.")] = None,
    max_reward: Annotated[float | None, typer.Option(help="Only episodes with at most this reward.")] = None,
    min_version: Annotated[
        int | None, typer.Option(min=0, max=2**31 - 1, help="Only episodes sampled from this version on.")
    ] = None,
) -> None:
    """Write episodes as a file that Hugging Face `datasets` loads, one row for each branch.

    Example:
      forgeway export episodes --to best.parquet --min-reward 1
    """
    settings = flags.load()
    check_name(to)
    selection = Selection(
        states=state or [State.scored],
        domains=domain or (),
        tasks=task or (),
        split=split,
        min_reward=min_reward,
        max_reward=max_reward,
        min_version=min_version,
    )
    num_episodes, num_rows = await write_episodes(settings, selection, to, tokens=tokens)
    print(f"Wrote {num_episodes:,} episodes to {to}, as {num_rows:,} rows: one for each branch.")


async def write_episodes(settings: Settings, selection: Selection, to: Path, *, tokens: bool) -> tuple[int, int]:
    """Returns the numbers of episodes and of rows that were written."""
    num_episodes = num_rows = 0
    async with (
        open_pool(settings, create=False) as pool,
        aclosing(pool.records.stream(selection, tokens=tokens)) as stream,
    ):
        with writing(to, tokens=tokens) as write:
            async for episode, calls in stream:
                for row in branch_rows(episode, calls, tokens=tokens):
                    write(row)
                    num_rows += 1
                    num_episodes += row["branch"] == 0
            if not num_rows:
                raise ForgewayError(
                    f"no {' or '.join(selection.states)} episode with a reply matches, so {to} was not written; "
                    "loosen the filters, or add --state open for episodes that have no reward yet"
                )
    return num_episodes, num_rows


@app.command()
@options.shared(*options.POOL)
def weights(
    flags: options.Flags,
    to: Annotated[Path, typer.Option(help="A folder that is new or empty.")],
    version: Annotated[int | None, typer.Option(min=0, help="The version to write. Absent: the live one.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add the adapter to the base model's weights.")] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16"], typer.Option(help="The merged weights' type; bfloat16 loses small updates.")
    ] = "float32",
) -> None:
    """Write a version as a PEFT folder, or as a Hugging Face model folder.

    Examples:
      forgeway export weights --to my-adapter
      forgeway export weights --to my-model --version 12 --merge
    """
    settings = flags.load()
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise ForgewayError(f"{to} exists and is not an empty folder; give --to a new one")
    model, chosen, newest = asyncio.run(_find_version(settings, version))
    # Imported by name: the common package never imports a process's folder, and this one needs torch.
    exporter = importlib.import_module("forgeway.trainer.checkpoint.export")
    kind = exporter.export_weights(model, chosen, to, merge=merge, dtype=dtype)
    print(f"Wrote version {chosen.version} to {to}, as {kind}.")
    if version is None and newest > chosen.version:
        print(f"That is the live version. For the newest, pass --version {newest}.")


async def _find_version(settings: Settings, number: int | None) -> tuple[str, Version, int]:
    async with open_pool(settings, create=False) as pool:
        version = await (pool.versions.live() if number is None else pool.versions.require(number))
        newest = (await pool.versions.newest()).version
        model = await pool.experiment.model() or settings.model
    return model, version, newest
