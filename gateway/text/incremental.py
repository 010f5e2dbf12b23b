"""Decoding a reply piece by piece, in time that is linear in its length whatever the model writes.

`tokenizers`' `DecodeStream` takes a text that ends in U+FFFD for an unfinished character. It holds the ids back, and
decodes all of them again with each new one. A model that loops on that character, or on invalid bytes, would make that
quadratic. So a long run is released by decoding a letter after it, which is then taken off again.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

_LONG_RUN = 32
_LONGEST_RUN = 128
"""Here a run is released even if the next token continues a character, as it does in a loop of continuation bytes."""
_IDS_AT_ONCE = 4096
"""The decoder holds the GIL, so a whole reply is decoded in parts."""
_CONTINUES_CHARACTER = re.compile("<0x[89AB].>|[\xa1-\xbf\u0122-\u0143]")
"""A token that starts with a byte from 0x80 to 0xBF, as SentencePiece and as byte-level vocabularies spell it."""


class IncrementalDecoder:
    def __init__(self, backend: Any, step: Callable[[list[int]], str | None]) -> None:
        """`step` feeds ids to a `DecodeStream` of this tokenizer, and returns the text that they release."""
        self._backend = backend
        self._step = step
        self._held = 0

    def feed(self, ids: Sequence[int]) -> str:
        texts, at = [], 0
        while at < len(ids):
            in_long_run = self._held >= _LONG_RUN
            part = list(ids[at : at + (1 if in_long_run else _IDS_AT_ONCE)])
            if in_long_run and (self._held >= _LONGEST_RUN or not self._continues_character(part[0])):
                texts.append(self._release())
            text = self._step(part) or ""
            # Many ids release nothing if just the last ends inside a character, so they cannot make the longest run.
            self._held = 0 if text else self._held + min(len(part), _LONG_RUN)
            texts.append(text)
            at += len(part)
        return "".join(texts)

    def _continues_character(self, id_: int) -> bool:
        return _CONTINUES_CHARACTER.match(self._backend.id_to_token(id_) or "") is not None

    def _release(self) -> str:
        self._held = 0
        return (self._step([self._backend.token_to_id("a")]) or "").removesuffix("a")
