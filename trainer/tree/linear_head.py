"""The fast path for the usual output head, which is one matrix.

Logits are FP32 on every path. A product of two bfloat16 numbers is exact in FP32, so tensor cores that accumulate in
FP32 give the logits that upcasting first would give. vLLM's `head_dtype=float32` does the same.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .attention.kernels import at_least_fp32
from .fast_paths import canonical, compiled, passes_check, random_tensors, tolerance_for

CPU_CHUNK = 256
GPU_CHUNK = 2048
"""Positions whose logits exist at once: the fewest that keep the matrix products efficient."""
FORBIDDEN_LOGIT = -1e9
"""Of a token that could not be sampled. It is finite, so that entropies and gradients are too."""

Forbidden = Callable[[slice, Tensor], Tensor | None]
"""From a chunk's rows and their logits to a mask of the tokens that could not be sampled, if there are any."""


@dataclass(frozen=True)
class LinearHead:
    """Logits are `scale * hidden @ weight.T`, softly capped at `cap`."""

    dtype: torch.dtype
    """Of the inputs to the matrix products."""
    scale: float
    cap: float | None
    compile: bool

    def scores(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, temperatures: Tensor, forbidden: Forbidden | None = None
    ) -> tuple[Tensor, Tensor]:
        """The targets' logprobs, and the detached entropies."""
        inputs = (hidden.to(self.dtype), weight.to(self.dtype), targets, temperatures, forbidden)
        with torch.autocast(hidden.device.type, enabled=False):
            return _Scores.apply(self, torch.is_grad_enabled(), *inputs)  # type: ignore[no-untyped-call, no-any-return]

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Before the scale and the cap."""
        with torch.autocast(hidden.device.type, enabled=False):
            return _Logits.apply(hidden.to(self.dtype), weight)  # type: ignore[no-untyped-call, no-any-return]

    def _score_chunk(
        self,
        rows: slice,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperatures: Tensor,
        forbidden: Forbidden | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        products = _product(hidden[rows].detach(), weight.detach().T)
        mask = forbidden(rows, products) if forbidden else None
        # With a mask it would need another graph, which no check has seen.
        softmax = compiled(_softmax_on_a_copy) if self.compile and len(products) > 1 and mask is None else _softmax
        targets, temperatures = canonical(targets[rows]), canonical(temperatures[rows])
        return softmax(products, targets, temperatures, mask, self.scale, self.cap, self.dtype)


@cache
def fastest(
    vocabulary: int, dtype: torch.dtype, device: torch.device, scale: float, cap: float | None, *, compile: bool
) -> LinearHead | None:
    """The fastest head that passes its check, for a weight of this type. None if none does."""
    options = {}
    if compile:
        options["the compiled output head"] = LinearHead(dtype, scale, cap, compile=True)
    if dtype.itemsize < 4:
        options["the output head on tensor cores"] = LinearHead(dtype, scale, cap, compile=False)
    options["the fused output head"] = LinearHead(at_least_fp32(dtype), scale, cap, compile=False)
    return next((head for name, head in options.items() if _agrees_with_plain(name, head, vocabulary, device)), None)


def chunks(hidden: Tensor) -> list[slice]:
    """At least one, so that a rank with nothing to train has the same graph as the others."""
    size = CPU_CHUNK if hidden.device.type == "cpu" else GPU_CHUNK
    return [slice(start, min(start + size, len(hidden))) for start in range(0, max(len(hidden), 1), size)]


def _softmax(
    products: Tensor,
    targets: Tensor,
    temperatures: Tensor,
    forbidden: Tensor | None,
    scale: float,
    cap: float | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' logprobs, the entropies, and each logprob's gradient for its row of `products`, as `dtype`.

    It overwrites `products`, since on a CPU fresh memory of that size costs more than the arithmetic.
    """
    slopes = scale / temperatures[:, None]
    if cap is None:
        logits = products.mul_(slopes)
    else:
        capped = products.mul_(scale / cap).tanh_()
        slopes = slopes * (1 - capped * capped)
        logits = capped.mul_(cap / temperatures[:, None])
    if forbidden is not None:
        logits.masked_fill_(forbidden, FORBIDDEN_LOGIT)
    logits -= logits.amax(-1, keepdim=True)
    weights = logits.exp()
    totals = weights.sum(-1, keepdim=True)
    logprobs = logits.gather(-1, targets[:, None]) - totals.log()
    entropies = totals.log() - logits.mul_(weights).sum(-1, keepdim=True) / totals
    if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, and a scatter does not
        weights -= totals * (torch.arange(weights.shape[1], device=weights.device) == targets[:, None])
    else:
        weights.scatter_add_(-1, targets[:, None], -totals)
    return logprobs[:, 0], entropies[:, 0], weights.mul_(slopes / -totals).to(dtype)


def _softmax_on_a_copy(products: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For the compiler, which never makes the copy, but would write a changed input back to memory."""
    return _softmax(products.clone(), *rest)


class _Scores(torch.autograd.Function):
    """Saves no logits for backward.

    A logprob depends on one hidden state alone. So under a frozen weight its gradient, which is no larger than that
    state, is taken while the chunk is at hand, and nothing is computed twice. A trained weight needs the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        head: LinearHead,
        training: bool,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperatures: Tensor,
        forbidden: Forbidden | None,
    ) -> tuple[Tensor, Tensor]:
        frozen = training and ctx.needs_input_grad[2] and not ctx.needs_input_grad[3]
        logprobs, entropies = (hidden.new_empty(len(hidden), dtype=at_least_fp32(hidden.dtype)) for _ in range(2))
        slopes = torch.empty_like(hidden, dtype=logprobs.dtype) if frozen else None
        for rows in chunks(hidden):
            logprobs[rows], entropies[rows], d_logits = head._score_chunk(
                rows, hidden, weight, targets, temperatures, forbidden
            )
            if slopes is not None:
                slopes[rows] = _product(d_logits, weight)
        ctx.head, ctx.forbidden = head, forbidden
        ctx.save_for_backward(*([slopes] if frozen else [hidden, weight, targets, temperatures]))
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.needs_input_grad[3]:
            return None, None, ctx.saved_tensors[0] * d_logprobs[:, None], None, None, None, None
        hidden, weight, targets, temperatures = ctx.saved_tensors
        d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=d_logprobs.dtype)
        for rows in chunks(hidden):
            _, _, d_logits = ctx.head._score_chunk(rows, hidden, weight, targets, temperatures, ctx.forbidden)
            d_hidden[rows] = _product(d_logits, weight) * d_logprobs[rows, None]
            d_weight += _product(d_logits.T, (hidden[rows] * d_logprobs[rows, None]).to(hidden.dtype))
        return None, None, d_hidden, d_weight, None, None, None


class _Logits(torch.autograd.Function):
    """`_product`, for which torch has no gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return _product(hidden, weight.T)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        d_logits = d_logits.to(hidden.dtype)
        return _product(d_logits, weight), _product(d_logits.T, hidden) if ctx.needs_input_grad[1] else None


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, not rounded below FP32."""
    dtype = at_least_fp32(left.dtype)
    if left.is_cuda and left.dtype != dtype and left.numel():
        return torch.mm(left, right, out_dtype=dtype)  # torch has no CPU kernel for this
    return left.to(dtype) @ right.to(dtype)


def _agrees_with_plain(name: str, head: LinearHead, vocabulary: int, device: torch.device) -> bool:
    """On the real vocabulary, and on a GPU with many rows, since kernels are tuned for the first sizes they see."""
    rows, width = 16 if device.type == "cpu" else 512, 16
    hidden, weight = random_tensors((rows, width), (vocabulary, width), dtype=head.dtype, device=device)
    with torch.inference_mode(False):
        targets = torch.arange(rows, device=device) * 97 % vocabulary
        temperatures = torch.linspace(0.5, 1.5, rows, dtype=torch.float32, device=device)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        logits = hidden.float() @ weight.float().T * head.scale
        if head.cap is not None:
            logits = torch.tanh(logits / head.cap) * head.cap
        return (logits / temperatures[:, None]).log_softmax(-1).gather(-1, targets[:, None])[:, 0]

    def fast(hidden: Tensor, weight: Tensor) -> Tensor:
        return head.scores(hidden, weight, targets, temperatures)[0]

    def trained_and_frozen(score: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda hidden, weight: torch.cat([score(hidden, weight), score(hidden, weight.detach())])

    inputs, tolerance = [hidden, weight / 2], tolerance_for(head.dtype, device)
    with torch.autocast(device.type, enabled=False):
        return passes_check(name, trained_and_frozen(fast), trained_and_frozen(plain), inputs, tolerance=tolerance)
