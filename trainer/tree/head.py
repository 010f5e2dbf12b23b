"""The output head: FP32 logits, at loss positions only and a chunk at a time, so that whole logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import linear_head
from .attention.kernels import at_least_fp32
from .linear_head import FORBIDDEN_LOGIT, LinearHead
from .patching import Unsupported

_TINY, _HUGE = 2.0**-20, 2.0**40
UNMASKED = -1


class Scores(NamedTuple):
    """A value for each sampled token, at its call's temperature."""

    logprobs: Tensor
    entropies: Tensor
    """Detached."""


@dataclass(frozen=True)
class Masks:
    """Which tokens could be sampled at each position. They stay on the host, and a chunk's are unpacked when needed."""

    allowed: Tensor
    """Each distinct mask, as bytes with a bit for each id, the lowest bit first. Ids past its end are forbidden."""
    indices: Tensor
    """For each position, its row of `allowed`, or `UNMASKED`."""

    def forbidden(self, rows: slice | Tensor, logits: Tensor) -> Tensor | None:
        """A mask for the `logits` of these positions. None if every token was allowed at all of them."""
        indices = self.indices[rows]
        is_masked = indices != UNMASKED
        if not is_masked.any():
            return None
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
        forbidden = (self.allowed[indices].to(logits.device)[:, :, None] & bits).flatten(1) == 0
        forbidden = nn.functional.pad(forbidden, (0, logits.shape[1] - forbidden.shape[1]), value=True)
        return forbidden & is_masked.to(logits.device)[:, None]


def masked(logits: Tensor, masks: Masks | None, rows: slice | Tensor) -> Tensor:
    """The logits of these positions, as the engine sampled from them."""
    forbidden = masks.forbidden(rows, logits) if masks else None
    return logits if forbidden is None else logits.masked_fill(forbidden, FORBIDDEN_LOGIT)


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
    compile: bool = False

    @classmethod
    def fitted(cls, module: nn.Module, width: int, returned: Tensor, *, compile: bool = False) -> "Head":
        """Each family names its scale and cap differently, so they are measured on `probe_logits`, not looked up."""
        probe = probe_logits(width, returned.device)
        if returned.shape == probe.shape:
            low, high = returned[0, 0, :2].tolist()
            head = cls(module, low / _TINY, high if high < low / _TINY * _HUGE / 2 else None, compile)
            if low > 0 and torch.allclose(head._finish(probe), returned.float(), rtol=1e-5, atol=1e-5):
                return head
        raise Unsupported("it does more to its logits than scale and cap them")

    def scores(self, hidden: Tensor, targets: Tensor, temperatures: Tensor, masks: Masks | None = None) -> Scores:
        if self._linear is not None and self.module.bias is None:
            head, weight = self._linear
            return Scores(*head.scores(hidden, weight, targets, temperatures, masks.forbidden if masks else None))

        def score(logits: Tensor, rows: slice) -> Tensor:
            logprobs = masked(logits, masks, rows).log_softmax(-1)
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
                head, weight = self._linear
                logits = head.logits(piece, weight)
                if isinstance(self.module.bias, Tensor):
                    logits = logits + self.module.bias
            return fn(self._finish(logits.to(at_least_fp32(logits.dtype))) / temperatures[rows, None], rows)

        chunks = linear_head.chunks(hidden)
        pieces = hidden.split([rows.stop - rows.start for rows in chunks])
        return torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in zip(pieces, chunks, strict=True)])

    @cached_property
    def _linear(self) -> tuple[LinearHead, Tensor] | None:
        """How to compute with the weight, and the weight. None for a head that must be called: adapted or hooked."""
        module = self.module
        if type(module) is not nn.Linear or "forward" in vars(module) or module._forward_hooks:
            return None
        weight: Tensor = module.weight
        if torch.is_autocast_enabled(weight.device.type):  # an engine is given the rounded weight too
            dtype = torch.get_autocast_dtype(weight.device.type)
        else:
            dtype = weight.dtype
        head = linear_head.fastest(len(weight), dtype, weight.device, self.scale, self.cap, compile=self.compile)
        return None if head is None else (head, weight.to(head.dtype))

    def _finish(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale
