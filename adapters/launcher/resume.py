"""What a run has done so far, worked out from its groups. Pure.

Invariant: the launcher keeps no state of its own. Each group carries its run, task and epoch as metadata, so Postgres
alone says what is done, and a kill at any moment loses nothing.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from .tasks.schedule import ScheduledTask

_FINAL_DROP_REASONS = ("no_signal", "too_few", "failed_step")
"""Reasons for a drop that lie in the episodes themselves, so the task is not retried in that epoch."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupRecord:
    """A stored group of this run."""

    id: str
    state: str
    drop_reason: str | None
    domain: str
    start: int
    """Counts from 1, and goes up with each `--restart`."""
    row: str
    """The task's key."""
    epoch: int
    attempt: int
    rewards: Sequence[float]
    errors: int
    open_episodes: Sequence[str]
    lock: str | None = None
    """The name of the lock that its run held."""
    verifier: Mapping[str, str] = field(default_factory=dict)
    """The digests of the verifier's files when it was opened."""
    rescored: int = 0

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> Self:
        episodes = group["episodes"]
        return cls(
            **{name: group[name] for name in ("id", "state", "drop_reason", "domain")},
            **{name: group["metadata"][name] for name in ("start", "row", "epoch", "attempt")},
            rewards=[episode["reward"] for episode in episodes if episode["state"] == "scored"],
            errors=sum(episode["state"] in ("failed", "expired") for episode in episodes),
            open_episodes=[episode["id"] for episode in episodes if episode["state"] == "open"],
            lock=group["metadata"].get("lock"),
            verifier=group["metadata"].get("verifier", {}),
            rescored=group.get("rescored", 0),
        )

    @property
    def done(self) -> bool:
        """False only for a group that was dropped because of errors or a rollback, which is worth another attempt."""
        return self.state != "dropped" or (not self.errors and self.drop_reason in _FINAL_DROP_REASONS)


@dataclass(frozen=True, kw_only=True)
class DomainSummary:
    groups: int
    trained: int
    errors: int
    reward: float | None
    always_solved: float | None
    """This and `never_solved` are shares of the tasks, judged by each task's latest group."""
    never_solved: float | None
    rested: float
    """The share of scheduled groups that `--rest-epochs` skipped."""


class ResumeState:
    def __init__(self, run: str, history: Sequence[GroupRecord], *, restart: bool) -> None:
        self.run = run
        self.start = max((group.start for group in history), default=1)
        if restart and history:
            self.start += 1
        self.rested: Counter[str] = Counter()
        self._latest: dict[tuple[str, int], GroupRecord] = {}
        self.record(history)

    def record(self, groups: Iterable[GroupRecord]) -> None:
        for group in groups:
            known = self._latest.get((group.row, group.epoch))
            if group.start == self.start and (known is None or known.attempt <= group.attempt):
                self._latest[group.row, group.epoch] = group

    def is_done(self, scheduled: ScheduledTask) -> bool:
        known = self._latest.get((scheduled.task.key, scheduled.epoch))
        return known is not None and known.done

    def rests(self, scheduled: ScheduledTask, epochs: int) -> bool:
        """Whether the task's latest group, at most `epochs` ago, had equal rewards and so no learning signal."""
        for epoch in range(scheduled.epoch - 1, max(scheduled.epoch - 1 - epochs, 0), -1):
            if earlier := self._latest.get((scheduled.task.key, epoch)):
                return earlier.drop_reason == "no_signal" and not earlier.errors
        return False

    def metadata(self, scheduled: ScheduledTask) -> dict[str, Any]:
        """For the task's next group. It is stored, so its keys must not change between releases."""
        key, epoch = scheduled.task.key, scheduled.epoch
        known = self._latest.get((key, epoch))
        attempt = known.attempt + 1 if known else 1
        return {"run": self.run, "start": self.start, "row": key, "epoch": epoch, "attempt": attempt}

    @property
    def queued(self) -> list[str]:
        return [group.id for group in self._latest.values() if group.state not in ("trained", "dropped")]

    @property
    def groups_done(self) -> int:
        return sum(group.done for group in self._latest.values())

    @property
    def groups_lost(self) -> int:
        return len(self._latest) - self.groups_done

    @property
    def rescored(self) -> int:
        return sum(group.rescored for group in self._latest.values())

    def total(self) -> DomainSummary:
        return _summarize(sorted(self._latest.values(), key=lambda group: group.epoch), self.rested.total())

    def summaries(self) -> dict[str, DomainSummary]:
        domains = defaultdict(list)
        for group in sorted(self._latest.values(), key=lambda group: group.epoch):
            domains[group.domain].append(group)
        return {domain: _summarize(groups, self.rested[domain]) for domain, groups in sorted(domains.items())}


def _summarize(groups: Sequence[GroupRecord], rested: int) -> DomainSummary:
    rewards = [reward for group in groups for reward in group.rewards]
    latest = {group.row: group.rewards for group in groups if len(group.rewards) > 1}.values()
    equal = [scores[0] for scores in latest if min(scores) == max(scores)]
    return DomainSummary(
        groups=len(groups),
        trained=sum(group.state == "trained" for group in groups),
        errors=sum(group.errors for group in groups),
        reward=statistics.fmean(rewards) if rewards else None,
        always_solved=sum(reward > 0 for reward in equal) / len(latest) if latest else None,
        never_solved=sum(reward <= 0 for reward in equal) / len(latest) if latest else None,
        rested=rested / max(rested + len(groups), 1),
    )
