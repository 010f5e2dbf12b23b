"""The records that pass between the pool and the trainer. Private.

Invariant: they are frozen, and hold no tensor and no database object, so every process can import them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

POLICY = "policy"
"""The model name by which an agent tells its own calls from those of a simulated user or a judge."""
PINNED_PREFIX = f"{POLICY}@"
CANARY_FOLDER = "canary"
LARGEST_REWARD = 1e12


class VersionSpan(NamedTuple):
    """This version sampled the tokens `[start:end]` of a reply. Where spans overlap, any one of their versions did."""

    version: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Routes:
    """The experts that an engine chose for the tokens from `start` up to `stop` of a call's prompt and reply.

    The call's bases hold those of the tokens before. A reply's last token has none: only a later call computes it.
    """

    start: int
    stop: int
    npy: bytes | None = field(default=None, repr=False)
    """A NumPy file of (tokens, layers, k). None if `start` is `stop`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One prompt and one sampled reply, as stored: only the tokens that no earlier call of its episode holds.

    Its prompt is the first `base_tokens` of the prompt and reply of the call `base_id`, then `new_ids`.
    """

    id: str
    base_id: str | None = None
    base_tokens: int = 0
    new_ids: Sequence[int]
    completion_ids: Sequence[int]
    logprobs: Sequence[float]
    temperature: float = 1.0
    json_schema: str | None = None
    """The text of the schema whose grammar it was sampled under."""
    version: int = 0
    finish_reason: str = "stop"
    excluded: str | None = None
    """Why the call is outside the loss. Its tokens may still be part of later prompts."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    """Process rewards by name."""
    routes: Routes | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """A scored episode. Its calls are in start order, so a call's base always comes before it."""

    id: str
    reward: float
    calls: Sequence[Call]
    seconds: float = 0.0
    """Wall time from its first call to its finish, less the time that it waited in the gateway."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    """The scored episodes of one task; failed and expired ones are left out."""

    id: str
    position: int = 0
    task: str = ""
    domain: str = "default"
    episodes: Sequence[Episode]


@dataclass(frozen=True, slots=True, kw_only=True)
class Probe:
    """The trainer's logprobs of a fixed text. An engine that gives the same ones holds the same weights.

    Both lists have the logprob of each of `ids[1:]` at temperature 1.
    """

    ids: list[int]
    logprobs: list[float]
    base_logprobs: list[float]
    """The base model's logprobs, which reveal an engine that loads an adapter but does not apply it."""
    canary_logprobs: list[float] | None = None
    """The logprobs under the adapter in the version's `CANARY_FOLDER`. None with full weights, and from release 0.1.0."""
    canary_logprobs_without: dict[str, list[float]] = field(default_factory=dict)
    """What an engine would give that drops one kind of the canary's modules, by vLLM's name for that kind."""


class VersionState(StrEnum):
    PENDING = "pending"
    """Committed by the trainer."""
    READY = "ready"
    """Verified on an engine, and waiting for `forgeway promote`."""
    HELD = "held"
    """Kept from going live unless it is promoted by number. Forgeway honours this state but never sets it."""
    PROMOTED = "promoted"
    """Goes live once the engines have loaded it."""
    LIVE = "live"
    RETIRED = "retired"
    """Was live, or was overtaken by a newer version."""
    FAILED = "failed"
    """Did not load, or did not pass its probe."""
    ABANDONED = "abandoned"
    """Undone by a rollback."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Version:
    """A set of weights. Version 0 is the base model, which has no folder, or else a copy of `train.init_from`."""

    version: int
    state: VersionState
    name: str
    """The name under which engines serve it. Never used for other weights, even by another database."""
    path: str | None
    """A PEFT folder if `lora_rank` is above 0, otherwise a Hugging Face model folder."""
    lora_rank: int
    probe: Probe | None
    checkpoint: bool = True
    """Whether its folder holds the optimizer's state too. If not, the trainer rebuilds that by replaying steps."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """The weights that `train.init_from` names. Of an adapter's folder, only `path` is known."""

    path: Path | None
    """None if they are a base model's."""
    is_adapter: bool = True
    experiment: str | None = None
    version: int | None = None
    model: str | None = None
    tokenizer: str | None = None
    probe: Probe | None = None
