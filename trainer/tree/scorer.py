"""Scoring forests with a model, in the way that the self-check found to be exact."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from . import split
from .attention.paths import PathAttention
from .check import cannot_share, check_sharing, choose_method
from .context_parallel import ContextGroup
from .forest import Forest, Pair
from .forward import Method, decoder_of, device_of, run
from .head import Head, Masks, Scores
from .limits import Limits
from .shape import Ints

log = logging.getLogger(__name__)

ATTENTION_PARITY = 6
"""Attending to this many times the hidden size costs a token about as much as the rest of a layer."""

_verdicts: WeakKeyDictionary[nn.Module, dict[torch.device, tuple[Method, str]]] = WeakKeyDictionary()


def tree_logprobs(model: nn.Module, pairs: Iterable[Pair]) -> list[Tensor]:
    """The logprob of each completion token, given its prompt: one differentiable FP32 tensor for each pair.

    `model` is a transformers causal language model, with or without PEFT. `pairs` holds `(prompt_ids, completion_ids)`.
    Tokens that pairs share as a prefix are computed once; values and gradients are those of one forward for each pair.
    A model that cannot be run on a tree is run on one row per branch, with a warning in the log.

    Raises `ValueError` for ids that the model cannot score, and for a model that is not a causal decoder.
    """
    pairs = list(pairs)
    forest = Forest.from_pairs(pairs)
    scorer = Scorer(model)
    found: dict[str, Tensor] = {}
    for part in scorer.plan(forest)[0] or [forest]:
        logprobs = scorer.score(part).logprobs
        found.update(zip(part.keys, logprobs.split(part.lengths) if part.keys else (), strict=True))
    # Copies, because autograd refuses in-place changes to the views that `split` returns.
    return [found.get(str(index), logprobs[:0]).clone() for index in range(len(pairs))]


class Scorer:
    """Runs `model`, the outermost module, on forests. The first one made for a model checks it and logs the outcome."""

    def __init__(self, model: nn.Module, *, compile_head: bool = False) -> None:
        decoder = decoder_of(model)
        self._model = model
        self._config = decoder.config.get_text_config()
        self._limits = Limits.of(self._config)
        self.vocabulary = self._limits.vocabulary
        self.longest_call = self._limits.positions
        verdicts, device = _verdicts.setdefault(model, {}), device_of(model)
        self.on_cpu = device.type == "cpu"
        unchecked = device not in verdicts
        if unchecked:
            verdicts[device] = choose_method(model)
        method, reason = verdicts[device]
        self.method = replace(method, compile_head=compile_head)
        self.layout = "rows" if self.method.attention is None else "tree"
        self.reason = reason or "it agrees with a plain forward"
        if unchecked:
            how = "prefix trees" if self.layout == "tree" else "plain rows, one per branch,"
            how += "" if self.method.chunked else " with whole logits,"
            level = logging.WARNING if reason else logging.INFO
            log.log(level, "%s runs on %s because %s", type(decoder).__name__, how, self.reason)

    @property
    def context(self) -> ContextGroup:
        return self.method.context

    def share_among(self, context: ContextGroup) -> None:
        """From now on, the group's ranks run each forward together. Raises `ValueError` if this model cannot."""
        if context.size == 1:
            return
        if self.layout == "rows":
            raise cannot_share(f"it runs on plain rows, not on prefix trees ({self.reason})")
        check_sharing(self._model, self.method, context)
        self.method = replace(self.method, context=context)

    def plan(self, forest: Forest, max_tokens: int | None = None, ranks: int = 1) -> list[list[Forest]]:
        """For each rank, as many parts to score as for the others. Each entry is whole, in exactly one part.

        A part has at most `max_tokens` on a rank, unless it is a single branch. Ranks with too little work get empty
        parts. The ranks of a context group get the same parts.
        """
        if ranks < 1 or (max_tokens is not None and max_tokens < 1):
            raise ValueError(f"ranks and max_tokens must be at least 1, not {ranks} and {max_tokens}")
        self._limits.check(forest)  # here every rank sees the same forest, so none is left waiting for one that raised
        sharing = self.context.size
        groups = ranks // sharing
        parts = [
            part
            for alike in self._limits.separate(forest)
            for part in alike.parts(self._divide(alike, sharing * (max_tokens or math.inf), groups))
        ]
        parts += [forest.only([])] * (-len(parts) % groups)
        return [parts[rank // sharing :: groups] for rank in range(ranks)]

    def tokens(self, part: Forest) -> int:
        """The tokens that scoring the part computes, on all ranks together."""
        return part.tokens if self.layout == "tree" else len(part.shape.starts) * part.longest

    def size(self, part: Forest) -> int:
        """The part's memory on a rank, in tokens."""
        tokens = self.tokens(part)
        if self.layout == "tree" and not self.on_cpu and PathAttention.suits(part.shape):
            tokens += int(part.shape.shared.sum()) // 2  # a copied token holds up to half as much as a computed one
        return self.context.own_count(tokens)

    def score(self, part: Forest, masks: Masks | None = None) -> Scores:
        """One forward. The scores are flat, in the order of `part.keys`; even empty ones can be backpropagated.

        With `masks`, which are in that order too, they are those of the distribution over the allowed tokens.
        """
        self._limits.check(part)
        sources, targets, temperatures = part.sources(), part.targets(), _temperatures(part)
        # Episodes of a group often sample the same tokens, which need projecting only once.
        columns: list[NDArray[Any]] = [temperatures, targets, sources, *([masks.indices.numpy()] if masks else [])]
        order = np.lexsort(columns)
        is_new = np.ones(len(order), bool)
        is_new[1:] = np.any([np.diff(column[order]) != 0 for column in columns], axis=0)
        distinct, copies = order[is_new], np.empty_like(order)
        copies[order] = is_new.cumsum() - 1

        def finish(head: Head, hidden: Tensor, own: Ints) -> Tensor:
            rows = distinct[own]
            target, temperature = (torch.from_numpy(array[rows]).to(hidden.device) for array in (targets, temperatures))
            own_masks = replace(masks, indices=masks.indices[rows]) if masks else None
            return torch.stack(head.scores(hidden, target, temperature, own_masks), dim=-1)

        both = run(self._model, self.method, part, sources[distinct], finish)
        copy = torch.from_numpy(copies).to(both.device)
        return Scores(both[copy, 0], both.detach()[copy, 1])

    def map_logits(self, part: Forest, fn: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """One forward. Joins `fn(logits, rows)` over chunks of the sampled tokens, in the order of `score`.

        `rows` holds the chunk's indices in that order. The logits are FP32 and divided by the temperature.
        Backward calls `fn` again.
        """
        self._limits.check(part)

        def finish(head: Head, hidden: Tensor, own: Ints) -> Tensor:
            temperatures = torch.from_numpy(_temperatures(part)[own]).to(hidden.device)
            return head.map(hidden, temperatures, lambda logits, chunk: fn(logits, torch.from_numpy(own[chunk])))

        return run(self._model, self.method, part, part.sources(), finish)

    def _divide(self, forest: Forest, max_tokens: float, ranks: int) -> Sequence[Sequence[int]]:
        if self.layout == "rows":
            return split.padded_batches(forest.shape, max_tokens, ranks)
        if ranks == 1:
            runs = split.least_repeated(forest.shape, max_tokens)
            return split.with_free_cuts(forest.shape, runs) if self.on_cpu else runs
        return split.balanced(forest.shape, max_tokens, ranks, ATTENTION_PARITY * self._config.hidden_size)


def _temperatures(forest: Forest) -> NDArray[np.float32]:
    return np.repeat(np.array([entry.temperature for entry in forest.entries], np.float32), forest.lengths)
