"""A tile's attention from oneDNN's matrix products. The fused kernel's come from MKL, at half the speed on AMD."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from .kernels import Gradients, agrees_with_plain

KEYS = 1024
ROWS = 384
"""Scores are computed in blocks of this size, which stay in cache. A row is one head of one query."""
LEAST_KEYS = 384
"""A shorter segment does not repay the copying of its queries and the set-up of its products."""
LEAST_HEAD_SIZE = 32
"""With smaller heads the products are not what takes the time."""

_LOG2_E = math.log2(math.e)  # exp2 is four times as fast as exp


@dataclass(frozen=True)
class OneDnnKernel:
    """For FP32 and the causal mask only."""

    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> tuple[Tensor, Tensor]:
        assert visible is None
        out, lse = torch.empty_like(q), q.new_empty(*q.shape[:3], 1)
        for head, (keys, values) in enumerate(zip(k[0] * (self.scale * _LOG2_E), v[0].contiguous(), strict=True)):
            keys = keys.contiguous()
            for block in _blocks(head, q, k):
                scores = _product(block.read(q), keys[: block.keys])
                block.hide(scores)
                top = scores.amax(-1, keepdim=True)
                totals = scores.sub_(top).exp2_().sum(-1, keepdim=True)
                block.write(out, _product(scores, values[: block.keys].T).div_(totals))
                block.write(lse, totals.log2_().add_(top))
        return out, lse.squeeze(-1) / _LOG2_E

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, visible: Tensor | None
    ) -> Gradients:
        assert visible is None
        d_q, d_k, d_v = torch.empty_like(q), k.new_zeros(k.shape), v.new_zeros(v.shape)
        shifts = lse.unsqueeze(-1) * -_LOG2_E
        for head, (keys, values) in enumerate(zip(k[0] * (self.scale * _LOG2_E), v[0].contiguous(), strict=True)):
            keys = keys.contiguous()
            keys_across = (k[0, head].T * self.scale).contiguous()
            for block in _blocks(head, q, k):
                # Scores are [keys, rows] here, so that what each row subtracts is the product's bias.
                queries, d_rows = block.read(q), block.read(d_out)
                weights = _product(keys[: block.keys], queries, block.read(shifts).view(-1))
                block.hide(weights.T)
                weights.exp2_()
                means = (d_rows * block.read(out)).sum(-1).neg_()
                d_scores = _product(values[: block.keys], d_rows, means).mul_(weights)
                d_v[0, head, : block.keys] += _product(weights, d_rows.T)
                d_k[0, head, : block.keys].add_(_product(d_scores, queries.T), alpha=self.scale)
                block.write(d_q, _product(keys_across[:, : block.keys].contiguous(), d_scores.T).T)
        return d_q, d_k, d_v


@cache
def onednn_is_faster() -> bool:
    """By the processor's make and not by a timing, so that a rerun rounds in the same way."""
    on_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return on_amd and torch.backends.mkl.is_available() and agrees_with_plain(OneDnnKernel)


@dataclass(frozen=True)
class _Block:
    """Some queries of the heads that share a key head, and how many keys they reach."""

    heads: slice
    queries: slice
    keys: int

    def read(self, tensor: Tensor) -> Tensor:
        return tensor[0, self.heads, self.queries].flatten(0, 1).contiguous()

    def write(self, tensor: Tensor, rows: Tensor) -> None:
        target = tensor[0, self.heads, self.queries]
        target.copy_(rows.view_as(target))

    def hide(self, scores: Tensor) -> None:
        if self.queries.start < self.keys:
            corner = scores[:, self.queries.start :].unflatten(0, (self.heads.stop - self.heads.start, -1))
            corner.masked_fill_(corner.new_ones(corner.shape[1:], dtype=torch.bool).triu_(1), -torch.inf)


def _blocks(key_head: int, q: Tensor, k: Tensor) -> Iterator[_Block]:
    group = q.shape[1] // k.shape[1]
    step = max(1, ROWS // group)
    for start in range(0, q.shape[2], step):
        heads = slice(key_head * group, (key_head + 1) * group)
        yield _Block(heads, slice(start, start + step), min(start + step, k.shape[2]))


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
    return product
