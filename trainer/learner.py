"""The weights, the optimizer and what can be done to them. Every rank runs each method together with the others.

`write` touches only the last snapshot, so it may run while `gradient` does.
"""

import gc
import logging
import math
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError

from forgeway.errors import ForgewayError
from forgeway.settings import Settings
from forgeway.types import Probe

from . import folders
from .lesson import Lesson, StepFailed
from .memory import Budget, Plan, is_out_of_memory
from .network import Network
from .optimizer import Optimizer, Snapshot, read_weights
from .pretrained import load_tokenizer
from .ranks import Ranks
from .tree import Forest

log = logging.getLogger(__name__)

PROBE_TEXT = 'How many bolts are left? {"name": "stock", "arguments": {"count": 41}}'


class Learner:
    network: Network
    optimizer: Optimizer
    budget: Budget

    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self._settings = settings
        self._ranks = ranks
        self._snapshot: Snapshot | None = None
        self._grad_norm = math.nan
        # Deleting it makes the trainer estimate again.
        self._budget_file = settings.weights_dir / f"token-budget-of-{ranks.size}-ranks"

    def restore(self, path: str | None) -> None:
        """Take a version's weights and optimizer. None is the base model."""
        if path is None or not hasattr(self, "network"):
            self._build()
        if path is not None:
            try:
                self.optimizer.read(Path(path) / folders.STATE)
            except ValueError as error:
                raise ForgewayError(
                    f"the checkpoint {path} does not fit the model {self._settings.model!r} ({error}); put back the "
                    "model that it was trained on, or set `experiment` to a new name"
                ) from None

    def gradient(self, lesson: Lesson) -> dict[str, float]:
        """Replace the gradient by this lesson's, and return the step's metrics."""
        started = time.monotonic()
        plan, metrics = self._run(lesson, backward=True)
        self._grad_norm = self.optimizer.grad_norm()
        if not all(map(math.isfinite, (self._grad_norm, *metrics.values()))):
            raise StepFailed("its loss or gradient is not finite")
        return metrics | {
            "grad_norm": self._grad_norm,
            "truncated_fraction": lesson.truncated_fraction,
            "tokens": plan.tokens,
            "sampled_tokens": sum(lesson.forest.lengths),
            "tree_ratio": lesson.forest.row_tokens / max(plan.tokens, 1),
            "seconds": time.monotonic() - started,
        }

    def loss(self, lesson: Lesson) -> float:
        with torch.no_grad():
            return self._run(lesson, backward=False)[1].get("loss", 0.0)

    def update(self, learning_rate: float) -> None:
        """Apply the gradient, once."""
        assert math.isfinite(self._grad_norm)
        self.optimizer.step(learning_rate, self._grad_norm)
        self._grad_norm = math.nan

    def forget_moments(self) -> None:
        self.optimizer.forget()

    def snapshot(self) -> Probe:
        """Copy what `write` will write."""
        logprobs = self._probe()
        self._snapshot = self.optimizer.snapshot()
        if not all(self._ranks.compute.gather(all(map(math.isfinite, logprobs)))):
            raise ForgewayError(
                "an update left weights whose logprobs are not finite, so it was not saved; lower the learning rate"
            )
        return Probe(ids=self._probe_ids, logprobs=logprobs, base_logprobs=self._base_logprobs)

    def write(self, folder: Path) -> str | None:
        """Write the snapshot as a version's folder, or say why it cannot be written now."""
        assert self._snapshot is not None
        outcome: tuple[Path, str] | str
        try:
            folders.make_root(folder.parent)
            shard = self._snapshot.write(folder / folders.STATE, self._ranks)
            outcome = shard, folders.sync(shard)
        except (OSError, SafetensorError) as error:
            outcome = str(error)
        outcomes = self._ranks.disk.gather(outcome)
        shards = dict(outcome for outcome in outcomes if not isinstance(outcome, str))
        if self._ranks.rank or len(shards) < len(outcomes):
            return next((outcome for outcome in outcomes if isinstance(outcome, str)), None)
        if not all(shard.exists() for shard in shards):
            raise ForgewayError(f"the nodes do not share {folder.parent}; mount one folder there on all of them")
        try:
            self.network.files.write(folder, read_weights(folder / folders.STATE))
            folders.seal(folder, shards)
        except (OSError, SafetensorError) as error:
            return str(error)
        return None

    def _build(self) -> None:
        settings, train = self._settings, self._settings.train
        if hasattr(self, "network"):
            del self.network, self.optimizer
            gc.collect()
        try:
            self.network = Network(settings.model, lora_rank=train.lora_rank, train=train, ranks=self._ranks)
            self.optimizer = Optimizer(self.network.parameters, self._ranks)
        except torch.OutOfMemoryError:
            raise ForgewayError(
                f"the model {settings.model!r} and its optimizer do not fit {self._ranks.device}; free the device, use "
                "more of them with torchrun, or lower train.lora_rank (0 trains the full weights and needs the most)"
            ) from None
        self._probe_ids: list[int] = load_tokenizer(settings.model).encode(PROBE_TEXT, add_special_tokens=False)
        self._base_logprobs = self._probe()
        budget = Budget.estimate(self.network, self._ranks, train.token_budget)
        with suppress(OSError, ValueError):
            budget = replace(budget, tokens=min(budget.tokens, int(self._budget_file.read_text())))
        self.budget = self._ranks.compute.broadcast(budget)
        log.info("the activations of about %s tokens fit on %s", f"{self.budget.tokens:,}", self._ranks.device)

    def _probe(self) -> list[float]:
        forest = Forest.from_pairs([(self._probe_ids[:1], self._probe_ids[1:])])
        with torch.no_grad(), self.network.precision():
            return self.network.scorer.score(forest).logprobs.tolist()

    def _run(self, lesson: Lesson, *, backward: bool) -> tuple[Plan, dict[str, float]]:
        budget = self.budget
        while True:
            try:
                plan = budget.plan(self.network.scorer, lesson.forest, self._ranks.size)
            except ValueError as error:
                raise StepFailed(str(error)) from None
            try:
                shares = self._run_parts(lesson, plan, backward=backward)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            budget = self._after_running_out(budget.lowered(plan, lesson.forest), lesson)
        self.budget = budget  # only now: a call that fits no budget must not shrink it for all later batches
        metrics: dict[str, float] = defaultdict(float)
        for own in self._ranks.compute.gather(shares):
            for share in own:
                for name, value in share.items():
                    metrics[name] += value
        return plan, dict(metrics)

    def _run_parts(self, lesson: Lesson, plan: Plan, *, backward: bool) -> list[dict[str, float]]:
        self.optimizer.zero_grad()
        self.network.recompute_activations(plan.recompute)
        shares = []
        for part in plan.parts[self._ranks.rank]:
            with self.network.precision():
                scores = self.network.scorer.score(part)
            loss, share = lesson.loss(part, scores, self._settings.train.max_is_weight)
            if backward:
                (loss * self._ranks.size).backward()  # FSDP averages over ranks
            shares.append(share)
        return shares

    def _after_running_out(self, lowered: Budget | None, lesson: Lesson) -> Budget:
        too_long = f"its longest call, of {lesson.forest.longest + 1:,} tokens, does not fit in memory"
        if self._ranks.size > 1:
            # The other ranks are inside a collective that this one has left, and only a restart frees them.
            if lowered:
                with suppress(OSError):
                    self._budget_file.write_text(str(lowered.tokens))
            cause = "it will use fewer tokens at a time" if lowered else too_long
            raise ForgewayError(
                f"rank {self._ranks.rank} ran out of memory on a batch ({cause}); "
                "start the trainer again, as torchrun's --max-restarts does"
            )
        self.optimizer.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        if lowered is None:
            raise StepFailed(too_long)
        log.warning("out of memory; trying again with the activations of %s tokens at most", f"{lowered.tokens:,}")
        return lowered
