"""How many tokens one forward may hold, and when activations are recomputed instead of kept."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from .network import Network
from .ranks import Ranks
from .tree import Forest, Scorer

RECOMPUTE_COST = 1.4
"""Recomputing adds a forward: a third more work with full weights, and a half with a frozen base."""


@dataclass(frozen=True)
class Plan:
    parts: list[list[Forest]]
    """For each rank."""
    recompute: bool
    tokens: int
    largest: int


@dataclass(frozen=True)
class Budget:
    tokens: int
    """How many tokens' activations fit."""
    stretch: float
    """How many times more fit when they are recomputed."""
    cap: int | None

    @classmethod
    def estimate(cls, network: Network, ranks: Ranks, cap: int | None) -> "Budget":
        config = network.config
        layers, hidden = config.num_hidden_layers, config.hidden_size
        layer = 16 * hidden + 5 * _feed_forward_width(config)
        tokens = min(ranks.compute.gather(_spare_bytes(network, ranks))) / (layers * layer * network.dtype.itemsize)
        # A power of two, so that a restart splits its forests, and so rounds its sums, in the same way.
        return cls(2 ** int(math.log2(max(tokens, 256))), max(layers * layer / (layers * hidden + 2 * layer), 1), cap)

    def plan(self, scorer: Scorer, forest: Forest, ranks: int) -> Plan:
        """Splitting repeats shared prefixes, and recomputing repeats every forward: whichever costs less."""
        kept = self._plan(scorer, forest, ranks, recompute=False)
        fits = forest.longest <= self.tokens
        if fits and len(kept.parts[0]) <= 1:
            return kept
        recomputed = self._plan(scorer, forest, ranks, recompute=True)
        return kept if fits and kept.tokens <= RECOMPUTE_COST * recomputed.tokens else recomputed

    def lowered(self, plan: Plan, forest: Forest) -> "Budget | None":
        """After the plan ran out of memory. None if nothing smaller is left to try."""
        if plan.recompute and plan.largest <= forest.longest:
            return None
        used = plan.largest / self.stretch if plan.recompute else plan.largest
        return replace(self, tokens=int(min(used, self.tokens) / 2)) if self.tokens else None

    def _plan(self, scorer: Scorer, forest: Forest, ranks: int, *, recompute: bool) -> Plan:
        limit = min(self.tokens * (self.stretch if recompute else 1), self.cap or math.inf)
        parts = scorer.plan(forest, max(int(limit), 1), ranks)
        sizes = [scorer.tokens(part) for own in parts for part in own]
        return Plan(parts, recompute, sum(sizes), max(sizes, default=0))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _feed_forward_width(config: Any) -> int:
    dense = getattr(config, "intermediate_size", None)
    dense = dense if isinstance(dense, int) else 4 * config.hidden_size
    expert = getattr(config, "moe_intermediate_size", None) or dense
    return int(max(dense, (getattr(config, "num_experts_per_tok", None) or 0) * (expert + config.hidden_size)))


def _spare_bytes(network: Network, ranks: Ranks) -> float:
    trained = 4 * sum(weight.numel() for weight in network.parameters.values()) / ranks.size
    if ranks.device.type == "cuda":
        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return 0.8 * (torch.cuda.mem_get_info()[0] + unused - trained)
    # A CPU's kernel kills rather than refuses, and the engine may live here too: half of the machine, at most.
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    weights = sum(weight.numel() * weight.element_size() for weight in network.model.parameters()) / ranks.size
    return total / 2 / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - weights - 6 * trained
