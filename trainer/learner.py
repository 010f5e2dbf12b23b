"""The weights, the optimizer and what can be done to them. Every rank runs each method together with the others.

`write` touches only the last snapshot, so it may run while `gradient` does.
"""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path

import torch

from forgeway.errors import ForgewayError
from forgeway.hub import load_decoder, load_tokenizer
from forgeway.settings import Settings
from forgeway.types import Probe

from .canary import Canary, make_canary
from .checkpoint import folders
from .checkpoint.hf_files import AdapterFiles
from .checkpoint.write import SavedModel, write_version
from .draft import Draft
from .loading.quantized_base import check_engines_can_swap
from .model.reference import load_reference
from .model.token_budget import limit_gpu_memory
from .model.trained import LoadDecoder, TrainedModel
from .optimizer import Optimizer
from .ranks import Ranks
from .step.batch import StepFailed, TrainBatch
from .step.microbatches import Microbatches
from .tree import Forest

log = logging.getLogger(__name__)

PROBE_TEXT = 'How many bolts are left? {"name": "stock", "arguments": {"count": 41}}'
"""Each version is stored with its logprobs for this text, by which the gateway tells that an engine serves it."""


class Learner:
    def __init__(
        self, settings: Settings, ranks: Ranks, path: str | None = None, *, load: LoadDecoder = load_decoder
    ) -> None:
        """Start from the version in the folder `path`, or from the base model."""
        self._settings = settings
        self._ranks = ranks
        self._snapshots: list[SavedModel] = []
        self._grad_norm = math.nan
        train = settings.train
        check_engines_can_swap(settings)
        limit_gpu_memory(ranks.device, train.gpu_memory_fraction)
        try:
            self.policy = TrainedModel(settings.model, load, train=train, ranks=ranks)
            self.optimizer = Optimizer(
                self.policy.parameters, ranks, max_grad_norm=train.max_grad_norm, weight_decay=train.weight_decay
            )
        except torch.OutOfMemoryError:
            raise ForgewayError(
                f"the model {settings.model!r} and its optimizer do not fit {ranks.device}; free the device, raise "
                "train.gpu_memory_fraction, use more devices with torchrun, or lower train.lora_rank (0 trains the full "
                "weights and needs the most)"
            ) from None
        self._probe_ids: list[int] = load_tokenizer(settings.model).encode(PROBE_TEXT, add_special_tokens=False)
        self._base_logprobs = self._probe()
        self._canary: Canary | None = None
        if isinstance(files := self.policy.files, AdapterFiles):
            self._canary = make_canary(self.policy.parameters, files, self._probe, self._base_logprobs, ranks)
        self.draft = self._new_draft()
        self.microbatches = Microbatches(self.policy, load_reference(settings, self.policy, ranks), settings, ranks)
        if path is not None:
            self._read(path)

    def restore(self, path: str) -> None:
        """Replace the weights and the optimizer's state by those of the version in this folder."""
        self.draft = None  # frees its memory first
        self.draft = self._new_draft()
        self._read(path)

    def context_length(self) -> float:
        return self.policy.context_length

    def gradient(self, batch: TrainBatch) -> dict[str, float]:
        """Replace the gradient by this batch's, and return the step's metrics."""
        started = time.monotonic()
        metrics = self.microbatches.run(batch, self.draft)
        self._grad_norm = self.optimizer.grad_norm()
        if not math.isfinite(self._grad_norm + metrics["loss"]):
            raise StepFailed("its loss or gradient is not finite")
        return {name: value for name, value in metrics.items() if math.isfinite(value)} | {
            "grad_norm": self._grad_norm,
            "truncated_fraction": batch.truncated_fraction,
            "sampled_tokens": sum(batch.forest.lengths),
            "tree_ratio": batch.forest.row_tokens / max(metrics["tokens"], 1),
            "seconds": time.monotonic() - started,
        }

    def loss(self, batch: TrainBatch) -> float:
        with torch.no_grad():
            return self.microbatches.run(batch).get("loss", 0.0)

    def update(self, learning_rate: float) -> None:
        """Apply the gradient, once."""
        assert math.isfinite(self._grad_norm)
        self.optimizer.step(learning_rate, self._grad_norm)
        self._grad_norm = math.nan
        if self.draft:
            self.draft.update()

    def forget_moments(self) -> None:
        self.optimizer.forget()

    def snapshot(self) -> Probe:
        """Copy the state to host memory, for `write`. Returns the logprobs by which these weights are recognized."""
        logprobs = self._probe()
        self._snapshots.clear()
        self._snapshots.append(SavedModel("", self.optimizer.snapshot(), self.policy.files))
        if self.draft:
            self._snapshots.append(SavedModel(folders.DRAFT, self.draft.optimizer.snapshot(), self.draft.model.files))
        if not all(self._ranks.compute.gather(all(map(math.isfinite, logprobs)))):
            raise StepFailed("its update gave logprobs that are not finite; lower the learning rate")
        probe = Probe(ids=self._probe_ids, logprobs=logprobs, base_logprobs=self._base_logprobs)
        if canary := self._canary:
            return replace(probe, canary_logprobs=canary.logprobs, canary_logprobs_without=canary.logprobs_without)
        return probe

    def write(self, folder: Path) -> str | None:
        """Write the snapshot as a version's folder, or say why it cannot be written now."""
        return write_version(folder, self._snapshots, self._canary, self._ranks)

    def _new_draft(self) -> Draft | None:
        train = self._settings.train
        return Draft(train.draft_model, self.policy, train, self._ranks) if train.draft_model else None

    def _read(self, path: str) -> None:
        try:
            self.optimizer.read(Path(path, folders.STATE))
        except ValueError as error:
            raise ForgewayError(
                f"the checkpoint {path} does not fit the model {self._settings.model!r} ({error}); put back the "
                "model that it was trained on, or set `experiment` to a new name"
            ) from None
        if self.draft and not self.draft.read(Path(path, folders.STATE, folders.DRAFT)):
            log.info(
                "the draft starts from %s, as this version has none of that shape", self._settings.train.draft_model
            )

    def _probe(self) -> list[float]:
        forest = Forest.from_pairs([(self._probe_ids[:1], self._probe_ids[1:])])
        with torch.no_grad(), self.policy.precision():
            return self.policy.scorer.score(forest).logprobs.tolist()
