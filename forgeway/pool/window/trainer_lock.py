"""The trainer lock: an experiment has one trainer at a time.

Taking the lock increments the experiment's epoch. Every write of a trainer to the window checks its epoch, so a trainer
that was wrongly taken for dead cannot commit.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import psutil

from ...errors import ForgewayError
from ..copies import correct_paths
from ..db import Transaction, retried
from ..experiment import lock_window
from ..processes import SILENT_SECONDS, Processes, Report, write_report
from .batches import Window
from .start import Start
from .steps import Steps


@dataclass(frozen=True)
class TrainerLock:
    """The parts of the pool that only the lock's holder may use."""

    window: Window
    steps: Steps
    start: Start


class Trainers(Processes):
    @asynccontextmanager
    async def lock(self, report: Report = dict) -> AsyncIterator[TrainerLock]:
        """Be the trainer while the block runs. `status` shows `doing` from the report as "the trainer, which is …"."""
        context = replace(self._context, trainer_epoch=await self._acquire())
        async with self.reporting("trainer", report):
            yield TrainerLock(Window(context), Steps(context), Start(context))

    @retried
    async def _acquire(self) -> int:
        """Wait until the previous trainer is known to be dead, and return the new epoch. Fail if it is alive."""
        first_report_at = None
        while True:
            async with self._database.transaction() as tx:
                await lock_window(tx)
                holder = await tx.first(
                    """SELECT host, pid, seen_at FROM _processes
                       WHERE role = 'trainer' AND id <> :id AND seen_at > now() - make_interval(secs => :silent)
                       ORDER BY seen_at DESC""",
                    id=self._context.process_id,
                    silent=SILENT_SECONDS,
                )
                if holder is None or _has_exited(holder.host, holder.pid):
                    return await self._take_over(tx)
            # A trainer on another host can be judged only by its reports: a live one reports again, a dead one does not.
            first_report_at = first_report_at or holder.seen_at
            if holder.seen_at > first_report_at:
                raise ForgewayError(
                    f"this experiment already has a trainer (process {holder.pid} on {holder.host}); "
                    "stop it first, or set another `experiment`"
                )
            await asyncio.sleep(0.5)

    async def _take_over(self, tx: Transaction) -> int:
        """Replace the previous trainer, and return the groups that it had claimed to the queue."""
        await tx.run("DELETE FROM _processes WHERE role = 'trainer'")
        await write_report(tx, self._context.process_id, "trainer", {})
        await tx.run("UPDATE _groups SET state = 'finished' WHERE split = 'train' AND state = 'claimed'")
        await correct_paths(tx, self._settings.weights_dir)
        # A run's step limit survives a restart of the trainer, unless the user has changed train.max_steps for it.
        await tx.run(
            """UPDATE _experiment SET trainer_max_steps = :own, step_limit = CASE
                   WHEN trainer_epoch = 0 OR trainer_max_steps IS NOT DISTINCT FROM :own THEN step_limit
               END""",
            own=self._settings.train.max_steps,
        )
        return int(await tx.value("UPDATE _experiment SET trainer_epoch = trainer_epoch + 1 RETURNING trainer_epoch"))


def _has_exited(host: str, pid: int) -> bool:
    """False also when that cannot be known, because the process is on another host."""
    if host != socket.gethostname():
        return False
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
