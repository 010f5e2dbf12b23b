"""How a batch is fitted into memory: where its forest is split, and how much of each part is recomputed.

Every choice gives the same gradient, up to rounding. The plan is the one that computes the least.
All ranks save memory in the same way in each round of forwards, because recomputing a layer repeats its collectives.
"""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from forgeway.errors import ForgewayError

from ..loading.expert_parallel import gathered_elements
from ..ranks import Ranks
from ..tree import Forest, Scorer
from ..tree.linear_head import GPU_CHUNK
from .calibration import Footprint
from .layers import Checkpointing
from .trained import TrainedModel

log = logging.getLogger(__name__)

RECOMPUTE_COST = 0.4
"""Recomputing a layer adds its forward: a third more work with full weights, and a half with a frozen base."""
OFFLOAD_COST = 0.3
"""Of tiling the MLP or moving activations to the host, in the same unit."""
WORKING_LAYERS = 2
"""A layer's backward holds its activations, and about as much again in gradients."""
GPU_HEADROOM = 0.92
"""The share of free memory that is planned with. The rest is for fragmentation and for kernels' workspaces."""
HOST_HEADROOM = 0.75
"""The share of host memory that may hold offloaded activations and the copy of the state that is being saved."""


class Part(NamedTuple):
    forest: Forest
    checkpointing: Checkpointing


class Memory(NamedTuple):
    """One rank's memory, in bytes."""

    available: float
    needed: float
    """Before any token: the weights, their gradients, the optimizer and the buffers."""


@dataclass(frozen=True)
class Plan:
    parts: list[list[Part]]
    """For each rank."""
    tokens: int
    cost: float
    """In tokens computed without any recomputation."""
    load: float
    """The memory of the largest part, in the unit of `Budget.tokens`."""
    is_smallest: bool
    """Whether no plan needs less memory than this one."""


@dataclass(frozen=True)
class Budget:
    tokens: int
    """How many tokens fit on a rank with nothing recomputed."""
    footprint: Footprint
    cap: int | None = None
    host_bytes: float = 0
    """What may be moved to the host. Nothing, if the host is where the model runs."""

    @classmethod
    def measure(cls, model: TrainedModel, ranks: Ranks, cap: int | None) -> "Budget":
        footprint = model.footprint
        on_gpu = ranks.device.type == "cuda"
        memory = min(ranks.compute.gather(_memory(model, ranks)), key=lambda own: own.available - own.needed)
        spare = (memory.available - memory.needed) * (GPU_HEADROOM if on_gpu else 1)
        if spare <= 0:
            if on_gpu:
                raise ForgewayError(_what_fits(model, ranks, memory))
            # A CPU's share is only cautious, and the step may well fit in the rest of the host's memory.
            log.warning("%s. It goes on with the smallest budget, and may be killed", _what_fits(model, ranks, memory))
        tokens = max(spare / _device_bytes(footprint, Checkpointing()), 256)
        # Rounded, so that a restart splits its forests, and so rounds its sums, in the same way.
        step = 2 ** (int(math.log2(tokens)) - 4)
        host_bytes = _host_bytes(model, ranks) if on_gpu else 0
        return cls(int(tokens // step * step), footprint, cap, host_bytes)

    def plan(self, scorer: Scorer, forest: Forest, ranks: int) -> Plan:
        """Splitting repeats shared prefixes, and recomputing repeats forwards. Try several mixes of the two."""
        layers = len(self.footprint.kept)
        plans = []
        for recomputed in sorted({layers * eighths // 8 for eighths in range(9)}):
            limit = min(self.tokens / self._load(Checkpointing(recomputed)), self.cap or math.inf)
            plans.append(self._plan(scorer, forest, scorer.plan(forest, max(int(limit), 1), ranks)))
            if limit >= scorer.context.own_count(forest.tokens) and len(plans[-1].parts[0]) <= 1:
                break
        return min(plans, key=lambda plan: plan.cost)

    def lowered(self, plan: Plan, factor: float) -> "Budget | None":
        """After the plan ran out of memory. None if nothing smaller is left to try."""
        if plan.is_smallest or not self.tokens:
            return None
        return replace(self, tokens=int(min(plan.load, self.tokens) * factor))

    def _plan(self, scorer: Scorer, forest: Forest, forests: list[list[Forest]]) -> Plan:
        by_round = [self._least_checkpointing(max(map(scorer.size, each))) for each in zip(*forests, strict=True)]
        parts = [[Part(*pair) for pair in zip(own, by_round, strict=True)] for own in forests]
        every = [part for own in parts[:: scorer.context.size] for part in own]
        sized = [(scorer.size(part), how) for part, how in every]
        largest, how = max(sized, key=lambda each: each[0] * self._load(each[1]), default=(0, Checkpointing()))
        return Plan(
            parts,
            tokens=sum(scorer.tokens(part) for part, _ in every),
            cost=sum(scorer.tokens(part) * self._cost(how) for part, how in every),
            load=largest * self._load(how),
            is_smallest=largest <= scorer.context.own_count(forest.longest) and how == list(self._ladder(largest))[-1],
        )

    def _least_checkpointing(self, tokens: int) -> Checkpointing:
        """The cheapest that fits, or else the one that comes closest."""
        for checkpointing in self._ladder(tokens):
            if tokens * self._load(checkpointing) <= self.tokens:
                break
        return checkpointing

    def _ladder(self, tokens: int) -> Iterator[Checkpointing]:
        """Each step saves more memory than the one before, and takes longer."""
        layers = len(self.footprint.kept)
        for recomputed in range(layers + 1):
            yield Checkpointing(recomputed)
        for offloaded in range(layers + 1):
            if offloaded and tokens * sum(self.footprint.checkpointed[:offloaded]) > self.host_bytes:
                return
            yield Checkpointing(layers, tiled=True, offloaded=offloaded)

    def _load(self, checkpointing: Checkpointing) -> float:
        """A token's memory, as a share of what it takes with nothing recomputed."""
        return _device_bytes(self.footprint, checkpointing) / _device_bytes(self.footprint, Checkpointing())

    def _cost(self, checkpointing: Checkpointing) -> float:
        recomputed_share = checkpointing.recomputed / max(len(self.footprint.kept), 1)
        return 1 + RECOMPUTE_COST * recomputed_share + OFFLOAD_COST * checkpointing.tiled


def limit_gpu_memory(device: torch.device, fraction: float | None) -> None:
    """From now on torch raises an out-of-memory error rather than take more of the card."""
    if device.type == "cuda" and fraction is not None:
        torch.cuda.set_per_process_memory_fraction(fraction, device.index)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _device_bytes(footprint: Footprint, checkpointing: Checkpointing) -> float:
    """For one token, at the start of backward."""
    checkpointed = sum(footprint.checkpointed[checkpointing.offloaded : checkpointing.recomputed])
    kept = sum(footprint.kept[checkpointing.recomputed :])
    working = footprint.tiled if checkpointing.tiled else max(footprint.kept, default=0)
    return max(checkpointed + kept + WORKING_LAYERS * working, 1)


def _memory(model: TrainedModel, ranks: Ranks) -> Memory:
    gradients, fixed = _trained_bytes(model, ranks), model.footprint.fixed
    if ranks.device.type != "cuda":
        # A CPU's kernel kills rather than refuses, and the engine may live here too.
        weights = sum(weight.numel() * weight.element_size() for weight in model.module.parameters()) / ranks.size
        return Memory(available=_host_share() / 2, needed=weights + 6 * gradients + fixed)
    free, total = torch.cuda.mem_get_info(ranks.device)
    share = torch.cuda.get_per_process_memory_fraction(ranks.device.index) * total
    return Memory(
        available=min(free + torch.cuda.memory_reserved(ranks.device), share),
        needed=torch.cuda.memory_allocated(ranks.device)
        + gradients
        + _buffer_bytes(model, ranks)
        + fixed / GPU_HEADROOM,
    )


def _what_fits(model: TrainedModel, ranks: Ranks, memory: Memory) -> str:
    """The message for a model that leaves no memory for tokens."""
    parameters = sum(weight.numel() for weight in model.module.parameters()) * memory.available / memory.needed
    fixes = ["use LoRA (train.lora_rank above 0)"] if model.trains_head else []
    if ranks.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(ranks.device)
        if memory.needed < free + torch.cuda.memory_reserved(ranks.device):
            fixes.append(f"raise train.gpu_memory_fraction above {math.ceil(100 * memory.needed / total) / 100}")
        elif memory.needed < total:
            fixes.append("stop what else runs on that GPU")
        fixes.append("use more GPUs with torchrun")
    else:
        fixes.append("use a host with more memory, of which the trainer plans with half")
    return (
        f"the model leaves no room for activations on {ranks.device}: it needs {memory.needed / 2**30:.3g} GiB before "
        f"any token, and the trainer has {memory.available / 2**30:.3g} GiB. With these settings, a model of under "
        f"about {parameters / 1e9:.2g} billion parameters fits. For this one, {', or '.join(fixes)}"
    )


def _buffer_bytes(model: TrainedModel, ranks: Ranks) -> float:
    """What a step takes on a GPU whatever its tokens, beside the gradients."""
    head = model.scorer.vocabulary * model.config.hidden_size
    total = 2 * 4 * GPU_CHUNK * model.scorer.vocabulary  # a chunk of FP32 logits, and their gradient
    if model.trains_head:
        total += (4 + 4 + 2) * head  # its FP32 gradient, one chunk's share of that, and a rounded copy
    if ranks.size > 1:
        # FSDP gathers the embeddings, the head and two layers. One layer's whole gradient waits to be reduced.
        layer = max((sum(map(gathered_elements, each.parameters())) for each in model.layers.modules), default=0)
        total += 2 * (head + layer) * model.dtype.itemsize + (2 + 4) * layer * model.trains_head
    return total


def _host_bytes(model: TrainedModel, ranks: Ranks) -> float:
    """What may be offloaded. Pinned memory cannot be swapped out, so it must be free now."""
    free = psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(HOST_HEADROOM * _host_share(), GPU_HEADROOM * free) - 3 * _trained_bytes(model, ranks)


def _trained_bytes(model: TrainedModel, ranks: Ranks) -> float:
    return 4 * sum(weight.numel() for weight in model.parameters.values()) / ranks.size


def _host_share() -> float:
    """This rank's share of the memory of the machine or container."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
