"""The tokens that a JSON schema allows at each point of a reply, as llguidance gives them to an engine. Needs no torch.

Invariant: they depend only on the model's tokenizer, the schema's text and the reply so far. The order of the schema's
keys matters, because properties are written in that order.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from . import load_tokenizer

_OPTIONS_KEY = "x-guidance"
_OPTIONS = {
    # With free white space, a model may pad its reply until it runs out of tokens.
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,  # as vLLM's default backend does; llguidance would refuse most uses of `oneOf`
}


def with_options(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema with llguidance's options written into it, so that no engine's defaults apply. Its own are kept."""
    own = schema.get(_OPTIONS_KEY, {})
    return {**schema, _OPTIONS_KEY: _OPTIONS | own} if isinstance(own, dict) else schema


def allowed_tokens(model: str, schema: str, replies: Iterable[Iterable[int]]) -> Iterator[bytes]:
    """For each token of each reply, those that were allowed in its place: a bit for each id, the lowest bit first.

    Once a reply has broken the schema, only the end-of-sequence token is allowed.
    Raises `ValueError` if llguidance cannot read the model's tokenizer.
    """
    at_start = LLMatcher(_tokenizer(model), LLMatcher.grammar_from_json_schema(schema), log_level=0)
    for reply in replies:
        matcher = at_start.deep_copy()
        for token in reply:
            yield matcher.compute_bitmask()
            matcher.consume_token(token)


@cache
def _tokenizer(model: str) -> LLTokenizer:
    from llguidance.hf import from_tokenizer  # it imports transformers

    return from_tokenizer(load_tokenizer(model))
