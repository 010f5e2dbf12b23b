"""What the gateway takes at most. Those of one request's content are in `protocols.limits`."""

BODY_BYTES = 32 * 2**20
CONTROL_BODY_BYTES = 2**20
METADATA_BYTES = 64 * 2**10
NESTING = 64
"""Of tool schemas, response formats and metadata."""
CALLS_IN_FLIGHT = 4096
"""Per gateway process."""


def too_deep(value: object) -> bool:
    level = [value]
    for _ in range(NESTING + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    return True
