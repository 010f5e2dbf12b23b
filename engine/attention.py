"""Attention for a batch that is packed into one row, over keys and values that lie in slots.

Each layer first writes the batch's keys and values and then reads, so a span may attend to slots that another span of
the same batch fills. That is how siblings that arrive together compute their common prefix once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "forgeway_slots"

# Rough costs on a CPU, in query-key products: of one more attention call, and of gathering one key.
_CALL_COST = 2000
_GATHER_COST = 6


@dataclass(frozen=True)
class Span:
    """The tokens at the end of `path` that this batch computes."""

    path: list[int]
    tokens: list[int]

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)


class Store:
    """Keys and values by layer, each (slots, heads, width). They take the shapes that the model first writes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: list[tuple[Tensor, Tensor]] = []

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self.layers):
            self.layers.append(
                (key.new_empty(self.capacity, *key.shape[1:]), value.new_empty(self.capacity, *value.shape[1:]))
            )
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


class _Block:
    """Neighbouring spans that attend in one call, to the union of their paths, under a mask."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        paths = [np.array(span.path) for span in spans]
        slots = np.unique(np.concatenate(paths))
        self.slots = torch.from_numpy(slots).to(device)
        self.size = sum(len(span.tokens) for span in spans)
        distances = []
        for span, path in zip(spans, paths, strict=True):
            positions = np.full(len(slots), len(path), dtype=np.int32)  # other spans' slots count as the future
            positions[slots.searchsorted(path)] = np.arange(len(path))
            distances.append(np.arange(span.start, len(path), dtype=np.int32)[:, None] - positions)
        self._distances = torch.from_numpy(np.concatenate(distances)).to(device)
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """What to add to the scores: (queries, slots)."""
        if window not in self._masks:
            hidden = self._distances < 0
            if window is not None:
                hidden |= self._distances >= window
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


class _Batch:
    def __init__(self, spans: Sequence[Span], store: Store, device: torch.device) -> None:
        self.store = store
        self.slots = torch.tensor([slot for span in spans for slot in span.path[span.start :]], device=device)
        self.blocks = [_Block(block, device) for block in _cut(spans)]
        self.layers = count()


_batch: ContextVar[_Batch] = ContextVar("batch")


@contextmanager
def packed(spans: Sequence[Span], store: Store, device: torch.device) -> Iterator[None]:
    """Wrap one forward pass over the tokens of `spans`. Spans with similar paths should be neighbours."""
    token = _batch.set(_Batch(spans, store, device))
    try:
        yield
    finally:
        _batch.reset(token)


def _cut(spans: Sequence[Span]) -> list[list[Span]]:
    """A span joins the block before it when that costs less than a call of its own."""
    blocks: list[list[Span]] = []
    slots: set[int] = set()
    queries = 0
    for span in spans:
        own, size = set(span.path), len(span.tokens)
        joining = len(own - slots) * (queries + size + _GATHER_COST) + len(slots) * size
        if not blocks or joining > _CALL_COST + len(own) * (size + _GATHER_COST):
            blocks.append([])
            slots, queries = set(), 0
        blocks[-1].append(span)
        slots |= own
        queries += size
    return blocks


def _window(*_: Any, local_size: int | None = None, **__: Any) -> int | None:
    """Stands in for the model's masks, so that each layer is handed the width of its sliding window instead."""
    return local_size


def _attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width), as transformers' layers expect."""
    batch = _batch.get()
    stored = batch.store.write(next(batch.layers), batch.slots, key[0].transpose(0, 1), value[0].transpose(0, 1))
    outputs = []
    for block, queries in zip(batch.blocks, query.split([block.size for block in batch.blocks], 2), strict=True):
        keys, values = (tensor.index_select(0, block.slots).transpose(0, 1)[None] for tensor in stored)
        mask = block.mask(attention_mask, query.dtype)
        if softcap is None and s_aux is None:
            outputs.append(scaled_dot_product_attention(queries, keys, values, mask, scale=scaling, enable_gqa=True))
        else:
            outputs.append(_attend_by_hand(queries, keys, values, mask, scaling, softcap, s_aux))
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


def _attend_by_hand(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """For what torch's fused kernel lacks: capped scores (Gemma 2) and attention sinks (gpt-oss)."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = (query @ key.mT).float() * (scaling or query.shape[-1] ** -0.5)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(-1, 1, 1).float())
    return (scores - total).exp().to(value.dtype) @ value


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _window)
