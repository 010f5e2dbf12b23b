"""A trainer process from start to exit. Rank 0 holds the trainer lock and runs the job; the other ranks follow it."""

import asyncio
import logging
import math
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import NoReturn

from transformers.utils.logging import disable_progress_bar

from forgeway.errors import ForgewayError
from forgeway.hub import load_tokenizer, tokenizer_fingerprint
from forgeway.logs import start_logging
from forgeway.pool import Pool, TrainerLock, open_pool
from forgeway.settings import Settings
from forgeway.up.children import report_error

from .model.adapter import adapts_experts
from .rank_calls import AllRanks
from .ranks import Ranks
from .start import make_start
from .versions import Progress

log = logging.getLogger(__name__)

Job = Callable[[Pool, TrainerLock, AllRanks, Progress], Awaitable[None]]

_WAIT_FOR_SIGNAL = """
import signal
stops = {signal.SIGINT, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, stops)
signal.sigwait(stops)
"""


def run_process(settings: Settings, job: Job, *, status_if_stopped: int, stay: bool = False) -> NoReturn:
    """Run the job, which is `loop.train` or `sft.fine_tune`, and exit. With `stay`, idle once it is done."""
    start_logging("trainer")
    disable_progress_bar()
    status = 1
    try:
        # Not `asyncio.run`, which would wait for its threads.
        asyncio.new_event_loop().run_until_complete(_until_signalled(settings, job, Ranks.join()))
        status = 0
        if stay:
            _idle()
    except asyncio.CancelledError:
        log.info("stopped")
        status = status_if_stopped
    except ForgewayError as error:
        report_error(error)
    except Exception:
        log.exception("the trainer failed; what it has committed is safe, and starting it again resumes")
    sys.stdout.flush()
    # Do not wait for threads: one may be in a forward pass that takes minutes and cannot be interrupted.
    os._exit(status)


def _idle() -> NoReturn:
    """Become a small process that only waits to be stopped. That gives back all memory, the GPU's too."""
    log.info("idle until stopped; to go on, raise train.max_steps and restart the trainer")
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _WAIT_FOR_SIGNAL])


async def lead(settings: Settings, job: Job, all_ranks: AllRanks) -> None:
    """Rank 0's side: open the pool, take the trainer lock and run the job."""
    fingerprint = tokenizer_fingerprint(load_tokenizer(settings.model).backend_tokenizer)
    progress = Progress(doing="starting")
    own_settings = {"max_steps": settings.train.max_steps, "settings": settings.report()}
    async with open_pool(settings) as opened:
        pool = opened.retrying(math.inf)  # the trainer waits out any outage of Postgres
        async with pool.trainer_lock(lambda: asdict(progress) | own_settings) as lock:
            train = settings.train
            if await pool.experiment.leaves_experts_alone():
                train = train.model_copy(update={"lora_experts": False})
                await all_ranks.leave_experts_alone()
            await pool.experiment.check_identity(
                tokenizer=fingerprint,
                lora_rank=train.lora_rank,
                lora_alpha=train.adapter_alpha,
                lora_experts=adapts_experts(settings.model, train),
            )
            await make_start(pool, lock, all_ranks, progress, fingerprint)
            await job(pool, lock, all_ranks, progress)
    await all_ranks.dismiss()


async def _until_signalled(settings: Settings, job: Job, ranks: Ranks) -> None:
    all_ranks = AllRanks(settings, ranks)
    if ranks.rank:
        logging.getLogger("forgeway").setLevel(logging.ERROR)
    work = asyncio.create_task(all_ranks.follow() if ranks.rank else lead(settings, job, all_ranks))

    signalled = asyncio.Event()
    # Rank 0 saves a checkpoint as it stops, and needs the others for that. They end when it is gone.
    outlives_signal = ranks.rank > 0 and settings.train.checkpoint_every > 1

    def stop() -> None:
        # Ctrl-C reaches us twice: from the terminal, and from `up` or torchrun.
        if not (signalled.is_set() or outlives_signal):
            work.cancel()
        signalled.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    try:
        await work
    except Exception:
        if outlives_signal and signalled.is_set():
            raise asyncio.CancelledError from None
        raise
