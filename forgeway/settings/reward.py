"""The `[reward]` table."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ..spelling import nearest
from .section import FUNCTION_NAME, Section

BUILT_IN_CHECKS = (
    "malformed_tool_call",
    "invalid_tool_call",
    "language_mixing",
    "bad_reasoning",
    "repetition",
    "truncation",
)


def _known_checks(weights: dict[str, float]) -> dict[str, float]:
    for name in weights:
        if name not in BUILT_IN_CHECKS and not re.fullmatch(FUNCTION_NAME, name):
            meant = nearest(name, BUILT_IN_CHECKS)
            advice = f"did you mean {meant}?" if meant else f"the built-in ones are {', '.join(BUILT_IN_CHECKS)}."
            raise ValueError(f"there is no check {name!r}; {advice} Your own are named module:function")
    return weights


def _names_a_function(name: str) -> str:
    if not re.fullmatch(FUNCTION_NAME, name):
        raise ValueError("it must name a function of your own, as module:function")
    return name


Checks = Annotated[dict[str, Annotated[float, Field(ge=0, le=1e6)]], AfterValidator(_known_checks)]


class DomainRewards(Section):
    """One domain's overrides. A setting that is absent keeps its value from `[reward]`."""

    process_weight: float | None = None
    speed_weight: float | None = Field(default=None, ge=0)
    discount: float | None = Field(default=None, gt=0, le=1)
    success: float | None = None
    checks: Checks = Field(default={})


class RewardSettings(Section):
    process_weight: float = 1.0
    """α: the weight of process rewards, which are given per call."""
    speed_weight: float = Field(default=0.0, ge=0)
    """β: the weight of the bonus for finishing faster than the group's other successful episodes."""
    discount: float = Field(default=1.0, gt=0, le=1)
    """γ: the discount factor, applied from each call to the call before it."""
    baseline: Literal["task", "domain"] = "task"
    """How episodes that arrive without a group are grouped for a baseline. Use `domain` if tasks never repeat."""
    advantage: Annotated[str, AfterValidator(_names_a_function)] | None = None
    """`module:function`: your own rule from a group's returns to its advantages. Absent: the return less the mean."""
    normalize: Literal["none", "group", "batch"] = "none"
    """Divides advantages by the population standard deviation of the episodes' returns, in their group or batch."""
    success: float = 1.0
    """The lowest outcome reward that counts as a success. Only successes get the speed bonus."""
    checks: Checks = Field(default={})
    """Process rewards that the gateway gives each call: a built-in name or `module:function`, and its weight."""
    domains: dict[str, DomainRewards] = Field(default={})
    """Overrides by domain, of `process_weight`, `speed_weight`, `discount`, `success` and `checks`."""

    @property
    def all_checks(self) -> list[str]:
        """An episode's domain may be named only when it is scored, so every call gets every domain's checks."""
        of_domains = [name for domain in self.domains.values() for name in domain.checks]
        return list(dict.fromkeys([*self.checks, *of_domains]))

    def of_domain(self, domain: str) -> "RewardSettings":
        """The settings with this domain's overrides. Checks that only other domains use get the weight 0."""
        overrides = self.domains.get(domain, DomainRewards())
        checks = dict.fromkeys(self.all_checks, 0.0) | self.checks | overrides.checks
        return self.model_copy(update=overrides.model_dump(exclude_none=True) | {"checks": checks})
