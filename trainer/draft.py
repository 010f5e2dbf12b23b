"""The speculative draft, distilled from the policy at the tokens that were sampled.

The loss is the KL divergence from the policy to the draft over K + 1 outcomes: the policy's K likeliest tokens, and all
others together. The policy's side is a constant, so no gradient reaches it.
"""

import logging
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from forgeway.errors import ForgewayError
from forgeway.modeling.decoder import load_decoder
from forgeway.settings import TrainSettings

from .model.trained import TrainedModel
from .optimizer import Optimizer
from .ranks import Ranks
from .tree import Forest, Scorer, Scores
from .tree.head import Masks, masked

log = logging.getLogger(__name__)

TOP_K = 32


class Top(NamedTuple):
    """The policy's likeliest tokens at each sampled position: two tensors of [tokens, K]."""

    ids: Tensor
    logprobs: Tensor


def score_with_top(scorer: Scorer, part: Forest, masks: Masks | None = None) -> tuple[Scores, Top]:
    """What `scorer.score` gives, and the draft's targets from the same forward. A draft never sees the masks."""
    targets = torch.from_numpy(part.targets())

    def read(logits: Tensor, rows: Tensor) -> Tensor:
        logprobs = masked(logits, masks, rows).log_softmax(-1)
        sampled = logprobs.gather(-1, targets[rows, None].to(logits.device))
        with torch.no_grad():
            entropies = torch.special.entr(logprobs.exp()).sum(-1, keepdim=True)
            values, ids = (logits.log_softmax(-1) if masks else logprobs).topk(min(TOP_K, logits.shape[-1]))
        return torch.cat([sampled, entropies, values, ids.to(values)], dim=-1)  # FP32 holds ids up to 2²⁴ exactly

    columns = scorer.map_logits(part, read)
    values, ids = columns.detach()[:, 2:].chunk(2, dim=-1)
    return Scores(columns[:, 0], columns.detach()[:, 1]), Top(ids.long(), values)


class Draft:
    def __init__(self, source: str, policy: TrainedModel, train: TrainSettings, ranks: Ranks) -> None:
        self._source = source
        own = {"lora_rank": 0, "compile": False, "routing_replay": False, "expert_parallel": 1}
        full_weights = train.model_copy(update=own)
        load = partial(load_decoder, setting="train.draft_model")
        self.model = TrainedModel(source, load, train=full_weights, ranks=ranks)
        ours, theirs = self.model.config.vocab_size, policy.config.vocab_size
        if ours != theirs:
            raise ForgewayError(
                f"the draft {source!r} has a vocabulary of {ours:,} and the model one of {theirs:,}; "
                "set train.draft_model to a smaller model with the same vocabulary"
            )
        self.optimizer = Optimizer(self.model.parameters, ranks)

    def read(self, folder: Path) -> bool:
        """False if the version has no draft, or another one."""
        try:
            self.optimizer.read(folder)
        except ValueError:
            return False
        return True

    def loss(self, part: Forest, top: Top, tokens: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The part's share of the mean over all `tokens`, and of the metrics."""

        def compare(logits: Tensor, rows: Tensor) -> Tensor:
            ids, logprobs = top.ids[rows], logits.log_softmax(-1)
            others = logprobs.scatter(-1, ids, -1e4).logsumexp(-1, keepdim=True)
            ours = torch.cat([logprobs.gather(-1, ids), others], dim=-1)
            theirs = top.logprobs[rows].exp()
            overlap = torch.minimum(theirs, ours[:, :-1].detach().exp()).sum(-1)
            theirs = torch.cat([theirs, (1 - theirs.sum(-1, keepdim=True)).clamp(min=0)], dim=-1)
            return torch.stack([(theirs.xlogy(theirs) - theirs * ours).sum(-1), overlap], dim=-1)

        with self.model.precision():
            divergence, overlap = self.model.scorer.map_logits(part, compare).sum(0) / tokens
        return divergence, {"draft_kl": divergence.detach(), "draft_acceptance": overlap.detach()}

    def update(self, learning_rate: float) -> None:
        """A draft only saves time, so a gradient that cannot be applied does not hold the policy back."""
        grad_norm = self.optimizer.grad_norm()
        if 0 < grad_norm < math.inf:
            self.optimizer.step(learning_rate, grad_norm)
        elif grad_norm:
            log.warning("the draft %r was not updated: its gradient is not finite", self._source)
