"""What one step learns from: its calls as a forest, with each call's advantage and its share of the loss."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from forgeway.advantages import batch_advantages
from forgeway.settings import RewardSettings
from forgeway.types import Call, Group

from ..tree import Forest

log = logging.getLogger(__name__)

_MASKED = -9999
"""vLLM's logprob for a token that could not have been sampled."""


Logprobs = Mapping[str, NDArray[np.float32]]
"""By call, those of its sampled tokens."""


class StepFailed(Exception):
    """No version can be made from this batch. Every rank raises it alike."""


@dataclass(frozen=True)
class TrainBatch:
    forest: Forest
    scales: Mapping[str, float]
    """By call: the weight of each of its tokens in the loss. Every group weighs the same."""
    sampled: Logprobs | None = None
    """The engine's logprobs. None for supervised training."""
    advantages: Mapping[str, float] = field(default_factory=dict)
    truncated_fraction: float = 0.0
    reference: Logprobs | None = None
    """The reference model's logprobs, once the ranks have computed them."""

    @classmethod
    def from_groups(cls, groups: Sequence[Group], reward: RewardSettings, *, distills: bool = False) -> "TrainBatch":
        groups = [_excluding_bad_calls(group) for group in groups]
        return cls.with_advantages(groups, batch_advantages(groups, reward), distills=distills)

    @classmethod
    def with_advantages(
        cls, groups: Sequence[Group], advantage_of: Mapping[str, float], *, distills: bool
    ) -> "TrainBatch":
        """The calls that have an advantage must be those that are not excluded."""
        calls: list[Call] = []
        scales: dict[str, float] = {}
        for group in groups:
            group_calls = [call for episode in group.episodes for call in episode.calls]
            lengths = {call.id: len(call.completion_ids) for call in group_calls if call.id in advantage_of}
            scales |= dict.fromkeys(lengths, 1 / max(sum(lengths.values()), 1) / len(groups))
            calls += group_calls
        trained = [call for call in calls if call.id in advantage_of and len(call.completion_ids)]
        if not any(distills or advantage_of[call.id] for call in trained):
            raise StepFailed("none of its sampled tokens has an advantage")
        return cls(
            _forest(calls),
            scales,
            sampled={call.id: np.asarray(call.logprobs, np.float32) for call in trained},
            advantages=advantage_of,
            truncated_fraction=sum(call.finish_reason == "length" for call in trained) / len(trained),
        )

    @classmethod
    def supervised(cls, calls: Sequence[Call]) -> "TrainBatch":
        """The mean negative logprob of the replies' tokens."""
        forest = _forest([replace(call, temperature=1.0, json_schema=None) for call in calls])
        return cls(forest, dict.fromkeys(forest.keys, 1 / max(sum(forest.lengths), 1)))


def _excluding_bad_calls(group: Group) -> Group:
    episodes = [replace(each, calls=[*map(_excluding_bad_logprobs, each.calls)]) for each in group.episodes]
    return replace(group, episodes=episodes)


def _excluding_bad_logprobs(call: Call) -> Call:
    if call.excluded is not None:
        return call
    logprobs = np.asarray(call.logprobs, np.float32)  # a null becomes NaN
    if len(logprobs) == len(call.completion_ids) and np.all(np.isfinite(logprobs) & (logprobs > _MASKED)):
        return call
    log.warning("left %s out of the loss: its logprobs are missing, masked or not finite", call.id)
    return replace(call, excluded="bad_logprobs")


def _forest(calls: Sequence[Call]) -> Forest:
    try:
        return Forest.from_calls(calls)
    except ValueError as error:
        raise StepFailed(str(error)) from None
