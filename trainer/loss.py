"""The built-in losses. Each is a function from `Tokens` to each token's loss.

Invariant: a token's loss depends on that token alone. So any split of a batch gives the same gradient.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_LARGEST_LOG_RATIO = 20.0
"""PPO's ratio is unbounded where the advantage is negative, and an infinite one would make the gradient NaN."""


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of one micro-batch. Each tensor is flat, with an entry for each token."""

    logprobs: Tensor
    """Under the weights that are trained, at the call's temperature. No other field carries a gradient."""
    sampled_logprobs: Tensor
    """What the engine reported when it sampled the token."""
    advantages: Tensor
    """In float64, so that an advantage and its token's share of the batch are multiplied before they are rounded."""
    entropies: Tensor
    """Of the policy's whole distribution at the token's position."""
    reference_logprobs: Tensor | None = None
    """Under the reference model, at the call's temperature. None if the settings ask for no reference."""

    @property
    def log_ratios(self) -> Tensor:
        """`log(π / π_sampled)`, without a gradient."""
        return self.logprobs.detach() - self.sampled_logprobs


def cispo(tokens: Tokens, max_is_weight: float) -> Tensor:
    """`−A · stopgrad(min(π / π_sampled, max_is_weight)) · log π`."""
    importance_weights = tokens.log_ratios.clamp(max=math.log(max_is_weight)).exp()
    return -tokens.advantages * (importance_weights * tokens.logprobs)


def ppo(tokens: Tokens, clip_low: float, clip_high: float) -> Tensor:
    """`−min(r · A, clip(r, 1 − clip_low, 1 + clip_high) · A)`, where `r = π / π_sampled`."""
    ratios = (tokens.logprobs - tokens.sampled_logprobs).clamp(max=_LARGEST_LOG_RATIO).exp()
    clipped = ratios.clamp(1 - clip_low, 1 + clip_high)
    return -torch.minimum(ratios * tokens.advantages, clipped * tokens.advantages)


def reference_kl(tokens: Tokens, max_is_weight: float) -> Tensor:
    """`w · (q − 1 − log q)`, where `q = π_ref / π` and `w` is the capped importance weight.

    The gradient flows through `w` too. That makes it `w · log(π / π_ref) · ∇log π`, the gradient of KL(π ‖ π_ref).
    """
    assert tokens.reference_logprobs is not None
    logprobs = tokens.logprobs.double()
    log_weights = tokens.log_ratios.clamp(max=math.log(max_is_weight)) + (logprobs - logprobs.detach())
    log_q = tokens.reference_logprobs - logprobs
    # `q` alone could overflow for a token that the policy has given up on, but `w · q` does not.
    return (log_weights + log_q).exp() - log_weights.exp() * (1 + log_q)


def outside_trust_region(tokens: Tokens, radius: float) -> Tensor:
    """Whether each token's probability has moved by more than `radius` in the direction of its advantage."""
    moved = tokens.logprobs.detach().exp() - tokens.sampled_logprobs.exp()
    return moved * tokens.advantages.sign() > radius
