"""What gateways tell each other through Postgres."""

from typing import Literal

import msgspec

Role = Literal["decode", "prefill"]
Logprobs = Literal["processed", "raw", "logits", "unknown"]


class Served(msgspec.Struct, kw_only=True):
    """How to ask an engine for one version."""

    model: str
    salt: str
    label: str | None = None
    """With full weights: what the engine's `/weight_info` says while it holds them."""


class Status(msgspec.Struct, kw_only=True):
    """The leader's word on one engine."""

    state: Literal["starting", "up", "swapping", "down"] = "starting"
    serves: dict[int, Served] = {}
    refused: dict[int, str] = {}
    context_limit: int | None = None
    logprobs: Logprobs = "unknown"
    problem: str | None = None
    warnings: list[str] = []


class Claim(msgspec.Struct, kw_only=True):
    """A gateway's lease."""

    engines: dict[str, Role]
    """The ones in its settings. The leader looks after those of all gateways."""
    calls: dict[str, int]
    """Its calls in flight, on every engine that it has or may start one on."""
    versions: list[int]
    pinned: list[int]
    """The versions that calls have lately asked for by number."""
    waiting: list[int | None]
    """The versions that calls are waiting for; None is the live one."""
