"""Gives code that uses the global `random` a sequence of its own, so that it repeats whatever runs beside it."""

import random


class PrivateRandom:
    """Inside the block, the global generator continues this sequence. The block must not await anything."""

    def __init__(self, seed: int) -> None:
        self._other_state = random.Random(seed).getstate()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        current = random.getstate()
        random.setstate(self._other_state)
        self._other_state = current
