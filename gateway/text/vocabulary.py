"""Text to ids, such that only text that we marked can become a control token.

The template's own control tokens carry `MARK`, a secret of this process, and everything else is plain text. Escaping
what users send would not do: templates join strings, and `'<' ~ key ~ '>'` makes a control token of a harmless key.
"""

import re
import secrets
import threading
from array import array
from collections.abc import Collection, Sequence
from copy import copy
from typing import Any

from cachetools import LRUCache
from tokenizers import AddedToken
from transformers.utils.chat_parsing.token_ids import TokenIdDecoder

from ..conversation import Refusal

_CACHE_BYTES = 16 << 20
_CHUNK = 1 << 15


def secret() -> str:
    """A string that no client can guess. Digits pass unchanged through every filter that a template may apply."""
    return str(10**24 + secrets.randbelow(9 * 10**24))


MARK = f"~{secret()}"


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def too_long(tokens: int, limit: int) -> Refusal:
    """The one wording that agents of all three protocols recognise as an overflow."""
    return Refusal(
        400,
        "context_length_exceeded",
        f"prompt is too long: {tokens} tokens > {limit} maximum. This model's maximum context length is {limit} "
        "tokens. Your input exceeds the context window of this model (context_length_exceeded).",
        param="messages",
    )


def well_formed(text: str) -> str:
    """Join the halves of surrogate pairs and replace lone ones, which the tokenizer rejects."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class Vocabulary:
    """Takes the tokenizer over: its backend no longer finds control tokens in text."""

    def __init__(self, tokenizer: Any, markup: Collection[str]) -> None:
        """An added token is a control token if it is special, looks like one, or occurs in one of `markup`."""
        self._backend = tokenizer.backend_tokenizer
        declared = tokenizer.chat_control_tokens or ()
        self._added = {
            id_: token
            for id_, token in self._backend.get_added_tokens_decoder().items()
            if token.special
            or token.content in declared
            or re.fullmatch("<[|｜].*>", token.content)
            or (re.search(r"[^\w\s]", token.content) and any(token.content in text for text in markup))
        }
        self.controls: dict[str, int] = {token.content: id_ for id_, token in self._added.items()}
        self._control_ids = frozenset(self._added)
        spellings = "|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)"
        self._spelled = re.compile(spellings)
        self._marked = re.compile(f"{MARK}({spellings})")

        tokenizer.chat_control_tokens = list(self.controls)
        self._decoder = TokenIdDecoder(tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.add_special_tokens([token.content for token in self._added.values() if not token.special])
        self._backend.encode_special_tokens = True
        # SentencePiece starts a text with a space, but not what follows a control token. This token stands in for one.
        self._joint = f"<{secret()}>"
        self._backend.add_tokens([AddedToken(self._joint, normalized=False)])
        self._joint_id: int = self._backend.token_to_id(self._joint)

        self._cache: LRUCache[str, array[int]] = LRUCache(_CACHE_BYTES, getsizeof=lambda ids: 300 + 12 * len(ids))
        self._lock = threading.Lock()

    def mark(self, trusted: str) -> str:
        return self._spelled.sub(lambda token: MARK + token[0], trusted)

    def marked_tokens(self, text: str) -> list[str]:
        return self._marked.findall(text)

    def unmarked_tokens(self, text: str) -> list[str]:
        return self._spelled.findall(self._marked.sub(" ", text))

    def encode(self, marked: str, *, first: bool = False, limit: int | None = None) -> list[int]:
        """`first`: the text starts the prompt. Text that is far past `limit` tokens is refused, mostly unread."""
        if limit is not None and len(marked) > max(6 * limit, _CHUNK):
            self._refuse_if_past(marked, limit)
        pieces = self._marked.split(marked)
        ids: list[int] = []
        for at in range(0, len(pieces), 2):
            text = unmarked(pieces[at])
            if at and self._added[ids[-1]].rstrip:
                text = text.lstrip()
            control = self.controls[pieces[at + 1]] if at + 1 < len(pieces) else None
            if control is not None and self._added[control].lstrip:
                text = text.rstrip()
            if text:
                ids += self._cached(text if first and not at else self._joint + text)
            if control is not None:
                ids.append(control)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(self.known(ids), skip_special_tokens=False)
        return text

    def decoder(self) -> TokenIdDecoder:
        """An incremental decoder, in whose output only real control tokens can match a marker."""
        decoder = copy(self._decoder)
        decoder.flush()  # gives the copy a stream of its own; a new decoder would list the whole vocabulary again
        return decoder

    def known(self, ids: Sequence[int]) -> list[int]:
        """A model's output layer is often wider than its vocabulary, so it can sample the id that we took."""
        return [id_ for id_ in ids if id_ != self._joint_id]

    def clear_cache(self) -> None:
        with self._lock:
            self._cache.clear()

    def _cached(self, text: str) -> Sequence[int]:
        with self._lock:
            ids = self._cache.get(text)
        if ids is None:
            ids = array("i", self._plain(text))
            if len(text) < min(_CACHE_BYTES // 64, 100 + 16 * len(ids)):  # entries are sized by their ids
                with self._lock:
                    self._cache[text] = ids
        return ids

    def _plain(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode_batch_fast([well_formed(text)], add_special_tokens=False)[0].ids
        if text.startswith(self._joint):
            del ids[0]
        if self._control_ids.isdisjoint(ids):
            return ids
        # Some vocabularies hold control tokens as ordinary pieces too.
        return [part for id_ in ids for part in self._spell_out(id_, text)]

    def _spell_out(self, id_: int, text: str) -> list[int]:
        token = self._added.get(id_)
        if token is None or len(token.content) == 1 or token.content not in text:
            return [id_]
        return [part for character in token.content for part in self._plain(self._joint + character)]

    def _refuse_if_past(self, marked: str, limit: int) -> None:
        tokens = 0
        for at in range(0, len(marked), _CHUNK):
            chunk = self._marked.sub(self._joint, marked[at : at + _CHUNK])
            tokens += len(self._plain(chunk)) - 64  # cutting a word or a mark in two adds tokens
            if tokens > limit:
                raise too_long(max(tokens, tokens * len(marked) // (at + _CHUNK)), limit)
