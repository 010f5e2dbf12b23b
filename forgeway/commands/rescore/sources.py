"""Where `forgeway rescore` gets its new rewards: a file of ids and rewards, or a function of the episode.

Invariant: a value that is not a finite number is an error that names its line or episode. It never becomes a 0.
"""

import csv
import inspect
import io
import traceback
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from ... import jsontext, textfiles
from ...errors import ForgewayError
from ...pool import Correction, Pool, Record, Selection
from ...types import LARGEST_REWARD
from ...up.imports import load_function
from ..export.rows import branch_rows


def from_file(path: Path, reason: str) -> list[Correction]:
    """A row's own `reason` takes the place of the one given."""
    try:
        text = textfiles.decode(path.read_bytes(), path).lstrip("\ufeff")
        is_json = text.lstrip().startswith(("{", "["))
        rows = _json_rows(text) if is_json else _table_rows(text)
        corrections = [_correction(row, reason) for row in rows]
    except OSError as error:
        raise ForgewayError(f"cannot read {path}: {error.strerror}; a function is named with --function") from None
    except (textfiles.BadLine, csv.Error) as error:
        raise ForgewayError(f"{path} {error}") from None
    if not corrections:
        raise ForgewayError(f'{path} has no reward; write one a line, such as {{"id": "EPISODE_ID", "reward": 0}}')
    return corrections


def _json_rows(text: str) -> Iterator[textfiles.Record]:
    for line, value in textfiles.stream_json_values(io.StringIO(text, newline=None)):
        if isinstance(value, textfiles.BadLine):
            raise value
        yield from (textfiles.Record(line, row) for row in (value if isinstance(value, list) else [value]))


def _table_rows(text: str) -> Iterator[textfiles.Record]:
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.DictReader(io.StringIO(text, newline=None), delimiter=delimiter, restval="")
    for row in reader:
        if None in row:
            raise textfiles.BadLine(reader.line_num, "there are more cells than the header has; write 0.5, not 0,5")
        if any(row.values()):
            yield textfiles.Record(reader.line_num, row)


def _correction(row: textfiles.Record, reason: str) -> Correction:
    fields = {key.strip().lower(): value for key, value in row.value.items()} if isinstance(row.value, dict) else {}
    episode_id = fields.get("episode_id", fields.get("id"))
    if not isinstance(episode_id, str | int) or "reward" not in fields:
        raise textfiles.BadLine(row.line, "a row needs an `id` and a `reward`")
    try:
        reward = _reward(fields["reward"])
    except ValueError as error:
        raise textfiles.BadLine(row.line, str(error)) from None
    return Correction(id=str(episode_id).strip(), reward=reward, reason=str(fields.get("reason") or reason))


async def from_function(pool: Pool, name: str, selection: Selection, reason: str) -> list[Correction]:
    """An episode for which the function returns None keeps its reward."""
    function = load_function(name)
    corrections = []
    group: Record | None = None
    async with aclosing(pool.records.stream(selection, tokens=False)) as stream:
        async for episode, calls in stream:
            if group is None or group["id"] != episode["group_id"]:
                group = await pool.records.group(episode["group_id"]) if episode["group_id"] else None
            rows = branch_rows(episode, calls, tokens=False, others=_not_the_agents(calls))
            branches = [row["messages"] for row in rows]
            argument = {
                **{key: episode[key] for key in ("id", "task", "domain", "split", "reward")},
                "metadata": jsontext.loads(episode["metadata"]),
                "task_row": group["task_row"] if group else None,
                "messages": branches[-1] if branches else [],
                "branches": branches,
            }
            try:
                result = function(argument)
                result = await result if inspect.isawaitable(result) else result
                if result is not None:
                    corrections.append(Correction(id=episode["id"], reward=_reward(result), reason=reason))
            except Exception:
                raise ForgewayError(
                    f"{name} failed on episode {episode['id']}, so no reward was changed\n{traceback.format_exc()}"
                ) from None
    return corrections


def _not_the_agents(calls: Sequence[Record]) -> tuple[str, ...]:
    """A judge or a simulated user on a pinned version is not the agent, unless the agent made no other call."""
    others = ("pinned", "other_model")
    return ("other_model",) if all(call["excluded"] in (*others, "upstream") for call in calls) else others


def _reward(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if abs(reward := float(value)) <= LARGEST_REWARD:
            return reward
    raise ValueError(f"a reward must be a finite number of at most {LARGEST_REWARD:g}, not {str(value)[:80]!r}")
