"""An experiment that starts from `train.init_from`, so that its version 0 has a folder like any other version.

The first process that has the setting records it, and from then on no gateway serves the base model as version 0.
The trainer then copies the weights, and commits them.

Invariants:
- Version 0 never changes once a call has been sampled from it, or a version trained from it.
- Another experiment is only read, in columns that every release has. So it need not be upgraded, or stopped.
"""

from dataclasses import asdict
from pathlib import Path

from ... import jsontext
from ...errors import ForgewayError
from ...types import Probe, Source
from ..copies import folder_here
from ..db import Part, Record, Transaction, transactional
from ..experiment import enter_experiment, lock_window_as_trainer, require_unused_start
from .steps import Weights


class Start(Part):
    @transactional
    async def begin(self, tx: Transaction) -> str | None:
        """The `train.init_from` whose weights are still to be copied, if there is one.

        A trainer without the setting takes the recorded one, unless that was refused: then the user has removed it.
        """
        await lock_window_as_trainer(tx, self._context.trainer_epoch)
        if self._settings.train.init_from is None:
            await tx.run("DELETE FROM _start WHERE copied_at IS NULL AND problem IS NOT NULL")
        awaited = await tx.first("UPDATE _start SET problem = NULL WHERE copied_at IS NULL RETURNING init_from")
        return awaited and (self._settings.train.init_from or awaited.init_from)

    @transactional
    async def find(self, tx: Transaction, experiment: str, number: int | None) -> Source:
        """A version of another experiment in this database. None is its live one."""
        if experiment == self._settings.experiment:
            raise ForgewayError("that is this experiment itself; use `forgeway rollback`, or set another `experiment`")
        await enter_experiment(tx, experiment)
        row = await tx.first(
            """SELECT version, path, _versions.lora_rank, probe, model, tokenizer FROM _versions, _experiment
               WHERE coalesce(version = CAST(:number AS numeric), state = 'live')""",
            number=number,
        )
        if row is None or (row.probe and not row.path):
            kept = await tx.column("SELECT version FROM _versions WHERE path IS NOT NULL ORDER BY 1 DESC LIMIT 10")
            raise ForgewayError(
                f"{'it has been pruned' if row else 'there is no such version'}; the newest that "
                f"{experiment!r} has a folder of are: {', '.join(map(str, kept)) or 'none'}"
            )
        if not row.probe and await _awaits_its_own_start(tx):
            raise ForgewayError(f"{experiment!r} has not yet copied its own first weights; run its trainer first")
        return Source(
            path=row.path and Path(folder_here(row.path, self._settings.weights_dir.with_name(experiment))),
            is_adapter=row.lora_rank > 0,
            experiment=experiment,
            version=row.version,
            model=row.model,
            tokenizer=row.tokenizer,
            probe=row.probe and Probe(**row.probe),
        )

    @transactional
    async def refuse(self, tx: Transaction, problem: str) -> None:
        await tx.run("UPDATE _start SET problem = :why WHERE copied_at IS NULL", why=jsontext.storable(problem))

    @transactional
    async def commit(self, tx: Transaction, init_from: str, source: Source, weights: Weights) -> None:
        """Make the weights version 0. Repeating it after a lost connection commits once."""
        await lock_window_as_trainer(tx, self._context.trainer_epoch)
        if await tx.value("SELECT copied_at IS NOT NULL FROM _start"):
            return
        await require_unused_start(tx)  # a gateway without the setting may have had a call in flight
        await tx.run(
            "UPDATE _versions SET path = :path, lora_rank = :rank, probe = :probe, created_at = now() WHERE version = 0",
            path=str(weights.path),
            rank=weights.lora_rank,
            probe=jsontext.jsonb(asdict(weights.probe)),
        )
        await tx.run(
            """UPDATE _start SET init_from = :init_from, source_experiment = :experiment, source_version = :version,
                                   source_path = :path, copied_at = now()""",
            init_from=init_from,
            experiment=source.experiment,
            version=source.version,
            path=source.path and str(source.path),
        )


async def read_lineage(tx: Transaction) -> Record | None:
    found = await tx.records(
        """SELECT init_from, source_experiment, source_version, source_path, copied_at IS NOT NULL AS copied, problem
           FROM _start"""
    )
    return found[0] if found else None


async def _awaits_its_own_start(tx: Transaction) -> bool:
    has_table = await tx.value("SELECT to_regclass('_start') IS NOT NULL")  # release 0.1 had none
    return bool(has_table and await tx.value("SELECT copied_at IS NULL FROM _start"))
