"""A format, compiled for transformers' response parser.

That parser raises on a bad tool call and forgets the text. So it runs twice: live, with every field read as raw text,
and then on each finished tool-call block, where a failure costs nothing.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from .formats import Format, Spec

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
CALLS_FIELD = "tool_calls"
END = "\ud800"
"""Follows the last text of a reply and closes any open field. No decoder yields a lone surrogate."""


class Region(NamedTuple):
    field: str
    opening: str
    body: str
    closing: str
    """Empty if the reply ended first."""

    @classmethod
    def closed_by(cls, event: dict[str, Any]) -> "Region":
        value = event["value"]
        opening, body, closing = value if isinstance(value, list) else ("", value, "")
        return cls(event["field"], opening, body, closing.removesuffix(END))

    @property
    def text(self) -> str:
        return self.opening + self.body + self.closing


class Grammar:
    def __init__(self, format_: Format) -> None:
        self.name = format_.name
        self.bare = format_.bare
        self.calls = load_response_template(format_.calls) if format_.calls else None
        self._with_calls = _raw(format_.reply, skip=None)
        self._without_calls = _raw(format_.reply, skip=CALLS_FIELD)
        closers = [spec.get("close") for name, spec in format_.reply["fields"].items() if name in REASONING_FIELDS]
        closer = closers[0] if closers else None
        self.reasoning_end: str = (closer[0] if isinstance(closer, list) else closer) or "</think>"

    def splitter(self, prefix: str, *, calls: bool) -> ResponseParser:
        return ResponseParser(self._with_calls if calls else self._without_calls, prefix=prefix)

    def regions(self, text: str, prefix: str = "") -> Iterator[Region]:
        splitter = self.splitter(prefix, calls=True)
        for event in splitter.initial_events + splitter.feed(text + END) + splitter.finalize()[1]:
            if event["type"] == "region_close":
                yield Region.closed_by(event)

    def field_after(self, prefix: str) -> str | None:
        """The field that text goes to when it follows `prefix`."""
        return next((region.field for region in self.regions("☃", prefix) if "☃" in region.body), None)


def _raw(spec: Spec, skip: str | None) -> ResponseTemplate:
    template = load_response_template(spec)
    fields: dict[str, Spec] = {}
    for name, field in template.fields.items():
        if name == skip:
            continue
        raw: Spec = {"content_args": {"strip": False}}
        closes = f"{field.close_re.pattern}|{END}" if field.close_re else END
        if field.open_re is not None:
            raw["open_pattern"] = f"(?P<_opening>{field.open_re.pattern})"
            raw["close_pattern"] = f"(?P<_closing>{closes})"
            raw["transform"] = ["{_opening}", "{content}", "{_closing}"]
        else:
            raw |= {"close_pattern": closes, "transform": "{content}"}
        fields[name] = raw
    return load_response_template({"start_anchor_pattern": template.start_anchor_re.pattern, "fields": fields})
