"""What all formats share: a block of calls starts at a marker, holds calls, and may end with another marker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing.token_ids import MARKER

from ...conversation import ToolCall
from .json_text import json_object, skip

NEVER = "(?!)"
SPACE = regex.compile(r"\s*")
# More words on the same line, or the end of a quotation in backticks.
PROSE_GOES_ON = regex.compile(r"[^\S\n]*+\S|\s*+`")
# What follows a marker in a sentence: punctuation, or a word that no arguments follow. Chinese needs no space before it.
_SENTENCE_GOES_ON = regex.compile(
    r"""[`'"’”*).,;:!?…，。、]++(?=[\s<]|[^\x00-\x7f]|\Z)"""
    r"|(?: ++|(?<= )|(?=[^\x00-\x7f]))(?P<word>\p{L}[\w-]*+)(?![(<\[=]|[\s:]*+\{)"
)


@cache
def compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern, regex.DOTALL)


def plain(text: str) -> str:
    """The text without the decoder's marks, which keep a spelled-out control token from matching a pattern."""
    return text.replace(MARKER, "")


class Written(NamedTuple):
    """The end of a reply, from just before its first call."""

    text: str
    schemas: Mapping[str, Any]
    """The parameters of each tool that was offered, by its name."""
    ended: bool
    """The model ended its turn itself. No limit or stop string cut it off."""


class Read(NamedTuple):
    """The text up to `end`, read as calls."""

    end: int
    calls: Sequence[ToolCall] = ()
    recovered: bool = False
    """The text departs from the format."""
    leftover: str = ""
    """What in it is not a call."""


CallReader = Callable[[int], Read | None]
"""Reads the call at a position, or returns None if none starts there."""


class Block(NamedTuple):
    text: str
    """The whole block as it was written."""
    calls: Sequence[ToolCall]
    leftover: str
    malformed: bool


@dataclass(frozen=True, kw_only=True)
class Syntax(ABC):
    """How a format writes calls. Its strings are regular expressions.

    A pattern may also match spellings that vLLM forgives. Such a branch holds the empty group `(?P<odd>)`.
    """

    opening: str
    closing: str = NEVER
    needs_closing: bool = False
    unopened: str = NEVER
    """The start of a call that lacks `opening`. It counts only if it calls an offered tool, and is not part of prose."""
    bare: bool = False
    """No marker opens a call, so a block that turns out to hold no call is ordinary text, not a malformed call."""
    hides_header: bool = False
    """A call that was cut off comes back as the text of its arguments alone."""

    @abstractmethod
    def reader(self, written: Written) -> CallReader: ...

    @property
    def boundary(self) -> "regex.Pattern[str]":
        """Where a broken block ends."""
        return compiled(f"(?P<closing>{self.closing})|{self.opening}")


class BlockReader:
    def __init__(self, syntax: Syntax, written: Written) -> None:
        self._syntax = syntax
        self._written = written
        self._read_call = syntax.reader(written)

    def read(self, start: int, after_opening: int, *, opened: bool) -> Block:
        """The block at `start`. If it holds no call, it is as short as can be, so that a call just after it is found."""
        text, syntax = self._written.text, self._syntax
        reads = self._calls_from(start) or self._calls_from(after_opening)
        end = reads[-1].end if reads else after_opening
        calls = [call for read in reads for call in read.calls]
        leftover = "".join(read.leftover for read in reads)
        if not calls:
            shown = leftover if syntax.hides_header else plain(text[start:end])
            attempted = opened and not syntax.bare and (bool(reads) or not self._is_mention(start, end))
            return Block(text[start:end], [], shown, attempted)

        broken = any(json_object(call.arguments) is None for call in calls)
        malformed = broken or any(read.recovered for read in reads)
        if opened:
            boundary = syntax.boundary.search(text, end)
            malformed |= is_odd(compiled(syntax.opening).match(text, start))
        else:
            boundary = syntax.boundary.match(text, skip(SPACE, text, end))
            malformed = True
        if boundary and boundary["closing"]:
            leftover += plain(text[end : boundary.start()]).strip()
            end = boundary.end()
        elif syntax.needs_closing and (self._written.ended or boundary):
            malformed = True
        if not opened and (broken or self._is_prose(calls, end)):
            return Block(text[start:end], [], plain(text[start:end]), False)
        return Block(text[start:end], calls, leftover, malformed or bool(leftover))

    def _calls_from(self, at: int) -> list[Read]:
        reads = []
        while read := self._read_call(skip(SPACE, self._written.text, at)):
            reads.append(read)
            at = read.end
        return reads

    def _is_mention(self, start: int, end: int) -> bool:
        """Whether an opening marker that no call follows is only spoken of, as in "Wrap it in <tool_call> tags"."""
        text = self._written.text
        if regex.search(r"[^`]`\Z|\A`\Z", text[max(0, start - 2) : start]):
            return True  # it is quoted in backticks, which a fence is not
        following = _SENTENCE_GOES_ON.match(text, end)
        if following is None or following["word"] in self._written.schemas:
            return False
        # Words between a pair of markers are a broken call, unless the sentence goes on after those too.
        boundary = self._syntax.boundary.search(text, end)
        return not (boundary and boundary["closing"]) or bool(PROSE_GOES_ON.match(text, boundary.end()))

    def _is_prose(self, calls: Sequence[ToolCall], end: int) -> bool:
        text = self._written.text
        if any(call.name not in self._written.schemas for call in calls):
            return True
        next_block = compiled(self._syntax.opening).match(text, skip(SPACE, text, end))
        return bool(PROSE_GOES_ON.match(text, end)) and not next_block


def is_odd(*matches: "regex.Match[str] | None") -> bool:
    """Whether any of the matches took a branch that is only forgiven."""
    return any(match and match.groupdict().get("odd") is not None for match in matches)
