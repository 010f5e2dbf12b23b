"""A sequence of token ids that is cheap to extend, however long it is. Pure."""

import hashlib
from array import array
from typing import NamedTuple

from forgeway import jsontext

from .echo import DIGEST_BYTES


class Tokens(NamedTuple):
    """It carries the other forms that a call needs, since each takes milliseconds to make from a long prompt."""

    ids: "array[int]"
    json: bytes
    """As the engine is sent them."""
    running: "hashlib._Hash"

    def extended(self, ids: list[int]) -> "Tokens":
        if not ids:
            return self
        added, json, running = array("i", ids), jsontext.dumps(ids), self.running.copy()
        running.update(added)
        if self.ids:
            json = b",".join([memoryview(self.json)[:-1], memoryview(json)[1:]])
        return Tokens(self.ids + added, json, running)

    def digest(self) -> bytes:
        return self.running.digest()[:DIGEST_BYTES]


NO_TOKENS = Tokens(array("i"), b"[]", hashlib.sha256())
