"""The records of a JSON, JSONL or Parquet file. Its content says which it is, whatever its name."""

import codecs
import gzip
import importlib
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from forgeway.errors import ForgewayError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BLANK = " \t\r\n\ufeff\x1a"  # files that were joined keep each one's byte order mark, and DOS's end of file


class BadRecord(Exception):
    """What is wrong with one record, and how to mend it."""


class Record(NamedTuple):
    place: str
    value: Any
    """A `BadRecord` for text that is not JSON."""


def read_records(path: Path) -> Iterator[Record]:
    with _opened(path) as file:
        if file.buffer.peek(4)[:4] == b"PAR1":  # type: ignore[attr-defined]
            yield from _rows(path)
            return
        lines = ((number, text) for number, line in enumerate(file, 1) if (text := line.strip(_BLANK)))
        number, text = next(lines, (0, ""))
        if not text:
            raise ForgewayError(f"{path} is empty; it should hold one episode a line, or a JSON array of episodes")
        first = _parse(text)
        # A document's first line is not JSON by itself, or is all of it.
        if isinstance(first, BadRecord) and (text[0] == "[" or not text.endswith("}")):
            yield from _document(path, "\n" * (number - 1) + text + "\n" + file.read())
            return
        yield from _unpacked(first, f"line {number}")
        for number, text in lines:
            yield from _unpacked(_parse(text), f"line {number}")


def read_json(path: Path) -> Any:
    with _opened(path) as file:
        value = _parse(file.read())
    if isinstance(value, BadRecord):
        raise ForgewayError(f"{path}: {value}")
    return value


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw:
            data: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115 (closed with raw)
            start = data.peek(4)[:4]
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            yield io.TextIOWrapper(data, encoding)
    except UnicodeError:
        raise ForgewayError(f"{path} is not UTF-8 text; save it as JSON or JSONL in UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ForgewayError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _document(path: Path, text: str) -> Iterator[Record]:
    """One value, or several in a row, as `jq` writes them."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    text = text.rstrip(_BLANK)
    while end < len(text):
        previous = start = end
        while text[start] in _BLANK:
            start += 1
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise ForgewayError(f"{path}{where}: {_not_json(error)}. Nothing was imported") from None
        yield from _unpacked(value, f"line {line + text.count(chr(10), previous, start)}")
        line += text.count("\n", previous, end)


def _rows(path: Path) -> Iterator[Record]:
    try:
        parquet: Any = importlib.import_module("pyarrow.parquet")
    except ModuleNotFoundError:
        raise ForgewayError(f"{path} is Parquet, which needs pyarrow; run: pip install pyarrow") from None
    try:
        rows = (row for batch in parquet.ParquetFile(path).iter_batches(64) for row in batch.to_pylist())
        for index, row in enumerate(rows):
            yield Record(f"index {index}", json.loads(json.dumps(row, default=str)))  # times and bytes become text
    except (ValueError, NotImplementedError) as error:
        raise ForgewayError(f"cannot read {path}: {error}") from None


def _unpacked(value: Any, place: str) -> Iterator[Record]:
    if isinstance(value, list) and not any(isinstance(item, dict) and "role" in item for item in value):
        yield from (Record(f"index {index}", item) for index, item in enumerate(value))
    else:
        yield Record(place, value)


def _parse(text: str) -> Any:
    # The standard library reads NaN, which Python writes into fields that we may not need, and half an emoji.
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return _not_json(error)


def _not_json(error: Exception) -> BadRecord:
    if isinstance(error, json.JSONDecodeError):
        return BadRecord(f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})")
    return BadRecord("it is nested too deeply" if isinstance(error, RecursionError) else "a number is far too long")
