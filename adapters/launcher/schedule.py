"""The order in which tasks take their turns. Pure, and the same every time, which is what resuming rests on."""

import hashlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from .tasks import Task, TaskFile

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Turn:
    task: Task
    epoch: int
    """From 1."""


def count_turns(files: Sequence[TaskFile], epochs: int) -> list[int]:
    """For each file. Weights are shares of the whole run, which lasts until every file has had its epochs."""
    if all(file.weight is None for file in files):
        return [epochs * len(file.tasks) for file in files]
    weights = [Fraction(str(file.weight or 1)) for file in files]
    length = max(epochs * len(file.tasks) / weight for file, weight in zip(files, weights, strict=True))
    return [round(length * weight) for weight in weights]


def turns(files: Sequence[TaskFile], epochs: int) -> Iterator[Turn]:
    """Files, and the domains within each, are spread evenly, so that every batch is a mix."""
    counts = count_turns(files, epochs)
    return _spread([(_endless(file.tasks), count) for file, count in zip(files, counts, strict=True)])


def _endless(tasks: Sequence[Task]) -> Iterator[Turn]:
    for epoch in itertools.count(1):
        domains = defaultdict(list)
        for task in sorted(tasks, key=lambda task: hashlib.sha256(f"{epoch} {task.key}".encode()).digest()):
            domains[task.domain].append(task)
        yield from (Turn(task, epoch) for task in _spread([(some, len(some)) for some in domains.values()]))


def _spread(sources: Sequence[tuple[Iterable[T], int]]) -> Iterator[T]:
    """The first `count` items of each source, at even intervals through the whole."""

    def placed(items: Iterable[T], count: int) -> Iterator[tuple[float, T]]:
        return (((index + 0.5) / count, item) for index, item in zip(range(count), items, strict=False))

    return (item for _, item in heapq.merge(*(placed(*source) for source in sources), key=lambda pair: pair[0]))
