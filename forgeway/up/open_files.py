"""The limit on open files, which a shell often sets to 1,024 or fewer. Private."""

import resource
from contextlib import suppress

USUAL_LIMIT = 1024
"""What other programs, such as Postgres and agents, count on."""


def allow_open_files(wanted: int) -> int:
    """Raises the limit of this process and its later children, as far as it may. Returns how many of `wanted` fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with suppress(ValueError, OSError):  # macOS has a lower limit than the hard one that it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        return allowed
    return soft
