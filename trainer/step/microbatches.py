"""Runs a batch's forward and backward passes, in as many micro-batches as memory and the ranks call for.

The gradients of the micro-batches add up to the batch's, however it is split. Every rank runs equally many.
"""

import gc
import logging
from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from forgeway.errors import ForgewayError
from forgeway.settings import Settings
from forgeway.up.imports import FunctionFailed

from ..checkpoint import folders
from ..draft import Draft, score_with_top
from ..model.reference import Reference
from ..model.token_budget import Budget, Plan, is_out_of_memory
from ..model.trained import TrainedModel
from ..ranks import Ranks
from ..tree.fast_paths import describe, warn_dropped
from .batch import StepFailed, TrainBatch
from .objective import Objective, batch_metrics
from .schemas import schema_masks

log = logging.getLogger(__name__)


class Microbatches:
    def __init__(self, policy: TrainedModel, reference: Reference | None, settings: Settings, ranks: Ranks) -> None:
        self._policy = policy
        self._reference = reference
        self._objective = Objective(settings.train)
        self._masks_of = partial(schema_masks, settings.model)
        self._ranks = ranks
        # Written by a rank that ran out of memory, for the restart. Deleting it makes the trainer measure again.
        self._budget_file = settings.weights_dir / f"token-budget-of-{ranks.size}-ranks"
        budget = Budget.measure(policy, ranks, settings.train.token_budget)
        with suppress(OSError, ValueError):
            budget = replace(budget, tokens=min(budget.tokens, int(self._budget_file.read_text())))
        self.budget = ranks.compute.broadcast(budget)
        log.info("the activations of about %s tokens fit on %s", f"{self.budget.tokens:,}", ranks.device)

    def run(self, batch: TrainBatch, draft: Draft | None = None) -> dict[str, float]:
        """Return the batch's metrics. With gradients enabled, also replace the policy's and the draft's gradients."""
        budget = self.budget
        while True:
            try:
                plan = budget.plan(self._policy.scorer, batch.forest, self._ranks.size)
            except ValueError as error:
                raise StepFailed(str(error)) from None
            try:
                own_shares, own_failure = self._run_plan(batch, plan, draft)
                break
            except (RuntimeError, MemoryError) as error:
                if self._stop_compiling_after(error):
                    continue
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback would hold on to the activations.
            budget = self._lowered(budget, plan, batch)
        self.budget = budget  # only now: a call that fits no budget must not shrink it for all later batches

        metrics: dict[str, float] = defaultdict(int, tokens=plan.tokens)
        for shares, failure in self._ranks.compute.gather((own_shares, own_failure)):
            if failure:
                raise own_failure or failure  # only this rank's own still has its traceback
            for share in shares:
                for name, value in share.items():
                    metrics[name] += value
        if self._policy.replay:
            metrics["replayed_fraction"] = batch.forest.routed_tokens / max(batch.forest.tokens, 1)
        return batch_metrics(batch, metrics)

    def _run_plan(
        self, batch: TrainBatch, plan: Plan, draft: Draft | None
    ) -> tuple[list[dict[str, float]], FunctionFailed | None]:
        """This rank's micro-batches. Returns each one's share of the metrics, and any failure of the user's loss."""
        policy = self._policy
        policy.module.zero_grad()
        if draft:
            draft.optimizer.zero_grad()
        if draft and batch.forest.longest > draft.model.context_length:
            draft = None
        if self._reference and batch.sampled is not None:
            largest = max(policy.scorer.size(part.forest) for own in plan.parts for part in own)
            batch = replace(batch, reference=self._reference.logprobs(batch.forest, largest, self._masks_of))

        shares: list[dict[str, Tensor]] = []
        of_own_rows: list[dict[str, Tensor]] = []
        failure = None
        for of_all_ranks in zip(*plan.parts, strict=True):
            part, checkpointing = of_all_ranks[self._ranks.rank]
            most_tokens = max(policy.scorer.size(each.forest) for each in of_all_ranks)
            for model in (policy, draft.model) if draft else (policy,):
                model.layers.checkpointing, model.layers.most_tokens = checkpointing, most_tokens
            measuring = policy.replay.measuring(batch.forest, part, of_own_rows) if policy.replay else nullcontext()
            masks, top = self._masks_of(part), None
            with policy.precision(), measuring:
                if draft:
                    scores, top = score_with_top(policy.scorer, part, masks)
                else:
                    scores = policy.scorer.score(part, masks)
            try:
                d_logprobs, share = self._objective.share(batch, part, scores)
            except FunctionFailed as error:
                # Go on to the end, or the other ranks would wait for this one in a collective.
                failure, d_logprobs, share = failure or error, torch.zeros_like(scores.logprobs), {}
            self._backward((d_logprobs * scores.logprobs).sum())
            shares.append(share)
            if draft and top:
                loss, share = draft.loss(part, top, sum(batch.forest.lengths))
                self._backward(loss)
                shares.append(share)
        if policy.scorer.context.rank:  # each rank of a context group has the shares of the whole group
            shares = []
        return [{name: value.item() for name, value in share.items()} for share in shares + of_own_rows], failure

    def _backward(self, loss: Tensor) -> None:
        if torch.is_grad_enabled():
            (loss * self._ranks.size).backward()  # FSDP averages over ranks, and the shares must add up

    def _stop_compiling_after(self, error: Exception) -> bool:
        """Whether the compiler failed and the batch can be tried without it. One rank of several cannot try again."""
        layers = self._policy.layers
        if not (isinstance(error, TorchDynamoException) and layers.is_compiled and self._ranks.size == 1):
            return False
        warn_dropped("compiled layers and the compiled output head", describe(error))
        layers.is_compiled = False
        scorer = self._policy.scorer
        scorer.method = replace(scorer.method, compile_head=False)
        return True

    def _lowered(self, budget: Budget, plan: Plan, batch: TrainBatch) -> Budget:
        """The budget to try after the plan ran out of memory."""
        too_long = f"its longest call, of {batch.forest.longest + 1:,} tokens, does not fit in memory"
        if self._ranks.device.type == "cuda":
            too_long += f", even with up to {budget.host_bytes / 2**30:.0f} GiB of its activations in host memory"
        if self._ranks.size > 1:
            # The other ranks are inside a collective that this one has left, and only a restart frees them. That is
            # costly, so the next try leaves more room.
            cause = f"{too_long}; a higher train.context_parallel divides it among more ranks"
            if lowered := budget.lowered(plan, 0.5):
                cause = "it will use fewer tokens at a time"
                with suppress(OSError):
                    folders.make_root(self._budget_file.parent)
                    self._budget_file.write_text(str(lowered.tokens))
            raise ForgewayError(
                f"rank {self._ranks.rank} ran out of memory on a batch ({cause}); "
                "start the trainer again, as torchrun's --max-restarts does"
            )
        self._policy.module.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        lowered = budget.lowered(plan, 0.8)
        if lowered is None:
            raise StepFailed(too_long)
        log.warning("out of memory; trying again with the activations of %s tokens at most", f"{lowered.tokens:,}")
        return lowered
