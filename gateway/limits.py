"""The most that the gateway accepts. Each limit is well above what real agents send."""

BODY_BYTES = 32 * 2**20
CONTROL_BODY_BYTES = 2**20
METADATA_BYTES = 64 * 2**10
NESTING = 64
"""The depth of a tool schema, a response format or metadata."""
CALLS_IN_FLIGHT = 4096
"""For each gateway process."""
WRITE_SECONDS = 20.0
"""How long a client may leave its response unread, once the socket's buffers are full."""

# The content of one request. docs/reference/protocols.md lists these.
MESSAGES = 20_000
"""Messages, or Responses input items."""
PARTS = 4_096
"""Content parts or blocks in one message, and tool calls in one message."""
TOOLS = 1_024
"""Counted after namespaces are flattened."""
STOP_STRINGS = 64
STOP_CHARACTERS = 1_024
NAME_CHARACTERS = 256
"""The length of the name of a model, a tool or a namespace, and of a previous response's id."""
SUBJECT_CHARACTERS = 1_024


def too_deep(value: object) -> bool:
    """Whether a JSON value has more than `NESTING` levels. It goes level by level, as recursion could overflow."""
    level = [value]
    for _ in range(NESTING + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    return True
