"""The `[window]` table."""

from pydantic import Field

from .section import Section

MAX_GROUP_SIZE = 1024


class WindowSettings(Section):
    capacity: int = Field(default=32, ge=1)
    """N: how many groups may be admitted, counted from the head. More gives throughput at the price of lag."""
    fraction: float = Field(default=0.3, gt=0, le=1)
    """W / N: the part of the window from which the trainer may take finished groups out of order."""
    group_size: int = Field(default=8, ge=1, le=MAX_GROUP_SIZE)
    """Episodes in a group, unless the request says otherwise."""
    lease_seconds: float = Field(default=900, gt=0, le=1e9)
    """An episode expires after this long with no call, heartbeat or active sibling."""
    deadline_seconds: float = Field(default=14400, gt=0, le=1e9)
    """A group's open episodes expire this long after its admission, whatever their heartbeats."""
    gather_seconds: float = Field(default=300, ge=0, le=1e9)
    """How long scored episodes that came without a group wait for more of their task."""
    feedback_seconds: float = Field(default=86400, gt=0, le=1e9)
    """How long after its last call an episode that came without a group can be scored."""
    max_lag: int = Field(default=16, ge=0)
    """A gathered group that is more steps old than this when it is claimed is dropped."""
