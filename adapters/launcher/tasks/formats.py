"""From a JSONL, JSON, CSV or Parquet file, as editors and spreadsheets save them, to rows.

Invariants:
- Each row and each error carries its place in the file: the line on which it starts, or its index in a Parquet table.
- Rows are read one at a time, so the file's text is not held beside them.
- A warning names whatever is in the file but in no row.
"""

import csv
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from forgeway.datafiles import is_parquet, parquet_rows, starts_with
from forgeway.textfiles import BadLine, JsonScanner, Record, text_lines

log = logging.getLogger(__name__)

# The first bytes of .xlsx and .zip, and of .xls.
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES = 50
_MAX_CELL_CHARACTERS = 2**30


def read_rows(file: IO[bytes], path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    """Each row with its place, such as "line 3". The file must be seekable.

    `column` is one that every row has, if any is known. It tells a table's header from a title above it.
    """
    if any(starts_with(file, signature) for signature in _BINARY_SIGNATURES):
        raise BadLine(1, "this is a workbook or an archive, not text; save it as CSV (UTF-8) or JSONL")
    if is_parquet(file):
        return ((f"index {index}", row) for index, row in enumerate(parquet_rows(file, path)))
    return ((f"line {line}", row) for line, row in _text_rows(file, path, column and _column_name(column)))


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _text_rows(file: IO[bytes], path: Path, column: str | None) -> Iterator[Record]:
    """The file's ending tells its format. With an unknown ending, its first character does."""

    def read_lines() -> Iterator[str]:
        file.seek(0)
        lines = (line.removesuffix("\x1a") for line in text_lines(file, path))
        return itertools.chain([next(lines, "").lstrip("\ufeff")], lines)

    start = next((line.lstrip()[:2] for line in read_lines() if line.strip()), "")
    if "\0" in start:
        raise BadLine(1, "the file starts with a NUL, as UTF-16 without a byte-order mark does; save it as UTF-8")
    ending = uncompressed_name(path).suffix.lower()
    is_json = ending in (".json", ".jsonl", ".ndjson") or (ending not in (".csv", ".tsv") and start[:1] in "{[")
    if start and not is_json:
        return _table_rows(read_lines(), path, column)
    if start.startswith("{") and (key := _wrapped_list(read_lines(), path, column or "prompt")):
        return JsonScanner(read_lines()).records_under(key)
    return JsonScanner(read_lines(), unique_keys=True).records(unpack_lists=True)


def _table_rows(lines: Iterator[str], path: Path, column: str | None) -> Iterator[Record]:
    """The rows under the header, whose names are trimmed and put in lower case."""
    top = list(itertools.islice(lines, _MAX_TITLE_LINES))
    above, delimiter, spaced = _find_header(top, column)
    if any(title.strip(f"{_DELIMITERS} \n") and not title.startswith("sep=") for title in top[:above]):
        log.warning("%s: the header is on line %d, and the text above it is skipped", path, above + 1)
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    lines = itertools.chain(iter(top[above:]), lines)
    del top  # so that these lines are freed once they are read
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = above + 1
    skipped_columns: set[int] = set()
    try:
        names = _header(next(reader), line)
        line = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and [_column_name(cell) for cell in cells] != names:
                yield Record(line, _fields(names, cells, line, delimiter))
                skipped_columns.update(at for at, cell in enumerate(cells) if cell.strip() and not names[at])
            line = above + reader.line_num + 1
    except csv.Error:
        raise BadLine(
            line, 'a quote is not closed, or text follows it; put the cell in "quotes" and double those inside'
        ) from None
    for index in sorted(skipped_columns):
        log.warning("%s: column %d has no header and is skipped; name it to give it to the hooks", path, index + 1)


def _find_header(lines: list[str], column: str | None) -> tuple[int, str, bool]:
    """The number of lines above the header, its delimiter, and whether a space follows each delimiter.

    It is the first line that names `column`. With none, it is the first that names `prompt`, or else the first of all.
    """
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if (column or "prompt") in map(_column_name, _cells(line, delimiter)):
                return _header_at(index, line, delimiter)
    index, first = next(((index, line) for index, line in enumerate(lines) if line.strip()), (0, ""))
    if column is None:
        return _header_at(index, first, max(_DELIMITERS, key=lambda delimiter: len(_cells(first, delimiter))))
    raise BadLine(
        1,
        f"no header names a `{column}` column (the file starts with {first.strip()[:80]!r}); "
        "add one, or name another with --field prompt=COLUMN",
    )


def _header_at(index: int, line: str, delimiter: str) -> tuple[int, str, bool]:
    # With one column, a spreadsheet leaves commas unquoted if its own delimiter is another.
    return index, delimiter if len(_cells(line, delimiter)) > 1 else _NO_DELIMITER, f"{delimiter} " in line


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:65_536].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])


def _column_name(cell: str) -> str:
    return cell.strip().lstrip("\ufeff").lower()


def _header(cells: list[str], line: int) -> list[str]:
    names = [_column_name(cell) for cell in cells]
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise BadLine(line, f"two columns are named {repeated!r}; rename one")
    return names


def _fields(names: list[str], cells: list[str], line: int, delimiter: str) -> dict[str, str]:
    last = max((index for index, name in enumerate(names) if name), default=0)
    if any(cell.strip() for cell in cells[last + 1 :]):
        raise BadLine(line, f'there are more cells than the header has; put text that holds {delimiter!r} in "quotes"')
    return {name: cells[index] if index < len(cells) else "" for index, name in enumerate(names) if name}


def _wrapped_list(lines: Iterator[str], path: Path, column: str) -> str | None:
    """The key of the tasks, if the file is one object with one list of objects, as in `{"tasks": [...]}`."""
    records = JsonScanner(lines, unique_keys=True).records(unpack_lists=False)
    value = next(records).value
    if column in map(_column_name, value):
        return None
    lists: list[str] = [
        key for key, items in value.items() if isinstance(items, list) and items and isinstance(items[0], dict)
    ]
    if len(lists) != 1 or next(records, None):
        return None
    if others := [key for key in value if key not in lists]:
        log.warning("%s: the tasks are read from %r, without the fields beside it: %.200s", path, lists[0], others)
    return lists[0]
