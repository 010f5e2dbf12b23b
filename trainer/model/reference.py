"""The reference model: a teacher, or the base model. It scores the batch's own trees, without gradients.

Invariant: scoring leaves the policy as it was, also when the reference is the policy with its adapter switched off.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from forgeway.errors import ForgewayError
from forgeway.hub import load_tokenizer, tokenizer_fingerprint
from forgeway.modeling.decoder import load_decoder
from forgeway.settings import Settings

from ..ranks import Ranks
from ..step.batch import Logprobs, StepFailed
from ..tree import Forest
from ..tree.context_parallel import ContextGroup
from ..tree.head import Masks
from .adapter import without_adapter
from .trained import FrozenModel, TrainedModel

log = logging.getLogger(__name__)

_SETTING = "train.reference_model"


class Reference:
    def __init__(self, model: FrozenModel | TrainedModel, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks

    def logprobs(self, forest: Forest, max_tokens: int, masks_of: Callable[[Forest], Masks | None]) -> Logprobs:
        """Those of the whole forest, on every rank. A teacher makes its own split, as it may not run on trees."""
        scorer = self._model.scorer
        forest = replace(forest, routes=None)  # they are the policy's choice of experts, not the reference's
        try:
            parts = scorer.plan(forest, max_tokens, self._ranks.size)[self._ranks.rank]
        except ValueError as error:
            raise StepFailed(f"the reference model cannot score it: {error}") from None
        own: dict[str, NDArray[np.float32]] = {}
        with torch.no_grad(), self._model.precision(), without_adapter(self._model.module):
            for part in parts:
                flat = scorer.score(part, masks_of(part)).logprobs.cpu()
                if part.keys:
                    own |= {key: each.numpy() for key, each in zip(part.keys, flat.split(part.lengths), strict=True)}
        return {key: each for of_rank in self._ranks.compute.gather(own) for key, each in of_rank.items()}


def load_reference(settings: Settings, policy: TrainedModel, ranks: Ranks) -> Reference | None:
    """None if the settings ask for no reference."""
    train = settings.train
    if not (train.reference_model or train.kl_weight):
        return None
    source = train.reference_model or settings.model
    if source == settings.model and train.lora_rank:
        return Reference(policy, ranks)
    ours = load_tokenizer(settings.model).backend_tokenizer
    if tokenizer_fingerprint(load_tokenizer(source, setting=_SETTING).backend_tokenizer) != tokenizer_fingerprint(ours):
        raise _another_vocabulary(source, settings.model)
    decoder = load_decoder(source, policy.dtype, setting=_SETTING, lazy=ranks.size > 1)
    # The sizes may differ beyond the tokenizer's ids: models of one family pad their embeddings differently.
    if decoder.config.get_text_config().vocab_size < min(ours.get_vocab_size(), policy.config.vocab_size):
        raise _another_vocabulary(source, settings.model)
    expert_parallel = train.expert_parallel if source == settings.model else 1  # a teacher may have no experts
    try:
        reference = FrozenModel(decoder, policy.dtype, ranks, expert_parallel)
        return Reference(_sharing(reference, policy.scorer.context), ranks)
    except ValueError as error:
        raise ForgewayError(f"cannot use {source!r} as {_SETTING}: {error}") from None
    except torch.OutOfMemoryError:
        raise ForgewayError(
            f"the reference model {source!r} does not fit {ranks.device} beside the policy; raise "
            f"train.gpu_memory_fraction, use more devices with torchrun, or set {_SETTING} to a smaller model"
        ) from None


def _sharing(teacher: FrozenModel, context: ContextGroup) -> FrozenModel:
    """A teacher keeps no activations, so one that cannot share its tokens may still fit a whole call on a rank."""
    try:
        with teacher.precision():
            teacher.scorer.share_among(context)
    except ValueError as error:
        log.warning("the reference model scores each call on one rank: %s", error)
    return teacher


def _another_vocabulary(teacher: str, model: str) -> ForgewayError:
    return ForgewayError(
        f"the teacher {teacher!r} has another vocabulary than {model!r}, so it cannot score the policy's tokens; "
        f"set {_SETTING} to a model with the same tokenizer"
    )
