"""Scores pinned versions on the same tasks, and compares them.

Invariant: an episode that ended in an error is left out of every mean. It never counts as a zero.
"""

import asyncio
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from forgeway.intervals import CONFIDENCE, Estimate, compare, estimate

from ..verdict import Verdict
from .display import Display
from .session import Session
from .tasks.files import Task


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How one version did on the held-out tasks."""

    version: int
    reward: Estimate
    """Over the tasks' mean rewards: `mean`, and its 95% interval from `low` to `high`."""
    change: Estimate | None
    """From the version that it is compared with, task by task. None for that version itself."""
    errors: int
    """Episodes that ended in an error, and are left out."""
    domains: Mapping[str, Estimate] = field(repr=False)
    """The reward of each domain."""


@dataclass(frozen=True)
class Scores:
    version: int
    verdicts: Sequence[tuple[Task, Sequence[Verdict]]]

    def means(self, domain: str | None = None) -> dict[str, float]:
        """The mean reward of each task that has one."""
        rewards = {task.key: _rewards(verdicts) for task, verdicts in self._of_domain(domain)}
        return {key: statistics.fmean(values) for key, values in rewards.items() if values}

    def reward(self, domain: str | None = None) -> Estimate:
        return estimate(list(self.means(domain).values()))

    def change_from(self, baseline: "Scores", domain: str | None = None) -> Estimate:
        comparison = compare(baseline.means(domain), self.means(domain))
        return comparison.change if comparison else Estimate(tasks=0)

    def errors(self, domain: str | None = None) -> int:
        return sum(len(verdicts) - len(_rewards(verdicts)) for _, verdicts in self._of_domain(domain))

    def summary(self, *, baseline: "Scores") -> Evaluation:
        return Evaluation(
            version=self.version,
            reward=self.reward(),
            change=None if self is baseline else self.change_from(baseline),
            errors=self.errors(),
            domains={domain: self.reward(domain) for domain in self.domains},
        )

    @property
    def domains(self) -> list[str]:
        return sorted({task.domain for task, _ in self.verdicts})

    def _of_domain(self, domain: str | None) -> list[tuple[Task, Sequence[Verdict]]]:
        return [(task, verdicts) for task, verdicts in self.verdicts if domain in (None, task.domain)]


def _rewards(verdicts: Sequence[Verdict]) -> list[float]:
    return [verdict.reward for verdict in verdicts if verdict.reward is not None]


async def score(session: Session, tasks: Sequence[Task], versions: Sequence[int], samples: int) -> list[Scores]:
    """The versions alternate task by task, so that a drift in the environment affects them all alike."""
    started: dict[int, list[tuple[Task, list[asyncio.Task[Verdict]]]]] = {version: [] for version in versions}
    session.display.groups_planned += len(tasks) * len(started)
    # Groups open one by one, so only this tells a reader of the pool that the first few are not the whole score.
    metadata = {"planned_tasks": len({(task.domain, task.id) for task in tasks})}

    async def count(episodes: Sequence[asyncio.Task[Verdict]]) -> None:
        await asyncio.wait(episodes)
        session.display.groups_done += 1

    async with asyncio.TaskGroup() as running:
        for task in tasks:
            for version in started:
                body = {"split": "eval", "version": version, "size": samples, "metadata": metadata}
                _, episodes = await session.start_group(running, task, body)
                started[version].append((task, episodes))
                running.create_task(count(episodes))
    return [
        Scores(version, [(task, [episode.result() for episode in episodes]) for task, episodes in groups])
        for version, groups in started.items()
    ]


def show(display: Display, versions: Sequence[Scores], *, baseline: Scores) -> None:
    def row(scores: Scores, domain: str | None) -> list[str]:
        reward = scores.reward(domain)
        change = "" if scores is baseline else scores.change_from(baseline, domain).format("+")
        counts = [str(reward.tasks), str(scores.errors(domain))]
        return [str(scores.version), domain or "all", *counts, reward.format(), change]

    domains = [None, *(baseline.domains if len(baseline.domains) > 1 else [])]
    interval = f"[{CONFIDENCE:.0%}]"
    display.table(
        ["version", "domain", "tasks", "errors", f"reward {interval}", f"change from {baseline.version} {interval}"],
        (row(scores, domain) for scores in versions for domain in domains),
    )


def report(versions: Sequence[Scores], samples: int) -> dict[str, Any]:
    baseline = versions[0]

    def figures(scores: Scores, domain: str | None = None) -> Mapping[str, Any]:
        return {
            "reward": asdict(scores.reward(domain)),
            "change": None if scores is baseline else asdict(scores.change_from(baseline, domain)),
            "errors": scores.errors(domain),
        }

    return {
        "confidence": CONFIDENCE,
        "samples": samples,
        "baseline": baseline.version,
        "versions": [
            {
                "version": scores.version,
                **figures(scores),
                "domains": {domain: figures(scores, domain) for domain in scores.domains},
                "tasks": [
                    {"id": task.id, "domain": task.domain, "rewards": [verdict.reward for verdict in verdicts]}
                    for task, verdicts in scores.verdicts
                ],
            }
            for scores in versions
        ],
    }
