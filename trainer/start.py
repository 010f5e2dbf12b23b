"""Makes version 0 of an experiment that has `train.init_from`: a copy of those weights, with a new optimizer.

Nothing counts until the commit. After a crash before it, the next trainer removes the folder and copies again.
"""

import asyncio
import logging
import re
from pathlib import Path
from statistics import fmean

from forgeway.errors import ForgewayError
from forgeway.pool import Pool, TrainerLock
from forgeway.settings import Settings
from forgeway.types import Probe, Source

from .checkpoint import folders
from .checkpoint.peft_folder import read_options
from .learner import Learner
from .rank_calls import AllRanks
from .step.batch import StepFailed
from .versions import Progress, VersionStore

log = logging.getLogger(__name__)

_VERSION = re.compile(r"(?P<experiment>[\w-]+)@(?P<number>[0-9]{1,18}|live)")


async def make_start(pool: Pool, lock: TrainerLock, all_ranks: AllRanks, progress: Progress, tokenizer: str) -> None:
    """Does nothing if version 0 has its weights already. `tokenizer` is the fingerprint of the model's."""
    if (init_from := await lock.start.begin()) is None:
        return
    progress.doing = f"copying the weights of {init_from}"
    log.info("copying the weights of %s as version 0", init_from)
    store = await VersionStore.open(pool, all_ranks, progress)
    try:
        source = await _find(lock, init_from)
        await asyncio.to_thread(_check, source, pool.settings, tokenizer)
        probe = await _load(source, all_ranks)
        _check_same_policy(source, probe, pool.settings)
    except ForgewayError as error:
        problem = f"cannot start from train.init_from = {init_from!r}: {error}"
        await lock.start.refuse(problem)
        raise ForgewayError(problem) from None
    await lock.start.commit(init_from, source, await store.save("start", probe))
    train = pool.settings.train
    if train.kl_weight and not train.reference_model:
        log.warning("train.kl_weight pulls toward the base model, not toward version 0; see train.reference_model")


async def _find(lock: TrainerLock, init_from: str) -> Source:
    if match := _VERSION.fullmatch(init_from):
        return await lock.start.find(match["experiment"], None if match["number"] == "live" else int(match["number"]))
    return Source(path=Path(init_from).expanduser().absolute())


def _check(source: Source, settings: Settings, tokenizer: str) -> None:
    """Whatever can be refused before the model is loaded, which may take many minutes."""
    if source.tokenizer not in (None, tokenizer) or (source.path is None and source.model != settings.model):
        raise _another_model(source)
    if source.path is None:
        return
    if source.experiment and (damage := folders.damage(source.path)):
        raise ForgewayError(f"{source.path} cannot be used: {damage}; mount or restore it, or name another version")
    if not source.is_adapter:
        if settings.train.lora_rank:
            raise ForgewayError(
                "it has full weights, which an adapter cannot hold. Set train.lora_rank = 0, or write it to a folder "
                "with `forgeway export weights` and name that as `model`"
            )
        return
    base = read_options(source.path).get("base_model_name_or_path")
    if not source.experiment and base and base != settings.model:
        log.warning("the adapter was trained on %s; it is right only if %s has the same weights", base, settings.model)


async def _load(source: Source, all_ranks: AllRanks) -> Probe:
    has_state = False
    if source.path and not source.is_adapter:
        has_state = not await asyncio.to_thread(folders.damage, source.path, state=True)
    await all_ranks.load(None)
    if source.path and (failure := await all_ranks.compute(Learner.start_from, source, has_state=has_state)):
        raise ForgewayError(failure)
    try:
        return await all_ranks.compute(Learner.snapshot)
    except StepFailed:
        raise ForgewayError("its weights give logprobs that are not finite; name other weights") from None


def _check_same_policy(source: Source, probe: Probe, settings: Settings) -> None:
    """Another name may be the same model in another place, which only its logprobs can tell."""
    if source.probe is None or source.model == settings.model:
        return
    gap = fmean(abs(ours - theirs) for ours, theirs in zip(probe.logprobs, source.probe.logprobs, strict=False))
    if probe.ids != source.probe.ids or gap > settings.engine.probe_tolerance:
        raise _another_model(source)


def _another_model(source: Source) -> ForgewayError:
    return ForgewayError(f"it was trained on another model, {source.model!r}; set `model` to that one")
