"""The records that gateways exchange as JSON through Postgres.

Gateways of different releases may share a database, so the fields keep their names.
"""

from typing import Literal

import msgspec

Role = Literal["decode", "prefill"]
EngineState = Literal["starting", "up", "swapping", "down"]
Logprobs = Literal["processed", "raw", "logits", "unknown"]
RouteNeed = Literal["none", "wanted", "required"]
"""How much a gateway depends on an engine's telling which experts it chose."""


class ServedVersion(msgspec.Struct):
    """How to ask an engine for one version."""

    model: str
    salt: str
    """Keeps this version's prefix cache apart from the other versions'."""
    label: str | None = None
    """With full weights: what the engine's `/weight_info` says while it holds them."""
    trial_label: str | None = None
    """The label that they had until they were verified."""


class SwapNotice(msgspec.Struct, frozen=True):
    """The leader tells the gateways of a swap of full weights, and waits until each repeats the notice in its lease."""

    label: str
    """What the new weights are called until they are verified. No other swap has it."""
    stage: Literal["draining", "closing", "pausing"]
    """A swap is either `draining`, and all calls must end, or it keeps the replies that may span versions.

    Then it is first `closing`: only such calls may start, and the others must end. It is `pausing` until its weights
    are verified: no call may start, and the replies are held back.
    """


class EngineStatus(msgspec.Struct, kw_only=True):
    """What the leader publishes about one engine."""

    state: EngineState = "starting"
    serves: dict[int, ServedVersion] = {}
    swap: SwapNotice | None = None
    refused: dict[int, str] = {}
    """The versions that it failed to load, each with the reason."""
    context_limit: int | None = None
    logprobs: Logprobs = "unknown"
    has_generate_route: bool = False
    """Whether it samples through `/inference/v1/generate`, and says there which weights sampled each token."""
    gives_routes: bool | None = None
    """Whether it also says there which experts it chose. None until it has been probed."""
    problem: str | None = None
    warnings: list[str] = []
    waiting_for: str | None = None
    """A step in progress that is no fault, as words that complete "waiting for …"."""
    silent: bool = False
    """It has just left a probe unanswered, with no sign of work. If its state is `down` too, it hangs."""


class Lease(msgspec.Struct, kw_only=True):
    """What one gateway is using. The leader keeps these versions loaded until the lease drops them or expires."""

    engines: dict[str, Role]
    """The engines in its settings. The leader manages those of all gateways."""
    calls: dict[str, int]
    """Its calls in flight by engine. An engine is listed if a call is running there or could start there."""
    versions: list[int]
    pinned: list[int]
    """The versions that calls have recently asked for by number."""
    waiting: list[int | None]
    """The versions that calls are waiting for; None is the live one."""
    parts_received: dict[str, int] = {}
    """By engine, a count that grows whenever a call gets part of a reply. It shows that the engine is at work."""
    ready: dict[str, SwapNotice] | None = None
    """By engine, the notice that this gateway has seen and complied with. None from a gateway of release 0.1."""

    def holds_up(self, url: str, notice: SwapNotice) -> bool:
        if self.ready is None:
            return url in self.calls
        return url in self.engines and self.ready.get(url) != notice
