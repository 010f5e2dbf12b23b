"""Importing large libraries quickly. Private."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Keeps the garbage collector away from what is imported inside, which lives as long as the process does.

    Otherwise it walks torch's and transformers' objects many times as they load, and again when the process exits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
