"""Reading a request's bytes, without parsing and checking again the history that an earlier request already had.

The body is only scanned for where each item of its history begins and ends. Items whose bytes equal those of an earlier
request are not read again.

Invariant: the result is what reading the whole body gives. So is an error, which is always found by doing just that.
"""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from forgeway import jsontext

from .. import limits
from ..conversation import Refusal
from ..prefix_cache import PrefixCache
from . import Exchange, WireProtocol
from .reading import NOTHING_EARLIER, Earlier, Images

_FEWEST_ITEMS = 24
"""A shorter history is about as quick to read again."""
_UNSETTLED_ITEMS = 6
"""The last items are not remembered: clients move marks such as `cache_control` from one call's to the next's."""
_ITEMS_AT_ONCE = 512
"""The parsers hold the GIL, so a long history is read in parts."""
_ITEM_BYTES = 300
"""The memory for an item's objects, besides its text."""

_Field = list[Raw] | dict[str, Raw] | str | int | float | bool | None
_SCANNER = msgspec.json.Decoder(dict[str, _Field])


class BodyReader:
    def __init__(self, images: Images) -> None:
        self._images = images
        self._earlier: PrefixCache[Raw, Earlier] = PrefixCache(bytes)

    def read(self, protocol: WireProtocol, raw: bytes, scope: Hashable) -> Exchange:
        """Only requests of the same `scope` share what has been read."""
        # The scanner also rejects a lone surrogate, which a whole reading accepts.
        with suppress(Refusal, msgspec.DecodeError, ValueError, RecursionError):
            fields = _SCANNER.decode(raw)
            items = fields.get(protocol.history_field)
            if isinstance(items, list) and _FEWEST_ITEMS <= len(items) <= limits.MESSAGES:
                earlier = self._read_settled(protocol, items[:-_UNSETTLED_ITEMS], (protocol.name, scope), len(raw))
                rest = fields | {protocol.history_field: items[earlier.items :]}
                return protocol.read(_parse(msgspec.json.encode(rest)), self._images, earlier)
        return protocol.read(_parse(raw), self._images)

    def clear_cache(self) -> None:
        self._earlier.clear()

    def _read_settled(self, protocol: WireProtocol, items: list[Raw], scope: Hashable, body_bytes: int) -> Earlier:
        earlier = self._earlier.get(scope, items) or NOTHING_EARLIER
        for end in range(earlier.items + _ITEMS_AT_ONCE, len(items) + _ITEMS_AT_ONCE, _ITEMS_AT_ONCE):
            unread = jsontext.loads(msgspec.json.encode(items[earlier.items : end]))
            earlier = protocol.read_earlier(unread, self._images, earlier)
        # The items point into the body, and the messages hold its text once more.
        size = 2 * body_bytes + _ITEM_BYTES * len(items)
        self._earlier.put(scope, items[: earlier.items], earlier, size=size)
        return earlier


def _parse(raw: bytes) -> dict[str, Any]:
    try:
        body = jsontext.loads(raw)
    except ValueError as error:
        message = f"the body is not valid JSON ({error}); send a JSON object in UTF-8"
        raise Refusal(400, "invalid_json", message) from None
    if not isinstance(body, dict):
        raise Refusal(400, "invalid_json", "the body must be a JSON object, with `model` and the messages")
    return body
