"""Keeping heavy work off the event loop, so that one large request does not stall the other calls.

Handing work to a thread costs about as much as a small call's own work, so only what is large goes there. Each limit is
the size that takes a few milliseconds.
"""

import asyncio
import sys
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import TypeVar

from .conversation import Message

T = TypeVar("T")

CHARACTERS_TO_TOKENIZE = 10_000
CHARACTERS_TO_READ = 100_000
"""To parse, hash or compare."""
TOKENS_TO_DECODE = 2_000

_OVERHEAD_CHARACTERS = 200
"""What a message or a tool call counts for besides its text."""
_SWITCH_SECONDS = 0.0002


def favour_the_event_loop() -> None:
    """After each system call the loop has to ask a busy thread for the GIL, and by default waits 5 ms for it."""
    sys.setswitchinterval(_SWITCH_SECONDS)


async def run(work: Callable[[], T], *, heavy: bool) -> T:
    return await asyncio.to_thread(work) if heavy else work()


def size(message: Message) -> int:
    """In characters."""
    characters = _OVERHEAD_CHARACTERS + len(message.content) + len(message.reasoning)
    for call in message.tool_calls:
        characters += _OVERHEAD_CHARACTERS + len(call.id) + len(call.name) + len(call.arguments)
    return characters


def larger_than(characters: int, messages: Iterable[Message]) -> bool:
    """It stops counting at the limit, so it is quick for any number of messages."""
    return any(total > characters for total in accumulate(map(size, messages)))
