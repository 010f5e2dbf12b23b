"""`forgeway import`.

Invariant: nothing is stored until every record of every file has been checked.
"""

import asyncio
import logging
import math
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from forgeway.commands import options
from forgeway.errors import ForgewayError
from forgeway.pool import ImportedEpisode, NoDatabase, NoExperiment, open_pool
from forgeway.settings import Settings

from ..conversation import Refusal
from .files import BadRecord, read_json, read_records
from .notes import NoteSummary
from .replies import ImportCodec, as_calls, unlearned_parts
from .rewards import ASSUMED_REWARD, ASSUMED_REWARD_NOTE, RewardFlags
from .storing import store
from .trajectories import read_trajectory

log = logging.getLogger(__name__)

MAX_PROBLEMS = 10


@options.shared(options.MODEL, *options.POOL)
def import_episodes(
    flags: options.Flags,
    files: Annotated[list[Path], typer.Argument(help="JSON, JSONL or Parquet files of chats or agents' trajectories.")],
    tools: Annotated[Path | None, typer.Option(help="A JSON array of tools, for episodes that list none.")] = None,
    reward: Annotated[float | None, typer.Option(help="The reward of episodes that have none.")] = None,
    domain: Annotated[str | None, typer.Option(help="For episodes with no domain. Absent: the file's name.")] = None,
    reward_field: Annotated[
        str | None, typer.Option(help="The field that holds the reward, such as score or info.passed.")
    ] = None,
) -> None:
    """Store trajectories for `forgeway sft`. Nothing is stored unless every record is good.

    Example:
      forgeway import demonstrations.jsonl --tools tools.json
    """
    settings = flags.load()
    if reward is not None and not math.isfinite(reward):
        raise ForgewayError("--reward must be a finite number")
    codec = ImportCodec.load(
        settings.model,
        template_kwargs=settings.gateway.chat_template_kwargs,
        keep_reasoning=settings.gateway.reasoning == "keep",
    )
    if asyncio.run(_is_from_0_1(settings)):
        codec = codec.with_formats_of_0_1()
    default_tools = read_json(tools) if tools else None
    console = Console(stderr=True)
    # Episodes wait on disk until all are checked, so a JSONL file may be larger than memory.
    with tempfile.TemporaryFile() as spool:
        total = 0
        with console.status("Reading") as status:
            for episode in read_episodes(files, codec, default_tools, reward, domain, reward_field):
                pickle.dump(episode, spool)
                total += 1
                status.update(f"Read {total:,} episodes")
        spool.seek(0)
        spooled = (pickle.load(spool) for _ in range(total))
        episodes = track(spooled, "Storing", total, console=console, transient=True, disable=not console.is_terminal)
        asyncio.run(store(settings, codec.fingerprint, episodes, reward_field))


def read_episodes(
    files: Sequence[Path],
    codec: ImportCodec,
    tools: Any,
    reward: float | None,
    domain: str | None,
    reward_field: str | None = None,
) -> Iterator[ImportedEpisode]:
    """Yields the good records as episodes. Then it raises an error that lists the bad ones, or else logs the notes."""
    problems: list[str] = []
    summary = NoteSummary()
    for path in files:
        rewarded, unrewarded, place = False, None, None
        for place, record in read_records(path):
            try:
                found = read_trajectory(record, tools, RewardFlags(reward_field, reward))
                calls = as_calls(found, codec)
            except (BadRecord, Refusal, RecursionError) as problem:
                reason = "it is nested too deeply" if isinstance(problem, RecursionError) else problem
                problems.append(f"{path}, {place}: {reason}")
                if len(problems) >= MAX_PROBLEMS:
                    raise _import_error([*problems, "and perhaps more"]) from None
                continue
            rewarded |= found.reward is not None
            unrewarded = unrewarded or (place if found.reward is None else None)
            if found.reward is None and reward is None:
                found.notes.add(ASSUMED_REWARD_NOTE)
            found.notes.sentences.update(unlearned_parts(found, codec))
            summary.add(found.notes, f"{path}, {place}")
            yield ImportedEpisode(
                id=found.id,
                id_in_0_1=found.id_in_0_1,
                task=found.task,
                domain=found.domain or domain or path.name.partition(".")[0] or "default",
                subject=found.subject,
                reward=next(value for value in (found.reward, reward, ASSUMED_REWARD) if value is not None),
                metadata=found.metadata,
                calls=calls,
            )
        if place is None:
            problems.append(f"{path} holds no episodes")
        # A file with no rewards holds demonstrations. In a file with some, a missing reward may hide a failure.
        if rewarded and unrewarded and reward is None:
            problems.append(f"{path}, {unrewarded}: it has no reward, though others have; add one, or pass --reward")
    if problems:
        raise _import_error(problems)
    for line in summary.lines():
        log.warning("%s", line)


def _import_error(problems: Sequence[str]) -> ForgewayError:
    return ForgewayError("\n  ".join(["nothing was imported; mend or remove these records:", *problems]))


async def _is_from_0_1(settings: Settings) -> bool:
    try:
        async with open_pool(settings, create=False) as pool:
            return await pool.experiment.is_from_0_1()
    except (NoDatabase, NoExperiment):
        return False
