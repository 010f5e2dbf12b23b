"""Server-sent events. JSON holds no raw line break, so no text can end an event early."""

from typing import Any

from forgeway.jsontext import dumps

COMMENT = b": waiting\n\n"


def data(payload: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % _one_line(payload)


def event(payload: dict[str, Any]) -> bytes:
    """An event named after the payload's `type`."""
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), _one_line(payload))


def _one_line(payload: dict[str, Any]) -> bytes:
    line = dumps(payload)
    if line.isascii():
        return line
    # JSON may hold these three raw, but clients that use Python's `splitlines` would break the line at them.
    for separator in "\x85\u2028\u2029":
        line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return line
