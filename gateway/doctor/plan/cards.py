"""The hardware that a plan is made for."""

import re
from dataclasses import dataclass
from typing import Self

from forgeway.errors import ForgewayError

GIB = 2**30
VLLM_MEMORY_SHARE = 0.92
"""The default of vLLM's `--gpu-memory-utilization`."""


@dataclass(frozen=True)
class Cards:
    count: int
    memory: float
    """Of each card, in bytes."""

    @classmethod
    def parse(cls, text: str, flag: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,5}) *[x×] *([0-9]{1,4}(?:\.[0-9]+)?) *(?:gi?b)?", text.strip().lower())
        if not (match and int(match[1]) and float(match[2])):
            raise ForgewayError(f"{flag} is {text!r}; give the number of cards and the GiB of each, as in 8x80")
        return cls(int(match[1]), float(match[2]) * GIB)

    def __str__(self) -> str:
        return f"{self.count}x{self.memory / GIB:g}"


@dataclass(frozen=True)
class Cluster:
    engine: Cards | None = None
    """The cards of one engine, which it joins by tensor parallelism."""
    engine_share: float = VLLM_MEMORY_SHARE
    trainer: Cards | None = None
    host_memory: float | None = None
    """For each of the trainer's cards, in bytes."""
    context: int | None = None
    """The tokens of the longest call. None: as many as the model has positions."""
