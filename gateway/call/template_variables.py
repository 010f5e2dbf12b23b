"""The codec for a request that sets `chat_template_kwargs`.

Invariant: a variable may change any part of a prompt, so a prompt extends only one that had the same variables.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

from forgeway import jsontext
from forgeway.errors import ForgewayError
from forgeway.pool import EarlierCall

from .. import limits
from ..conversation import Refusal
from ..text import Codec

_CACHED_CODECS = 64


class Codecs:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._by_variables: LRUCache[bytes, Codec] = LRUCache(_CACHED_CODECS)

    async def with_variables(self, asked: Mapping[str, Any]) -> Codec:
        if not (variables := self._codec.changed_variables(asked)):
            return self._codec
        if limits.too_deep(variables) or len(key := _canonical(variables)) > limits.METADATA_BYTES:
            raise _refusal(f"keep it within {limits.METADATA_BYTES // 1024} KiB and {limits.NESTING} levels")
        if (codec := self._by_variables.get(key)) is None:
            try:
                codec = self._by_variables[key] = await asyncio.to_thread(self._codec.with_variables, variables)
            except ForgewayError as error:
                raise _refusal(f"the model cannot be served with these values: {error}") from None
        return codec

    def clear_cache(self) -> None:
        """The variables may hold text that has to be erased."""
        self._by_variables.clear()
        self._codec.clear_cache()


def has_same_variables(call: EarlierCall, codec: Codec) -> bool:
    return _canonical(jsontext.loads(call.template_kwargs or "{}")) == _canonical(codec.request_variables)


def _canonical(variables: Mapping[str, Any]) -> bytes:
    return jsontext.dumps(variables, sort_keys=True)


def _refusal(why: str) -> Refusal:
    return Refusal(400, "invalid_request", f"chat_template_kwargs: {why}", param="chat_template_kwargs")
