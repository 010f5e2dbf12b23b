"""Tree attention on CUDA: one fused FlexAttention call, which skips the blocks that lie across branches."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from .shape import Shape

BLOCK = 128
LEAST_HEAD_SIZE = 16
"""Triton's smallest matrix product."""


class FlexAttention:
    """The attention of one forest, for the layers with one window."""

    def __init__(self, shape: Shape, window: int | None, device: torch.device) -> None:
        self.mask = block_mask(shape, window, device)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, *, scale: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """From [1, heads, tokens, D] to the same."""
        tokens, size = v.shape[2:]
        # Whole blocks keep every forest, however small, on one compiled kernel.
        q, k, v = (_pad(tensor, self.mask.seq_lengths[0]) for tensor in (q, k, v))
        out, aux = _kernel()(
            q,
            k,
            v,
            score_mod=None if softcap is None else _capped(softcap),
            block_mask=self.mask,
            scale=scale,
            enable_gqa=True,
            return_aux=AuxRequest(lse=sinks is not None),
        )
        if sinks is not None:
            out = (out * torch.sigmoid(aux.lse - sinks.view(1, -1, 1)).unsqueeze(-1)).to(out.dtype)
        unpadded: Tensor = out[:, :, :tokens, :size]
        return unpadded


def block_mask(shape: Shape, window: int | None, device: torch.device) -> BlockMask:
    """Built from each block's extremes, so that no token-by-token mask ever exists."""
    tokens = len(shape.positions)
    blocks = max(2, -(-tokens // BLOCK))  # torch compiles a dimension of 1 apart
    padding = np.arange(tokens, blocks * BLOCK)  # each a tree of one token
    ends = torch.from_numpy(np.concatenate([shape.ends, padding + 1])).to(device, torch.int32)
    positions = torch.from_numpy(np.concatenate([shape.positions, 0 * padding])).to(device, torch.int32)

    def in_tree(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    def in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return in_tree(batch, head, query, key) & (positions[query] < expiries[key])

    first = torch.arange(blocks, device=device) * BLOCK
    queries, keys = first[:, None], first[None, :]
    least_end, most_end = ends.view(blocks, BLOCK).aminmax(dim=1)
    some = (keys <= queries) & (queries < most_end)
    every = (keys < queries) & (queries + BLOCK <= least_end)
    if window is not None:
        expiries = positions + window
        least, most = positions.view(blocks, BLOCK).aminmax(dim=1)
        some &= least[:, None] < most + window
        every &= most[:, None] < least + window
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every), *_listed(every), BLOCK_SIZE=BLOCK, mask_mod=in_tree if window is None else in_window
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are marked, and their indices first."""
    marks = blocks[None, None].to(torch.int32)
    return marks.sum(-1, dtype=torch.int32), marks.argsort(dim=-1, descending=True, stable=True).to(torch.int32)


def _pad(tensor: Tensor, tokens: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, max(0, LEAST_HEAD_SIZE - tensor.shape[3]), 0, tokens - tensor.shape[2]))


@cache
def _kernel() -> Callable[..., Any]:
    # Past its limit of variants, torch would run the attention unfused, in memory that grows with the square.
    options: dict[str, Any] = {"dynamic": True, "recompile_limit": 64}  # the latter is missing from torch's stubs
    return torch.compile(flex_attention, **options)


@cache
def _capped(cap: float) -> Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]:
    return lambda score, batch, head, query, key: cap * torch.tanh(score / cap)
