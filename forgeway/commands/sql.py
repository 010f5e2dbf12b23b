"""`forgeway sql`.

Invariant: stored text stays text. No format sends a control character to a terminal, and CSV disarms spreadsheet
formulas. CSV that goes to a file or a pipe keeps its control characters.
"""

import csv
import json
import sys
from collections.abc import AsyncIterator, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..pool import open_pool
from . import options
from .terminal import printable, printable_json

TABLE_ROWS = 1000
Rows = AsyncIterator[Sequence[Any]]


@options.shared(*options.POOL)
async def sql(
    flags: options.Flags,
    query: Annotated[str | None, typer.Argument(help="One statement, run read-only. Absent: open psql.")] = None,
    format: Annotated[Literal["table", "csv", "json"], typer.Option(help="How to print the rows.")] = "table",
) -> None:
    """Query episodes, calls, groups, steps and versions. Forgeway need not be running.

    Examples:
      forgeway sql "SELECT task, avg(reward) FROM episodes GROUP BY task"
      forgeway sql --format csv "SELECT * FROM steps"
    """
    async with open_pool(flags.load(), create=False) as pool:
        if query is None:
            raise typer.Exit(pool.sql.run_psql())
        printers = {"table": _print_table, "csv": _print_csv, "json": _print_json}
        async with pool.sql.query(query) as (names, rows):
            await printers[format](names, rows)


async def _print_table(names: list[str], rows: Rows) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in names:
        table.add_column(Text(printable(name)), overflow="fold")
    async for row in rows:
        if table.row_count == TABLE_ROWS:
            print(f"only the first {TABLE_ROWS} rows are shown; --format csv or json gives all", file=sys.stderr)
            break
        table.add_row(*(Text(printable(_text(value))) for value in row))
    console = Console(width=None if sys.stdout.isatty() else 1_000_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


async def _print_csv(names: list[str], rows: Rows) -> None:
    writer = csv.writer(sys.stdout)
    shown = printable if sys.stdout.isatty() else str
    writer.writerow(map(shown, map(_csv_cell, names)))
    async for row in rows:
        writer.writerow(map(shown, map(_csv_cell, row)))


async def _print_json(names: list[str], rows: Rows) -> None:
    """An array with one row on each line. A repeated column name gets its position as a suffix."""
    keys = [f"{name}_{at + 1}" if name in names[:at] else name for at, name in enumerate(names)]
    separator = "\n"
    print("[", end="")
    async for row in rows:
        print(separator + printable_json(_as_json(dict(zip(keys, row, strict=True)))), end="")
        separator = ",\n"
    print("\n]")


def _csv_cell(value: object) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    text = _text(value)
    looks_like_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if looks_like_formula and isinstance(value, str) else text


def _text(value: object) -> str:
    if isinstance(value, dict | list | bool):
        return _as_json(value)
    return "" if value is None else str(value)


def _as_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=_json_value)
    if "NaN" in text or "Infinity" in text:
        # A logprob can be either, but JSON has neither, so they become null.
        return json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text


def _json_value(value: object) -> object:
    if not isinstance(value, Decimal):
        return str(value)
    return int(value) if value.is_finite() and value == int(value) else float(value)
