"""The processes that `torchrun` started, or this one alone."""

import os
import secrets
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from forgeway.up.gpus import check_no_gpu_is_named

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
        use_expandable_segments()
        cuda = torch.cuda.is_available()
        if not cuda:
            check_no_gpu_is_named(torch.version.cuda)
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if cuda else torch.device("cpu")
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls(device)
        store, rank, size = next(rendezvous("env://"))
        store = PrefixStore(_agree_on_attempt(store, rank, size), store)
        backend, device_id = ("nccl", device) if cuda else ("gloo", None)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device_id)
        compute, disk = (Channel(dist.new_group(backend="gloo", timeout=_IDLE)) for _ in range(2))
        return cls(device, rank, size, compute, disk)

    def use_device(self) -> None:
        """CUDA's current device is per thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def use_expandable_segments() -> None:
    """Every forest has another size, which fragments the fixed segments of torch's default CUDA allocator."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def _agree_on_attempt(store: Store, rank: int, size: int) -> str:
    """A name that no earlier start has used.

    torchrun's store outlives a restart, so without such a name the ranks would connect to the addresses of the previous
    attempt. Its restart count cannot serve, because each node keeps its own.
    """
    own = secrets.token_hex(8)
    if rank:
        store.set(f"asking/{rank}", own)
        attempt = store.get(f"answer/{own}").decode()
        store.add(f"joined/{attempt}", 1)
        return attempt
    while store.add(f"joined/{own}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asking/{other}').decode()}", own)
        time.sleep(0.1)
    return own
