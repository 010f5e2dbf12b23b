"""The `[reward]` table."""

from typing import Literal

from pydantic import Field

from .section import Section


class RewardSettings(Section):
    process_weight: float = 1.0
    """α: the weight of per-call rewards."""
    speed_weight: float = Field(0.0, ge=0)
    """β: the weight of finishing faster than the group's other successes."""
    discount: float = Field(1.0, gt=0, le=1)
    """γ: how much of a later call's reward reaches the call before it."""
    baseline: Literal["task", "domain"] = "task"
    """What episodes that came without a group are gathered by. Use `domain` where tasks never repeat."""
