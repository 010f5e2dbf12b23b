"""Text to token ids, such that only text that we have marked can become a control token.

Control tokens, such as `<|im_end|>`, give a prompt its structure, so a message that could write one could forge a turn.
In *marked text*, each real control token has `MARK`, a secret of this process, in front of it. Everything else is
tokenized as plain text, whatever it spells.

Escaping what users send would not be enough: templates join strings, and `'<' ~ key ~ '>'` can make a control token out
of a harmless key.
"""

import re
import secrets
import threading
from array import array
from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import partial
from typing import Any

from cachetools import LRUCache
from tokenizers import AddedToken
from tokenizers.decoders import DecodeStream
from transformers.utils.chat_parsing.token_ids import TokenIdDecoder

from ..conversation import Refusal
from .incremental import IncrementalDecoder

_CACHE_BYTES = 16 << 20
_CHUNK_CHARACTERS = 1 << 15


def secret() -> str:
    """A string that no client can guess. Digits pass unchanged through every filter that a template may apply."""
    return str(10**24 + secrets.randbelow(9 * 10**24))


MARK = f"~{secret()}"


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def too_long(tokens: int, limit: int) -> Refusal:
    """The error for a prompt that does not fit. Agents detect it by its words, so it has those of each protocol."""
    message = (
        f"prompt is too long: {tokens} tokens > {limit} maximum. This model's maximum context length is {limit} "
        "tokens. Your input exceeds the context window of this model (context_length_exceeded)."
    )
    return Refusal(400, "context_length_exceeded", message, param="messages")


def well_formed(text: str) -> str:
    """Join the halves of surrogate pairs and replace lone ones, which the tokenizer rejects."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class Vocabulary:
    """Modifies the tokenizer that it is given: afterwards, its backend no longer finds control tokens in text."""

    def __init__(self, tokenizer: Any, markup: Collection[str]) -> None:
        """An added token is a control token if it is special, looks like one, or occurs in one of `markup`."""
        self._backend = tokenizer.backend_tokenizer
        declared = tokenizer.chat_control_tokens or ()
        self._control_tokens = {
            id_: token
            for id_, token in self._backend.get_added_tokens_decoder().items()
            if token.special
            or token.content in declared
            or re.fullmatch("<[|｜].*>", token.content)
            or (re.search(r"[^\w\s]", token.content) and any(token.content in text for text in markup))
        }
        self.controls: dict[str, int] = {token.content: id_ for id_, token in self._control_tokens.items()}
        self._control_ids = frozenset(self._control_tokens)
        spellings = "|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)"
        self._any_spelling = re.compile(spellings)
        self._marked_spelling = re.compile(f"{MARK}({spellings})")

        tokenizer.chat_control_tokens = list(self.controls)
        self._decoder = TokenIdDecoder(tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.add_special_tokens(
            [token.content for token in self._control_tokens.values() if not token.special]
        )
        self._backend.encode_special_tokens = True
        # SentencePiece adds a space at the start of a text, but not after a control token. Text that follows one is
        # therefore tokenized behind this extra token, whose id is then dropped.
        self._boundary = f"<{secret()}>"
        self._backend.add_tokens([AddedToken(self._boundary, normalized=False)])
        self._boundary_id: int = self._backend.token_to_id(self._boundary)

        # An entry's size is an estimate of its bytes, the text included.
        self._cache: LRUCache[str, array[int]] = LRUCache(_CACHE_BYTES, getsizeof=lambda ids: 300 + 12 * len(ids))
        self._lock = threading.Lock()

    def mark(self, trusted: str) -> str:
        """Mark every control token in the text. Never pass text from a client, a tool or the model."""
        return self._any_spelling.sub(lambda token: MARK + token[0], trusted)

    def marked_tokens(self, text: str) -> list[str]:
        return self._marked_spelling.findall(text)

    def unmarked_tokens(self, text: str) -> list[str]:
        return self._any_spelling.findall(self._marked_spelling.sub(" ", text))

    def encode(self, marked: str, *, first: bool = False, limit: int | None = None) -> list[int]:
        """Set `first` if the text starts a prompt. Text that is far past `limit` tokens is refused early."""
        if limit is not None and len(marked) > max(6 * limit, _CHUNK_CHARACTERS):
            self._refuse_if_far_too_long(marked, limit)
        pieces = self._marked_spelling.split(marked)  # text, control token, text, ..., text
        ids: list[int] = []
        for at in range(0, len(pieces), 2):
            text = unmarked(pieces[at])
            # A control token may be declared to swallow the white space on either side of it.
            if at > 0 and self._control_tokens[ids[-1]].rstrip:
                text = text.lstrip()
            next_control = self.controls[pieces[at + 1]] if at + 1 < len(pieces) else None
            if next_control is not None and self._control_tokens[next_control].lstrip:
                text = text.rstrip()
            if text:
                starts_prompt = first and at == 0
                ids += self._tokenize_cached(text if starts_prompt else self._boundary + text)
            if next_control is not None:
                ids.append(next_control)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(self.decodable(ids), skip_special_tokens=False))

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """The text that each id adds. A character of several tokens comes with the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        decoder = IncrementalDecoder(self._backend, partial(stream.step, self._backend))
        return [decoder.feed(self.decodable([id_])) for id_ in ids]

    def decoder(self) -> tuple[Callable[[Sequence[int]], str], Callable[[], str]]:
        """The `feed` and the `flush` of a decoder in whose output only real control tokens can match a marker."""
        decoder = copy(self._decoder)
        decoder.flush()  # gives the copy a stream of its own; a new decoder would list the whole vocabulary again
        return IncrementalDecoder(self._backend, decoder.feed).feed, decoder.flush

    def decodable(self, ids: Sequence[int]) -> list[int]:
        """Drop our boundary token. A model can sample its id, as an output layer is often wider than the vocabulary."""
        return [id_ for id_ in ids if id_ != self._boundary_id]

    def clear_cache(self) -> None:
        with self._lock:
            self._cache.clear()

    def _tokenize_cached(self, text: str) -> Sequence[int]:
        with self._lock:
            ids = self._cache.get(text)
        if ids is None:
            ids = array("i", self._tokenize(text))
            # Entries are sized by their ids, so leave out text that is huge, or very long for its number of ids.
            if len(text) < min(_CACHE_BYTES // 64, 100 + 16 * len(ids)):
                with self._lock:
                    self._cache[text] = ids
        return ids

    def _tokenize(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode_batch_fast([well_formed(text)], add_special_tokens=False)[0].ids
        if text.startswith(self._boundary):
            del ids[0]
        if self._control_ids.isdisjoint(ids):
            return ids
        # Some vocabularies hold control tokens as ordinary pieces too.
        return [part for id_ in ids for part in self._spell_out(id_, text)]

    def _spell_out(self, id_: int, text: str) -> list[int]:
        """Replace a control token that came from plain text by the tokens of its characters."""
        token = self._control_tokens.get(id_)
        if token is None or len(token.content) == 1 or token.content not in text:
            return [id_]
        return [part for character in token.content for part in self._tokenize(self._boundary + character)]

    def _refuse_if_far_too_long(self, marked: str, limit: int) -> None:
        """Count tokens chunk by chunk, and stop once past the limit. The error gives an estimate of the total."""
        tokens = 0
        for at in range(0, len(marked), _CHUNK_CHARACTERS):
            chunk = self._marked_spelling.sub(self._boundary, marked[at : at + _CHUNK_CHARACTERS])
            tokens += len(self._tokenize(chunk)) - 64  # allow for a word or a mark that was cut in two
            if tokens > limit:
                raise too_long(max(tokens, tokens * len(marked) // (at + _CHUNK_CHARACTERS)), limit)
