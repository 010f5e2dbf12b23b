"""Sampled ids to reasoning, text and tool calls, as they arrive.

Invariants:
- The result does not depend on how the ids are split into chunks.
- The deltas of each kind join to exactly the final message's reasoning and content.
- No delta holds half a character, or part of a marker or of a stop string.
- No reply makes the parser raise.

The decoder is transformers' `TokenIdDecoder`, which wraps `tokenizers.decoders.DecodeStream`. Where the model spells a
control token with ordinary tokens, it puts `MARKER` between the characters, so that the spelling is not taken for the
token. `MARKER` is removed before any text goes out.
"""

from collections.abc import Collection, Sequence
from typing import Literal

from transformers.utils.chat_parsing.token_ids import MARKER

from ..conversation import Delta, Message, Tool, ToolCall
from .grammar import Grammar
from .splitter import REASONING_FIELDS, End, Event, Text
from .tool_calls import Block
from .turns import ReplyStart
from .vocabulary import Vocabulary


class _Channel:
    """The reasoning or the text of a reply.

    White space next to a marker such as `</think>` is only layout, and is dropped. So trailing white space is held back
    until it is known whether text or a marker follows it.
    """

    def __init__(self, kind: Literal["reasoning", "text"], *, after_marker: bool) -> None:
        self._kind = kind
        self._after_marker = after_marker
        self._held_space = ""
        self.parts: list[str] = []

    def add(self, text: str) -> list[Delta]:
        if self._after_marker:
            text = text.lstrip()
            if not text:
                return []
            self._after_marker = False
            # Text on the two sides of a marker must not run together.
            self._held_space = (self._held_space or "\n") if self.parts else ""
        words = text.rstrip()
        if not words:
            self._held_space += text
            return []
        ready, self._held_space = self._held_space + words, text[len(words) :]
        return self._emit(ready)

    def saw_marker(self) -> None:
        self._after_marker = True

    def finish(self) -> list[Delta]:
        if self._held_space and not self._after_marker:
            return self._emit(self._held_space)
        return []

    def _emit(self, text: str) -> list[Delta]:
        self.parts.append(text)
        return [Delta(self._kind, text)]


class _StopStrings:
    """Cuts a stream at the stop string that is complete first, as an engine that samples token by token does."""

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._include = include
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None
        self.overhang = ""

    def feed(self, text: str, *, final: bool = False) -> str:
        """The text that is safe to pass on. What may be the start of a stop string is held back, unless `final`."""
        if not self._stops:
            return text
        if self.found is not None:
            self.overhang += text.replace(MARKER, "")
            return ""
        text = self._held + text
        plain = text.replace(MARKER, "")
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := plain.find(stop)) >= 0]
        if matches:
            end, start, self.found = min(matches)
            cut = end if self._include else start
            self.overhang = plain[cut:]
        elif final:
            cut = len(plain)
        else:
            cut = min(_partial_match_start(plain, stop) for stop in self._stops)
        if len(plain) != len(text):
            # `cut` is a position in `plain`. Find the same place in `text`.
            positions = [at for at, character in enumerate(text) if character != MARKER]
            cut = [*positions, len(text)][cut]
        self._held = text[cut:]
        return text[:cut]


def _partial_match_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that is a prefix of `stop` starts, or `len(text)` if there is none."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


class ReplyParser:
    """Made by `Codec.parser`. Call `feed` with every sampled id, then `finish` once."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammar: Grammar,
        *,
        start: ReplyStart,
        stop_ids: Collection[int],
        opener: Sequence[int],
        tools: Sequence[Tool],
        stop: Sequence[str],
        include_stop: bool,
    ) -> None:
        self.malformed_calls = 0
        """Tool-call blocks that depart from the format, whether or not a call could be recovered from them."""
        self.unclosed_reasoning = False
        self.empty_reasoning = False
        self._vocabulary = vocabulary
        self._stop_ids = stop_ids
        self._decode, self._flush = vocabulary.decoder()
        self._stops = _StopStrings(stop, include=include_stop)
        self._splitter = grammar.splitter(start.parser_prefix, tools)
        self._reasoning = _Channel("reasoning", after_marker=True)
        self._text = _Channel("text", after_marker=start.after_marker)
        self._calls: list[ToolCall] = []
        self._ended_turn = False
        # If the opener closes the reasoning, the model is not to blame that it is empty.
        self._has_reasoned = bool(opener)
        self._unsent: list[Delta] = []
        if start.prefilled:
            # SentencePiece drops the space that starts a text, so decode a throwaway token first.
            self._decode(vocabulary.encode("a"))
        if opener:
            self._route(self._splitter.feed(self._decode(opener)))

    @property
    def stop_sequence(self) -> str | None:
        """The stop string that cut the text, if any."""
        return self._stops.found

    @property
    def overhang(self) -> str:
        """Sampled text that the client did not get: the stop string and what came after it."""
        return self._stops.overhang

    def feed(self, ids: Sequence[int]) -> list[Delta]:
        if ids:
            self._ended_turn = ids[-1] in self._stop_ids
        text_ids = self._vocabulary.decodable([id_ for id_ in ids if id_ not in self._stop_ids])
        if text := self._stops.feed(self._decode(text_ids)):
            self._route(self._splitter.feed(text))
        return self._take_unsent()

    def finish(self) -> tuple[list[Delta], Message]:
        text = self._stops.feed(self._flush(), final=True)
        ended = self._ended_turn and self.stop_sequence is None
        self._route(self._splitter.feed(text) + self._splitter.finish(ended=ended))
        self._unsent += self._text.finish()
        content, reasoning = "".join(self._text.parts), "".join(self._reasoning.parts)
        return self._take_unsent(), Message("assistant", content, reasoning, tuple(self._calls))

    def _take_unsent(self) -> list[Delta]:
        deltas, self._unsent = self._unsent, []
        return deltas

    def _route(self, events: list[Event]) -> None:
        for event in events:
            match event:
                case Text(field, text) if field in REASONING_FIELDS:
                    self._has_reasoned = self._has_reasoned or bool(text.strip())
                    self._unsent += self._reasoning.add(text.replace(MARKER, ""))
                case Text(_, text):
                    self._unsent += self._text.add(text.replace(MARKER, ""))
                case End(field, closed) if field in REASONING_FIELDS:
                    self.unclosed_reasoning |= not closed
                    self.empty_reasoning |= closed and not self._has_reasoned
                    self._has_reasoned = False
                    self._reasoning.saw_marker()
                    self._text.saw_marker()
                case End(_, closed=True):
                    self._text.saw_marker()
                case Block(_, calls, leftover, malformed):
                    self._calls += calls
                    self.malformed_calls += malformed
                    if calls:
                        self._text.saw_marker()
                    self._unsent += self._text.add(leftover)
