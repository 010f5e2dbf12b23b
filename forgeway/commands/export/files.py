"""Writes exported rows as JSONL or Parquet.

Invariant: the file gets its name only once it is complete, so a failed export leaves an older file as it was.
"""

import gzip
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ... import jsontext
from ...errors import ForgewayError
from ...pool import Record

ROW_GROUP_BYTES = 4 << 20
"""The size of a Parquet row group, measured as JSON. Buffered rows take about ten times as much memory."""

Write = Callable[[Record], object]


def check_name(path: Path) -> None:
    if not path.name.lower().endswith((".jsonl", ".jsonl.gz", ".parquet")):
        raise ForgewayError(f"the ending of {path} chooses the format; use .jsonl, .jsonl.gz or .parquet")
    if path.is_dir():
        raise ForgewayError(f"{path} is a folder; give --to the name of a file")


@contextmanager
def writing(path: Path, *, tokens: bool) -> Iterator[Write]:
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    ending = path.suffix.lower()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with _parquet(temporary, tokens) if ending == ".parquet" else _jsonl(temporary, ending == ".gz") as write:
                yield write
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise ForgewayError(f"cannot write {path}: {error.strerror or error}; give --to another place") from None


@contextmanager
def _jsonl(path: Path, compressed: bool) -> Iterator[Write]:
    with gzip.open(path, "wb", compresslevel=3) if compressed else path.open("wb") as file:
        yield lambda row: file.write(jsontext.dumps(row) + b"\n")


@contextmanager
def _parquet(path: Path, tokens: bool) -> Iterator[Write]:
    import pyarrow  # type: ignore[import-untyped]
    from pyarrow.parquet import ParquetWriter  # type: ignore[import-untyped]

    schema = _schema(tokens)
    buffered: list[Record] = []
    size = 0

    def flush() -> None:
        nonlocal size
        file.write_table(pyarrow.Table.from_pylist(buffered, schema))
        buffered.clear()
        size = 0

    def write(row: Record) -> None:
        nonlocal size
        if size >= ROW_GROUP_BYTES:
            flush()
        buffered.append(row)
        size += len(jsontext.dumps(row))

    with ParquetWriter(path, schema, compression="zstd") as file:
        yield write
        flush()


def _schema(tokens: bool) -> Any:
    from pyarrow import float32, float64, int8, int32, list_, schema, string, struct

    text = string()
    call = struct({"id": text, "type": text, "function": struct({"name": text, "arguments": text})})
    message = dict.fromkeys(("role", "content", "reasoning_content", "tool_call_id"), text)
    columns = {
        "episode_id": text,
        "branch": int32(),
        **dict.fromkeys(("group_id", "task", "domain", "split", "state"), text),
        "reward": float64(),
        "user": text,
        "version": int32(),
        "metadata": text,
        "tools": text,
        "messages": list_(struct(message | {"tool_calls": list_(call), "weight": int8()})),
    }
    if tokens:
        columns |= {"input_ids": list_(int32()), "loss_mask": list_(int8())}
        columns |= dict.fromkeys(("logprobs", "advantages"), list_(float32()))
        columns["versions"] = list_(int32())
    return schema(columns)
