"""`forgeway prune`."""

import re
from collections.abc import Mapping
from typing import Annotated

import typer
from pydantic import ByteSize
from rich.filesize import decimal

from ..errors import ForgewayError
from ..pool import open_pool
from . import options

# There is no "m": a user who meant months and got minutes would lose nearly everything.
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
# Only pydantic's units are used. Its parser would take a bare 50 as 50 bytes, and nearly everything would be deleted.
_BYTES = {unit: size for unit, size in ByteSize.byte_sizes.items() if not unit.endswith("bit")}
_CENTURY = 100 * 365 * 86400


@options.shared(*options.POOL)
async def prune(
    flags: options.Flags,
    older_than: Annotated[str | None, typer.Option(help="Delete episodes older than this, as in 30d or 12h.")] = None,
    max_size: Annotated[str | None, typer.Option(help="Delete the oldest until the rest fit, as in 50GB.")] = None,
    keep_versions: Annotated[
        int | None, typer.Option(min=1, help="Delete the checkpoints of all but this many of the newest versions.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
) -> None:
    """Delete old episodes or checkpoints, even on a full disk. What training still needs is kept.

    Examples:
      forgeway prune --older-than 30d --dry-run
      forgeway prune --max-size 50GB
      forgeway prune --keep-versions 5
    """
    if older_than is None and max_size is None and keep_versions is None:
        raise ForgewayError(
            "say what to delete, as in --older-than 30d, --max-size 50GB or --keep-versions 5; --dry-run only shows it"
        )
    seconds = max_bytes = None
    if older_than is not None:
        seconds = min(
            _parse_amount(older_than, _SECONDS, "--older-than", "30d; the units are s, min, h, d and w"), _CENTURY
        )
    if max_size is not None:
        max_bytes = int(min(_parse_amount(max_size, _BYTES, "--max-size", "50GB or 500MiB"), 2**62))
    deleted = "would delete" if dry_run else "deleted"
    async with open_pool(flags.load(), create=False, use_reserve=True) as pool:
        if keep_versions is not None:
            # The trainer may have had the setting as a flag, which this command does not see.
            every = pool.settings.train.keep_every or await pool.pruning.last_keep_every()
            versions = await pool.pruning.prune_versions(keep_versions, every, dry_run=dry_run)
            print(f"{deleted} {len(versions.sizes):,} checkpoints ({decimal(sum(versions.sizes))})")
            given_up = "would give up" if dry_run else "gave up"
            for folder in versions.left:
                print(f"{given_up} {folder} without deleting it: another home or database may own it")
        if seconds is None and max_bytes is None:
            return
        pruned = await pool.pruning.prune(seconds=seconds, max_bytes=max_bytes, dry_run=dry_run)
    print(
        f"{deleted} {pruned.episodes:,} episodes with {pruned.calls:,} calls "
        f"(about {decimal(pruned.bytes)}), which leaves about {decimal(pruned.kept_bytes)}"
    )
    if pruned.unfinished:
        print(
            f"{pruned.unfinished:,} episodes are kept whatever their age, as they are open or wait to be trained on, "
            "or for a checkpoint of their step"
        )


def _parse_amount(text: str, units: Mapping[str, float], flag: str, example: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([a-z]+)", text.strip().lower())
    if match is None or match[2] not in units:
        raise ForgewayError(f"{flag} cannot be {text!r}; write a number and a unit, as in {example}")
    return float(match[1]) * units[match[2]]
