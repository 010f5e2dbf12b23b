"""Context parallelism: the ranks of a group share one forest's tokens, and trade them for heads around attention.

Outside attention, a rank holds every n-th token of the forest. Inside, it holds all the tokens of some heads, so every
backend runs unchanged. This is the all-to-all method of DeepSpeed-Ulysses.

Invariants:
- The ranks of a group run the same forest, on rows of the same length, and so make the same collectives.
- Padding never reaches an attention backend or the output head, so it has no gradient.
- Each rank backpropagates only its own tokens' scores. The sum of the ranks' gradients is the forest's.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from forgeway.errors import ForgewayError

from .shape import Ints


@dataclass(frozen=True)
class ContextGroup:
    """By default it is one rank, which holds the whole forest and exchanges nothing."""

    size: int = 1
    rank: int = 0
    group: Any = None

    @classmethod
    def join(cls, size: int, ranks: int) -> "ContextGroup":
        """This rank's group of `size` consecutive ranks. All `ranks` must call it together."""
        if ranks % size:
            raise ForgewayError(
                f"train.context_parallel is {size}, which does not divide the number of ranks, {ranks}; lower it, or "
                f"start a multiple of {size} ranks, as with `torchrun --nproc-per-node {size} -m forgeway.trainer`"
            )
        if size == 1:
            return cls()
        return cls(size, dist.get_rank() % size, _process_group(dist.group.WORLD, size))

    def own_count(self, tokens: int) -> int:
        """The most of a forest's tokens that any rank holds."""
        return math.ceil(tokens / self.size)

    def own_row(self, values: NDArray[Any], padding: int) -> NDArray[Any]:
        """This rank's part of an array that has a value for each of the forest's tokens.

        Taking every n-th token spreads the sampled ones, and so the output head's work, evenly over the ranks.
        A shared row always ends in padding, so that it is never empty and can carry the forest's highest position.
        """
        if self.size == 1:
            return values
        own = values[self.rank :: self.size]
        missing = self.own_count(len(values)) + 1 - len(own)
        return np.concatenate([own, np.full((missing, *values.shape[1:]), padding, values.dtype)])

    def locate(self, tokens: Ints) -> tuple[Ints, Ints]:
        """The indices of those `tokens` that this rank holds, and where each stands in its row."""
        own = np.flatnonzero(tokens % self.size == self.rank)
        return own, tokens[own] // self.size

    def gather(self, values: Tensor, own: Ints, total: int) -> Tensor:
        """All `total` rows, on every rank, of which this rank's `values` are those at the indices `own`."""
        if self.size == 1:
            return values
        indices = torch.from_numpy(own).to(values.device)
        gathered: Tensor = _Gather.apply(values, indices, total, self.group)  # type: ignore[no-untyped-call]
        return gathered

    def to_heads(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tokens: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """From [1, all heads, own row, size] to [1, own heads, the forest's `tokens`, size]."""
        if self.size == 1:
            return q, k, v, sinks
        # Where the queries of a key's head fall to several ranks, each of them needs a copy of it.
        copies = self.size // math.gcd(self.size, k.shape[1])
        if copies > 1:
            k, v = (tensor.repeat_interleave(copies, dim=1) for tensor in (k, v))
        q, k, v = (self._own_heads(tensor, tokens) for tensor in (q, k, v))
        return q, k, v, None if sinks is None else sinks.flatten().chunk(self.size)[self.rank]

    def to_tokens(self, out: Tensor) -> Tensor:
        """From [1, the forest's tokens, own heads, size] to [1, own row, all heads, size]."""
        if self.size == 1:
            return out
        whole_rounds = _with_zero_tokens(out.squeeze(0), -out.shape[1] % self.size)
        for_each_rank = whole_rounds.unflatten(0, (-1, self.size)).transpose(0, 1)
        own_tokens = self._exchange(for_each_rank).transpose(0, 1).flatten(1, 2)
        return _with_zero_tokens(own_tokens, 1)[None]

    def _own_heads(self, tensor: Tensor, tokens: int) -> Tensor:
        for_each_rank = tensor.squeeze(0)[:, :-1].unflatten(0, (self.size, -1)).transpose(1, 2)
        in_forest_order = self._exchange(for_each_rank).transpose(0, 1).flatten(0, 1)
        return in_forest_order[None, :tokens].transpose(1, 2)

    def _exchange(self, blocks: Tensor) -> Tensor:
        """`blocks[i]` goes to rank i, and the result's block i comes from it. Each is [tokens, heads, size]."""
        received: Tensor = _AllToAll.apply(blocks, self.group)  # type: ignore[no-untyped-call]
        return received


@cache
def _process_group(_world: object, size: int) -> Any:
    """One for all of a trainer's models, since each new group takes buffers on the GPU and is never freed."""
    return dist.new_subgroups(size)[0]


def _with_zero_tokens(tensor: Tensor, count: int) -> Tensor:
    """Append to a tensor of [tokens, heads, size]."""
    return pad(tensor, (0, 0, 0, 0, 0, count))


class _AllToAll(torch.autograd.Function):
    """Torch's own returns a tensor subclass that waits lazily, whose memory the saved-tensor hooks cannot read."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, group: Any) -> Tensor:
        ctx.group = group
        received = blocks.new_empty(blocks.shape)
        dist.all_to_all_single(received, blocks.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]


class _Gather(torch.autograd.Function):
    """Every rank computes the same loss from the result, so backward needs no collective."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, total: int, group: Any) -> Tensor:
        ctx.indices = indices
        gathered = values.new_zeros(total, *values.shape[1:]).index_copy_(0, indices, values)
        dist.all_reduce(gathered, group=group)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient.index_select(0, ctx.indices), None, None, None
