"""The piece of a tensor that this rank holds: where it lies in the whole, and how the pieces are joined.

Invariant: a piece's place comes from its DTensor's mesh and placements, never from the number of its rank. Under expert
parallelism, the ranks do not hold the experts in order.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..ranks import Ranks


class Box(NamedTuple):
    """Where a piece lies in its whole tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def of(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))]


def box(tensor: Tensor) -> Box:
    if not isinstance(tensor, DTensor):
        return Box((0,) * tensor.ndim, tuple(tensor.shape))
    (chunk,) = tensor.__create_chunk_list__()  # the hook by which torch.distributed.checkpoint places it
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def local(tensor: Tensor) -> Tensor:
    """This rank's piece, which shares the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def copies(tensor: Tensor, ranks: Ranks) -> int:
    """How many ranks hold the same piece."""
    if not isinstance(tensor, DTensor):
        return ranks.size
    sharded = [
        size for size, how in zip(tensor.device_mesh.shape, tensor.placements, strict=True) if not how.is_replicate()
    ]
    return ranks.size // math.prod(sharded)


@contextmanager
def joined(tensors: Mapping[str, Tensor], ranks: Ranks) -> Iterator[Iterator[tuple[str, Tensor]]]:
    """On rank 0, the whole tensors, one at a time. The other ranks get none, and send their pieces as rank 0 asks.

    The tensors are in host memory, and travel on the channel of the thread that writes. So the devices are free meanwhile.
    """
    wholes = _join(tensors, ranks)
    try:
        yield wholes
    finally:
        for _ in wholes:  # if rank 0 gives up, as on a full disk, the others are still waiting to send
            pass


def _join(tensors: Mapping[str, Tensor], ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    if ranks.size == 1:
        yield from tensors.items()
        return
    boxes_by_rank = ranks.disk.gather({name: box(tensor) for name, tensor in tensors.items()})
    for name in boxes_by_rank[0]:
        tensor = tensors[name]
        senders = {boxes[name]: rank for rank, boxes in enumerate(boxes_by_rank) if all(boxes[name].sizes)}
        if ranks.rank:
            if ranks.rank in senders.values():
                dist.send(local(tensor).contiguous(), 0, ranks.disk.group)
            continue
        whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        for place, sender in senders.items():
            piece = local(tensor)
            if sender:
                piece = torch.empty(place.sizes, dtype=tensor.dtype)
                dist.recv(piece, sender, ranks.disk.group)
            place.of(whole).copy_(piece)
        yield name, whole
