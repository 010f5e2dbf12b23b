"""The output head, in FP32, at loss positions only and a chunk at a time, so that whole logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .kernels import at_least_fp32
from .swap import Unsupported

CPU_CHUNK = 256
GPU_CHUNK = 2048
"""Positions whose logits exist at once: the fewest that keep the matrix products efficient."""

_TINY, _HUGE = 2.0**-20, 2.0**40


class Scores(NamedTuple):
    """A value for each sampled token, at its call's temperature."""

    logprobs: Tensor
    entropies: Tensor
    """Detached."""


def probe_logits(width: int, device: torch.device) -> Tensor:
    """Stand-in logits, from which `Head.fitted` reads what the model's forward does after its head."""
    logits = torch.linspace(-20, 20, width, device=device, dtype=torch.float32)
    logits[0], logits[1] = _TINY, _HUGE
    return logits.view(1, 1, width)


@dataclass(frozen=True)
class Head:
    """Logits are `scale * module(hidden)`, softly capped at `cap`."""

    module: nn.Module
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def fitted(cls, module: nn.Module, width: int, returned: Tensor) -> "Head":
        """Each family names its scale and cap differently, so they are measured on `probe_logits`, not looked up."""
        probe = probe_logits(width, returned.device)
        if returned.shape == probe.shape:
            low, high = returned[0, 0, :2].tolist()
            head = cls(module, low / _TINY, high if high < low / _TINY * _HUGE / 2 else None)
            if low > 0 and torch.allclose(head._finish(probe), returned.float(), rtol=1e-5, atol=1e-5):
                return head
        raise Unsupported("it does more to its logits than scale and cap them")

    def scores(self, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Scores:
        if self._linear is not None and self._linear[1] is None and self.cap is None:
            weight = self._linear[0]
            scaled = hidden.to(weight.dtype) * (self.scale / temperatures[:, None])
            with torch.autocast(hidden.device.type, enabled=False):
                return Scores(*_LinearScores.apply(scaled, weight, targets))  # type: ignore[no-untyped-call]

        def score(logits: Tensor, rows: slice) -> Tensor:
            logprobs = logits.log_softmax(-1)
            entropies = torch.special.entr(logprobs.detach().exp()).sum(-1, keepdim=True)
            return torch.cat([logprobs.gather(-1, targets[rows, None]), entropies], dim=-1)

        both = self.map(hidden, temperatures, score)
        return Scores(both[:, 0], both[:, 1].detach())

    def map(self, hidden: Tensor, temperatures: Tensor, fn: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Concatenate `fn(logits, rows)` over chunks of rows, each of which backward computes again."""

        def run(piece: Tensor, rows: slice) -> Tensor:
            if self._linear is None:
                logits = self.module(piece)
            else:
                with torch.autocast(piece.device.type, enabled=False):
                    logits = nn.functional.linear(piece.to(self._linear[0].dtype), *self._linear)
            return fn(self._finish(logits.to(at_least_fp32(logits.dtype))) / temperatures[rows, None], rows)

        chunks = _chunks(hidden)
        pieces = hidden.split([rows.stop - rows.start for rows in chunks])
        return torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in zip(pieces, chunks, strict=True)])

    @cached_property
    def _linear(self) -> tuple[Tensor, Tensor | None] | None:
        """The FP32 weight and bias. None for a head that must be called: adapted, quantized or hooked."""
        module = self.module
        if type(module) is not nn.Linear or "forward" in vars(module) or module._forward_hooks:
            return None
        dtype = at_least_fp32(module.weight.dtype)
        return module.weight.to(dtype), None if module.bias is None else module.bias.to(dtype)

    def _finish(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


class _LinearScores(torch.autograd.Function):
    """The usual head, without autograd's copies of each chunk.

    A logprob depends on one hidden state alone. So under a frozen weight its gradient, which is no larger than that
    state, is taken while the chunk is at hand, and nothing is computed twice.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, entropies = hidden.new_empty(len(hidden)), hidden.new_empty(len(hidden))
        frozen = ctx.needs_input_grad[0] and not ctx.needs_input_grad[1]
        slopes = torch.empty_like(hidden) if frozen else None
        chunks = _chunks(hidden)
        buffers = hidden.new_empty(2, chunks[0].stop, len(weight))
        for rows in chunks:
            logits, probs = buffers[:, : rows.stop - rows.start]
            torch.mm(hidden[rows], weight.T, out=logits)
            logits -= logits.amax(-1, keepdim=True)
            totals = torch.exp(logits, out=probs).sum(-1)
            logprobs[rows] = logits.gather(-1, targets[rows, None])[:, 0] - totals.log()
            entropies[rows] = totals.log() - logits.mul_(probs).sum(-1) / totals
            if slopes is not None:
                probs.scatter_add_(-1, targets[rows, None], -totals[:, None])
                slopes[rows] = (probs @ weight) / -totals[:, None]
        ctx.save_for_backward(*([slopes] if frozen else [hidden, weight, targets]))
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not ctx.needs_input_grad[1]:
            return ctx.saved_tensors[0] * d_logprobs[:, None], None, None
        hidden, weight, targets = ctx.saved_tensors
        d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight)
        chunks = _chunks(hidden)
        buffer = hidden.new_empty(chunks[0].stop, len(weight))
        for rows in chunks:
            probs = torch.mm(hidden[rows], weight.T, out=buffer[: rows.stop - rows.start])
            totals = probs.sub_(probs.amax(-1, keepdim=True)).exp_().sum(-1, keepdim=True)
            probs.scatter_add_(-1, targets[rows, None], -totals)
            factors = -d_logprobs[rows, None] / totals
            d_hidden[rows] = (probs @ weight) * factors
            d_weight.addmm_(probs.T, hidden[rows] * factors)
        return d_hidden, d_weight, None


def _chunks(hidden: Tensor) -> list[slice]:
    """At least one, so that a rank with nothing to train has the same graph as the others."""
    size = CPU_CHUNK if hidden.device.type == "cpu" else GPU_CHUNK
    return [slice(start, min(start + size, len(hidden))) for start in range(0, max(len(hidden), 1), size)]
