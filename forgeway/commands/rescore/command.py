"""`forgeway rescore`.

Invariant: every new reward is known and checked before the first is stored, so a bad line or an exception changes nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer

from ...errors import ForgewayError
from ...pool import Correction, Pool, Rescored, Selection, open_pool
from .. import options
from ..terminal import printable
from .sources import from_file, from_function

_CHANGES_SHOWN = 20


class _Change(NamedTuple):
    correction: Correction
    old_reward: float
    group_id: str | None
    first_trained_version: int | None


@options.shared(*options.POOL)
async def rescore(
    flags: options.Flags,
    file: Annotated[Path | None, typer.Argument(help="JSONL, JSON or CSV with `id` and `reward`.")] = None,
    function: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Takes an episode; returns its reward, or None.")
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Why; it is stored with each old reward.")] = None,
    split: Annotated[Literal["train", "eval"] | None, typer.Option(help="With --function: only this split.")] = None,
    domain: Annotated[list[str] | None, typer.Option(help="With --function: only this domain; repeatable.")] = None,
    task: Annotated[list[str] | None, typer.Option(help="With --function: only this task; repeatable.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")] = False,
) -> None:
    """Correct stored rewards, from a file or with a function. Forgeway need not be running.

    Examples:
      forgeway rescore corrected.csv --reason 'the verifier ignored units'
      forgeway rescore --function my_rewards:score --domain maths --dry-run
    """
    if (file is None) == (function is None):
        raise ForgewayError("give either a file of ids and rewards, or --function MODULE:FUNCTION")
    if file and (split or domain or task):
        raise ForgewayError("--split, --domain and --task choose the episodes for --function; a file names its own")
    corrections = from_file(file, reason or f"rescored from {file.name}") if file else []
    async with open_pool(flags.load(), create=False) as pool:
        if function:
            selection = Selection(states=["scored"], domains=domain or (), tasks=task or (), split=split)
            corrections = await from_function(pool, function, selection, reason or f"rescored with {function}")
        changes = await _changes(pool, corrections)
        for change in changes[:_CHANGES_SHOWN]:
            print(printable(f"{change.correction.id}: {change.old_reward:g} -> {change.correction.reward:g}"))
        if len(changes) > _CHANGES_SHOWN:
            print(f"and {len(changes) - _CHANGES_SHOWN:,} more")
        if dry_run:
            print(f"Would change {len(changes):,} of {len(corrections):,} rewards.")
            versions = [change.first_trained_version for change in changes]
        else:
            if any(change.group_id for change in changes) and not await pool.rescoring.has_rules():
                print(
                    "No gateway has recorded its [reward] and [window] settings, so groups are judged by this command's."
                )
            groups = await _apply(pool, changes)
            print(f"Changed {len(changes):,} of {len(corrections):,} rewards.")
            for fate, count in Counter(_fate(group[0]) for group in groups).most_common():
                print(f"{fate}: {count:,}")
            versions = [episode.first_trained_version for group in groups for episode in group]
        await advise_rollback(pool, versions)


async def _changes(pool: Pool, corrections: Sequence[Correction]) -> list[_Change]:
    """The corrections that differ from the stored rewards."""
    changes = []
    rewards: dict[str, float] = {}
    for correction in corrections:
        episode = await pool.rescoring.find(correction.id)
        if episode["id"] not in rewards and episode["reward"] != correction.reward:
            changes.append(
                _Change(correction, episode["reward"], episode["group_id"], episode["first_trained_version"])
            )
        if rewards.setdefault(episode["id"], correction.reward) != correction.reward:
            raise ForgewayError(f"episode {episode['id']} is given two different rewards; remove one")
    return changes


async def _apply(pool: Pool, changes: Sequence[_Change]) -> list[list[Rescored]]:
    """A group at a time, so that the trainer never takes one that is half corrected."""
    groups = defaultdict(list)
    for change in changes:
        groups[change.group_id or change.correction.id].append(change.correction)
    return [await pool.rescoring.rescore(corrections) for corrections in groups.values()]


def _fate(episode: Rescored) -> str:
    if episode.group_state is None:
        return "episodes without a group"
    if episode.group_state == "trained":
        return "groups that were already trained"
    if episode.group_state == "dropped":
        return f"groups that are dropped ({episode.drop_reason})"
    return "groups that now use the new rewards"


async def advise_rollback(pool: Pool, first_trained_versions: Sequence[int | None]) -> None:
    """If any corrected episode was trained on, print how to undo that."""
    if not (trained := sorted({version for version in first_trained_versions if version is not None})):
        return
    first = f"Version {trained[0]} was the first to be trained on an old reward."
    if (roll_back_to := await pool.rescoring.roll_back_to(trained)) is None:
        print(f"{first} A rollback has already undone that.")
    else:
        print(f"{first} To undo what was learned, run `forgeway rollback {roll_back_to}`.")
