"""Ids: unguessable, and in order of time so that an index grows at its end. Private."""

import secrets
import time


def new_id(kind: str) -> str:
    return f"{kind}_{time.time_ns() // 1_000_000:011x}{secrets.token_hex(8)}"
