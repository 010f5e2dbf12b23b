"""Supervised fine-tuning on the pool's best episodes (rejection sampling).

The whole run commits one ordinary version at its end, with the optimizer's moments reset, so RL goes on from it as from any
other.
"""

import asyncio
import hashlib
import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forgeway.errors import ForgewayError
from forgeway.pool import Candidate, Pool, TrainerLock

from .learner import Learner
from .rank_calls import AllRanks
from .step.batch import StepFailed, TrainBatch
from .versions import Progress, VersionStore

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    min_reward: float = 1.0
    imported: bool | None = None
    domains: Sequence[str] = ()
    upstreams: Sequence[str] = ()
    """The upstreams whose replies are learned. If empty, those that never shared an episode with another model."""
    held_out: float = 0.1
    epochs: int = 1
    episodes_per_step: int = 8


def split(candidates: Sequence[Candidate], held_out: float) -> tuple[list[str], list[str]]:
    """The ids to train on, and those to hold out. Whole tasks are held out, as attempts at one task are near copies."""
    tasks = sorted({(one.domain, one.task) for one in candidates}, key=lambda task: _digest(repr(task)))
    count = max(round(held_out * len(tasks)), 1) if held_out > 0 else 0
    held_out_tasks = set(tasks[: min(count, len(tasks) - 1)])  # at least one task is left to train on
    return (
        [one.id for one in candidates if (one.domain, one.task) not in held_out_tasks],
        [one.id for one in candidates if (one.domain, one.task) in held_out_tasks],
    )


async def fine_tune(recipe: Recipe, pool: Pool, lock: TrainerLock, all_ranks: AllRanks, progress: Progress) -> None:
    train = pool.settings.train
    upstreams = await _upstreams_to_learn(pool, recipe)
    training, held_out = split(await _candidates(pool, recipe, upstreams), recipe.held_out)
    store = await VersionStore.open(pool, all_ranks, progress)
    parent = await store.load_newest()
    loader = _BatchLoader(pool, upstreams, await all_ranks.compute(Learner.context_length))
    log.info("fine-tuning on %d episodes, with %d held out", len(training), len(held_out))

    async def held_out_loss() -> float | None:
        progress.doing = "measuring the held-out loss"
        total = tokens = 0.0
        for ids in _batches(held_out, recipe.episodes_per_step):
            batch = await loader.load(ids)
            total += await all_ranks.compute(Learner.loss, batch) * sum(batch.forest.lengths)
            tokens += sum(batch.forest.lengths)
        return total / tokens if tokens else None

    rng = random.Random(train.seed)
    epochs = (rng.sample(training, len(training)) for _ in range(recipe.epochs))
    batches = [ids for epoch in epochs for ids in _batches(epoch, recipe.episodes_per_step)]
    trained: set[str] = set()
    try:
        before = await held_out_loss()
        await all_ranks.compute(Learner.forget_moments)
        for number, ids in enumerate(batches, 1):
            progress.doing = f"fine-tuning: batch {number} of {len(batches)}"
            batch = await loader.load(ids)
            if batch.forest.keys:
                metrics = await all_ranks.compute(Learner.gradient, batch)
                await store.update(train.learning_rate)
                trained.update(ids)
                log.info("batch %d of %d: %s", number, len(batches), _SUMMARY.format_map(metrics))
        after = await held_out_loss()
        await all_ranks.compute(Learner.forget_moments)
        probe = await all_ranks.compute(Learner.snapshot)
    except StepFailed as failure:
        raise ForgewayError(f"no version was made: a batch cannot be trained, because {failure}") from None
    if loader.too_long:
        log.warning("left out %d calls that are longer than the model's context", len(loader.too_long))
    if not trained:
        raise ForgewayError("no version was made: these episodes have no call to train on; see calls.excluded")

    progress.doing = "saving the fine-tuned weights"
    weights = await store.save("sft", probe)
    version = await lock.steps.commit_offline(weights, parent=parent.version)
    if version is None:
        await store.discard(weights.path)
        raise ForgewayError("no version was made: a rollback replaced the weights meanwhile; run `forgeway sft` again")
    await pool.sft.note_fine_tuned(sorted(trained), version)
    print(f"Version {version} is version {parent.version} fine-tuned on {len(trained):,} episodes.")
    if before is not None and after is not None:
        print(f"Held-out loss on {len(held_out):,} episodes: {before:.4f} before, {after:.4f} after.")
        if after > before:
            print(f"It rose. `forgeway rollback {parent.version}` undoes this; then try a lower --learning-rate.")


_SUMMARY = "loss {loss:.4f}, grad norm {grad_norm:.3g}, {tokens:,} tokens ({tree_ratio:.1f}x merged), {seconds:.1f} s"


class _BatchLoader:
    """Loads episodes as training data, leaving out the calls that are longer than the model's context."""

    def __init__(self, pool: Pool, upstreams: Sequence[str], context_length: float) -> None:
        self._pool = pool
        self._upstreams = upstreams
        self._context_length = context_length
        self.too_long: set[str] = set()

    async def load(self, episode_ids: Sequence[str]) -> TrainBatch:
        calls = await self._pool.sft.load_demonstrations(episode_ids, self._upstreams)
        for index, call in enumerate(calls):
            if call.base_tokens + len(call.new_ids) + len(call.completion_ids) > self._context_length:
                self.too_long.add(call.id)
                calls[index] = replace(call, excluded="too_long")
        return await asyncio.to_thread(TrainBatch.supervised, calls)


async def _upstreams_to_learn(pool: Pool, recipe: Recipe) -> Sequence[str]:
    """An upstream that shares episodes with another model may be a simulated user or a judge, so it has to be named."""
    alone = await pool.sft.recorded_upstreams()
    if unknown := [name for name in recipe.upstreams if name not in alone]:
        recorded = ", ".join(alone) or "none"
        raise ForgewayError(f"no call of the upstream {unknown[0]!r} is stored; --upstream can name: {recorded}")
    if recipe.upstreams:
        return recipe.upstreams
    for name in alone:
        if not alone[name]:
            log.warning(
                "the upstream %r shares episodes with other models, so it is learned only with --upstream", name
            )
    return [name for name in alone if alone[name]]


async def _candidates(pool: Pool, recipe: Recipe, upstreams: Sequence[str]) -> list[Candidate]:
    found = await pool.sft.find_candidates(
        min_reward=recipe.min_reward, imported=recipe.imported, domains=recipe.domains, upstreams=upstreams
    )
    if not found:
        raise ForgewayError(
            f"no episode has a reward of {recipe.min_reward:g} or more; run `forgeway import`, lower --min-reward, "
            "or check --source, --domain and --upstream"
        )
    return found


def _batches(ids: Sequence[str], size: int) -> list[Sequence[str]]:
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
