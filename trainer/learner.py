"""The weights, the optimizer and what can be done to them. Every rank runs each method together with the others.

`write` touches only the last snapshot, and `add_state` only reads what `update` changes. So either may run while
`gradient` does.
"""

import gc
import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from forgeway.errors import ForgewayError
from forgeway.hub import load_tokenizer
from forgeway.modeling.decoder import load_decoder
from forgeway.settings import Settings
from forgeway.types import Probe, Source

from .canary import Canary, make_canary
from .checkpoint import folders
from .checkpoint.hf_files import AdapterFiles
from .checkpoint.initial_weights import take_weights
from .checkpoint.write import SavedModel, add_state, write_version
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
_STEP_SETTINGS = (
    "loss", "max_is_weight", "ppo_clip_low", "ppo_clip_high", "trust_region", "reference_model", "kl_weight",
    "max_grad_norm", "weight_decay", "draft_learning_rate",
)  # fmt: skip
"""The settings that decide what a step does with its batch. Those that fit the work to the machine are not among them."""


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
            self.optimizer = Optimizer(self.policy.parameters, ranks)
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
        self._in_force: Settings | None = None
        self._configure(settings)
        if path is not None:
            self._read(path)

    def restore(self, path: str) -> None:
        """Replace the weights and the optimizer's state by those of the version in this folder."""
        self._reset_draft()
        self._read(path)

    def align(self, path: str) -> float:
        """Make the weights those that engines load from this folder, and return the largest change in the policy's."""
        if self.draft and Path(path, folders.DRAFT).is_dir():
            try:
                self.draft.optimizer.align(self.draft.model.files.read(Path(path, folders.DRAFT)))
            except ValueError:  # the version has another draft, some of whose weights have been taken by now
                self._reset_draft()
        try:
            return self.optimizer.align(self.policy.files.read(Path(path)))
        except ValueError as error:
            raise self._does_not_fit(path, error) from None

    def use_step_settings(self, recorded: Mapping[str, Any]) -> None:
        """Take steps with the `[train]` settings that one was committed with. With none, go back to the configured ones."""
        changes = {name: recorded[name] for name in _STEP_SETTINGS if name in recorded}
        settings = self._settings.model_copy(update={"train": self._settings.train.model_copy(update=changes)})
        try:
            self._configure(settings)
        except ForgewayError as error:
            if settings == self._settings:
                raise
            raise StepFailed(f"its loss or its reference model cannot be loaded: {error}") from None

    def start_from(self, source: Source, *, has_state: bool) -> str | None:
        """Change the base model's weights to the source's, or say why that cannot be done. The moments stay at zero."""
        assert source.path is not None
        failure = None
        try:
            take_weights(self.policy.parameters, self.policy.files, source.path, is_adapter=source.is_adapter)
        except ForgewayError as error:
            failure = str(error)
        if failure := next(filter(None, self._ranks.compute.gather(failure)), None):
            return failure
        if has_state:  # its FP32 weights have the small updates that bfloat16 files round away
            with suppress(ValueError):
                self.optimizer.read(source.path / folders.STATE)
            self.optimizer.forget()
        return None

    def context_length(self) -> float:
        return self.policy.context_length

    def gradient(self, batch: TrainBatch) -> dict[str, float]:
        """Replace the gradient by this batch's, and return the step's metrics."""
        started = time.monotonic()
        if self._settings.train.routing_replay is True and batch.sampled is not None and batch.forest.routes is None:
            log.warning("a batch has no routes to replay; set train.routing_replay to true for the gateway too")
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
            self.draft.update(self._draft_learning_rate)

    def forget_moments(self) -> None:
        self.optimizer.forget()

    def snapshot(self, *, checkpoint: bool = True) -> Probe:
        """Copy the weights to host memory, for `write`, and for a checkpoint the optimizer's state too.

        Returns the logprobs by which these weights are recognized.
        """
        logprobs = self._probe()
        self._copy_to_host(checkpoint=checkpoint)
        if not all(self._ranks.compute.gather(all(map(math.isfinite, logprobs)))):
            raise StepFailed("its update gave logprobs that are not finite; lower the learning rate")
        probe = Probe(ids=self._probe_ids, logprobs=logprobs, base_logprobs=self._base_logprobs)
        if canary := self._canary:
            return replace(probe, canary_logprobs=canary.logprobs, canary_logprobs_without=canary.logprobs_without)
        return probe

    def write(self, folder: Path) -> str | None:
        """Write the snapshot as a version's folder, or say why it cannot be written now."""
        return write_version(folder, self._snapshots, self._canary, self._ranks)

    def add_state(self, folder: Path) -> str | None:
        """Make the folder of the current weights a checkpoint, or say why that cannot be done."""
        self._copy_to_host(checkpoint=True)
        return add_state(folder, self._snapshots, self._ranks)

    def _copy_to_host(self, *, checkpoint: bool) -> None:
        self._snapshots.clear()  # frees their memory first
        self._snapshots.append(SavedModel("", self.optimizer.snapshot(checkpoint=checkpoint), self.policy.files))
        if self.draft:
            snapshot = self.draft.optimizer.snapshot(checkpoint=checkpoint)
            self._snapshots.append(SavedModel(folders.DRAFT, snapshot, self.draft.model.files))

    def _configure(self, settings: Settings) -> None:
        if settings == self._in_force:
            return
        self._in_force = None
        with suppress(AttributeError):
            del self.microbatches  # its reference model must leave the device before another comes
            gc.collect()  # a model's layers refer to themselves, so only the collector frees them
        reference = load_reference(settings, self.policy, self._ranks)
        self.microbatches: Microbatches = Microbatches(self.policy, reference, settings, self._ranks)
        self.optimizer.max_grad_norm = settings.train.max_grad_norm
        self.optimizer.weight_decay = settings.train.weight_decay
        self._draft_learning_rate = settings.train.draft_learning_rate
        self._in_force = settings

    def _new_draft(self) -> Draft | None:
        train = self._settings.train
        return Draft(train.draft_model, self.policy, train, self._ranks) if train.draft_model else None

    def _reset_draft(self) -> None:
        if self.draft:
            self.draft = None
            gc.collect()  # the old one must leave the device before the new one comes
            self.draft = self._new_draft()

    def _read(self, path: str) -> None:
        try:
            self.optimizer.read(Path(path, folders.STATE))
        except ValueError as error:
            raise self._does_not_fit(path, error) from None
        if self.draft and not self.draft.read(Path(path, folders.STATE, folders.DRAFT)):
            log.info(
                "the draft starts from %s, as this version has none of that shape", self._settings.train.draft_model
            )

    def _does_not_fit(self, path: str, error: ValueError) -> ForgewayError:
        return ForgewayError(
            f"the checkpoint {path} does not fit the model {self._settings.model!r} ({error}); put back the "
            "model that it was trained on, or set `experiment` to a new name"
        )

    def _probe(self) -> list[float]:
        forest = Forest.from_pairs([(self._probe_ids[:1], self._probe_ids[1:])])
        with torch.no_grad(), self.policy.precision():
            return self.policy.scorer.score(forest).logprobs.tolist()
