"""What a step minimizes: the configured loss of each token, weighted by the token's share of the batch.

Each token's share is fixed before the batch is split. So the parts of any split into micro-batches and ranks add up to
the same loss, the same metrics and the same gradient.
A call with a token that its JSON schema forbids is part of none of them: it was sampled from some other distribution.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from forgeway.settings import TrainSettings
from forgeway.up.imports import FunctionFailed, describe_raised, load_function

from ..loss import Tokens, cispo, outside_trust_region, ppo, reference_kl
from ..model.token_budget import is_out_of_memory
from ..tree import Forest, Scores
from .batch import Logprobs, StepFailed, TrainBatch
from .schemas import keeps_to_schema

log = logging.getLogger(__name__)

_OFF_SCHEMA = "off_schema_tokens"
_TOKEN_MEANS = {"entropy", "logprob_diff", "mismatch_kl", "clip_fraction", "trust_region_fraction", "reference_kl"}


class Share(NamedTuple):
    """One micro-batch's part of the step."""

    d_logprobs: Tensor
    """The gradient of the batch's loss for each of the micro-batch's logprobs."""
    metrics: dict[str, Tensor]
    """They stay on the device: reading one would make the host wait before it can queue the backward."""


class Objective:
    def __init__(self, train: TrainSettings) -> None:
        self._train = train
        self._loss = _configured_loss(train)

    def share(self, batch: TrainBatch, part: Forest, scores: Scores) -> Share:
        is_kept = keeps_to_schema(part, scores.logprobs)
        if all(is_kept):
            return self._share(batch, part, scores)
        rows = torch.from_numpy(np.repeat(is_kept, part.lengths)).to(scores.logprobs.device)
        kept_part = replace(part, entries=tuple(compress(part.entries, is_kept)))
        kept = self._share(batch, kept_part, Scores(scores.logprobs[rows], scores.entropies[rows]))
        d_logprobs = torch.zeros_like(scores.logprobs).masked_scatter(rows, kept.d_logprobs)
        return Share(d_logprobs, kept.metrics | {_OFF_SCHEMA: (~rows).sum()})

    def _share(self, batch: TrainBatch, part: Forest, scores: Scores) -> Share:
        device = scores.logprobs.device
        if not len(scores.logprobs):  # a rank with too little work
            return Share(torch.zeros_like(scores.logprobs), {})
        scales = _repeated(batch.scales, part, device)
        by_token = {"entropy": scores.entropies}
        with torch.enable_grad():
            logprobs = scores.logprobs.detach().requires_grad_()
            if batch.sampled is None:
                losses = -logprobs
            else:
                tokens = Tokens(
                    logprobs=logprobs,
                    sampled_logprobs=_joined(batch.sampled, part, device),
                    advantages=_repeated(batch.advantages, part, device),
                    entropies=scores.entropies,
                    reference_logprobs=None if batch.reference is None else _joined(batch.reference, part, device),
                )
                losses, own_metrics = self._token_losses(tokens)
                by_token |= own_metrics
            loss = (scales * losses).sum()
            if not loss.requires_grad:
                raise FunctionFailed("train.loss", self._train.loss, "returned a loss with no gradient for `logprobs`")
            (d_logprobs,) = torch.autograd.grad(loss, logprobs)
        count = sum(batch.forest.lengths)
        means = {name: values.double().sum() / count for name, values in by_token.items()}
        return Share(d_logprobs, {"loss": loss.detach()} | means)

    def _token_losses(self, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and its value of each metric that is a mean over tokens."""
        log_ratios = tokens.log_ratios.double()
        metrics = {
            "logprob_diff": log_ratios.abs(),
            "mismatch_kl": log_ratios.expm1() - log_ratios,
            "clip_fraction": self._is_clipped(tokens),
        }
        losses = self._loss(tokens)
        if self._train.trust_region is not None:
            metrics["trust_region_fraction"] = dropped = outside_trust_region(tokens, self._train.trust_region)
            losses = losses.masked_fill(dropped, 0)
        if tokens.reference_logprobs is not None:
            divergences = reference_kl(tokens, self._train.max_is_weight)
            metrics["reference_kl"] = divergences.detach()
            if self._train.kl_weight:
                losses = losses + self._train.kl_weight * divergences
        return losses, metrics

    def _is_clipped(self, tokens: Tokens) -> Tensor:
        train = self._train
        if train.loss != "ppo":
            return tokens.log_ratios > math.log(train.max_is_weight)
        too_high = (tokens.advantages > 0) & (tokens.log_ratios > math.log1p(train.ppo_clip_high))
        too_low = (tokens.advantages < 0) & (tokens.log_ratios < math.log1p(-train.ppo_clip_low))
        return too_high | too_low


def batch_metrics(batch: TrainBatch, summed: Mapping[str, float]) -> dict[str, float]:
    """From the sum of all shares. Raises `StepFailed` if no call was kept."""
    if not (left_out := summed.get(_OFF_SCHEMA)):
        return dict(summed)
    cause = "tokens that their JSON schema forbids; give the engines and the trainer the same version of llguidance"
    count = sum(batch.forest.lengths)
    if left_out == count:
        raise StepFailed(f"all of its calls have {cause}")
    log.warning("left %d of %d sampled tokens out of the loss, as their calls have %s", left_out, count, cause)
    return {
        name: value * count / (count - left_out) if name in _TOKEN_MEANS else value for name, value in summed.items()
    }


def _configured_loss(train: TrainSettings) -> Callable[[Tokens], Tensor]:
    if train.loss == "ppo":
        return partial(ppo, clip_low=train.ppo_clip_low, clip_high=train.ppo_clip_high)
    if train.loss == "cispo":
        return partial(cispo, max_is_weight=train.max_is_weight)
    return partial(_checked, train.loss, load_function(train.loss))


def _checked(name: str, function: Callable[[Tokens], object], tokens: Tokens) -> Tensor:
    """Call the user's loss, and raise `FunctionFailed` for whatever would otherwise be blamed on the batch."""
    try:
        losses = function(tokens)
        problem = _problem_with(losses, tokens.logprobs)
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        raise FunctionFailed("train.loss", name, describe_raised(error)) from error
    if problem:
        raise FunctionFailed("train.loss", name, problem)
    return cast(Tensor, losses)


def _problem_with(losses: object, logprobs: Tensor) -> str | None:
    if not isinstance(losses, Tensor):
        return f"returned {type(losses).__name__}, not a tensor with each token's loss"
    if losses.shape != logprobs.shape:
        return f"returned the shape {list(losses.shape)}, not {list(logprobs.shape)}: each token's loss, with no sum or mean"
    if not logprobs.isfinite().all():  # the model has failed, not the function
        return None
    if not losses.isfinite().all():
        return "returned a loss that is not finite"
    if losses.requires_grad and not torch.autograd.grad(losses.sum(), logprobs, retain_graph=True)[0].isfinite().all():
        return "returned a loss whose gradient is not finite"
    return None


def _repeated(by_call: Mapping[str, float], part: Forest, device: torch.device) -> Tensor:
    """Each call's value, once for each of its sampled tokens."""
    values = np.array([by_call[key] for key in part.keys], np.float64)
    return torch.from_numpy(values.repeat(part.lengths)).to(device)


def _joined(by_call: Logprobs, part: Forest, device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate([by_call[key] for key in part.keys])).to(device)
