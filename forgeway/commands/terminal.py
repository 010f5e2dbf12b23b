"""Showing stored text on a terminal."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters, since a terminal would obey those in text from agents and models."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_json(text: str) -> str:
    """The same JSON, with escapes for the control characters that JSON allows in a string as they are."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
