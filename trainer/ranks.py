"""The processes that `torchrun` started, or this one alone."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_IDLE = timedelta(days=365)
"""Ranks wait for as long as rollouts take. A rank that dies closes its sockets, which ends the wait at once."""


@dataclass(frozen=True)
class Channel:
    """Python values between all ranks. Each thread needs a channel of its own."""

    group: Any = None

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.group is not None:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.group is None:
            return [value]
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self.group)
        return values


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    compute: Channel = Channel()
    disk: Channel = Channel()

    @classmethod
    def join(cls) -> "Ranks":
        cuda = torch.cuda.is_available()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if cuda else torch.device("cpu")
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls(device)
        dist.init_process_group("nccl" if cuda else "gloo", device_id=device if cuda else None)
        compute, disk = (Channel(dist.new_group(backend="gloo", timeout=_IDLE)) for _ in range(2))
        return cls(device, dist.get_rank(), dist.get_world_size(), compute, disk)

    def use_device(self) -> None:
        """CUDA's current device is per thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
