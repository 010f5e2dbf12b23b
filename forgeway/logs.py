"""Logging for the long-running processes, as text or as JSON lines. Private.

Invariant: fields from `log_about` belong to one asyncio task, so concurrent calls never carry each other's ids.
"""

import json
import logging
import os
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

from .commands.terminal import printable
from .errors import ForgewayError

_task_fields: ContextVar[Mapping[str, object]] = ContextVar("task_fields", default=MappingProxyType({}))


def start_logging(process: str) -> None:
    """Log Forgeway's own progress, and only the warnings of libraries, to standard error."""
    as_json = _choice("FORGEWAY_LOG_FORMAT", ("text", "json")) == "json"
    level = _choice("FORGEWAY_LOG_LEVEL", ("info", "debug", "warning"))
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(process) if as_json else _TextFormatter(process))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("forgeway").setLevel(level.upper())


def log_about(**fields: object) -> None:
    """From now on, whatever this task logs carries these fields, such as its episode and its call."""
    _task_fields.set(fields)


def is_error_line(line: str) -> bool:
    """Whether this line of a log, in either format, starts a record of the level ERROR or above."""
    if record := _json_record(line):
        return record["level"] in ("error", "critical")
    return line.split(" ")[3:4] in (["ERROR"], ["CRITICAL"])  # the date, the time and the process come first


def last_words(line: str) -> str:
    """What the last line of a log says. Of a JSON record, that is the last line of its traceback or message."""
    record = _json_record(line)
    return str(record.get("traceback") or record["message"]).rpartition("\n")[2] if record else line


def _json_record(line: str) -> dict[str, object] | None:
    """None for a line of text. Libraries print those even into a JSON log."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and record.keys() >= {"level", "message"} else None


def _choice(variable: str, allowed: tuple[str, ...]) -> str:
    value = os.environ.get(variable, "").strip().lower() or allowed[0]
    if value not in allowed:
        raise ForgewayError(f"{variable} is {value!r}; set it to one of: {', '.join(allowed)}")
    return value


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {**_task_fields.get(), **getattr(record, "fields", {})}


class _TextFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s {process} %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))  # a message may quote an agent or an engine

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _fields(record).items() if value is not None)
        return super().formatMessage(record) + fields


class _JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
