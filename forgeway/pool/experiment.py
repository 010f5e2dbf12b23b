"""The experiment's one row: what the experiment was started with, and the lock on the window.

The window's lock is that row's lock. It is always taken before any other, so transactions cannot deadlock on it.
"""

from ..errors import ForgewayError
from .db import Database, Part, Transaction, transactional
from .errors import NoExperiment, NotFound, Superseded

_HAS_WEIGHTS = "EXISTS (SELECT FROM _versions WHERE version > 0 OR probe IS NOT NULL)"
_ANOTHER_NAME = "set `experiment` to a new name to start another"


class Experiment(Part):
    @transactional
    async def check_identity(
        self,
        tx: Transaction,
        *,
        tokenizer: str | None = None,
        lora_rank: int | None = None,
        lora_alpha: int | None = None,
        lora_experts: bool | None = None,
    ) -> None:
        """Refuse a model, tokenizer or adapter other than the experiment's. None means that the caller does not use it.

        The first call or version fixes the model and tokenizer, and the first version fixes the adapter. Until then
        they may change, so that a first start with a wrong setting does not use up the experiment's name.
        `train.init_from` is checked and recorded too, and its copy counts as a first version.
        """
        stored = await tx.one(
            f"""SELECT model, tokenizer, lora_rank, lora_alpha, lora_experts, EXISTS (SELECT FROM _calls) AS called,
                      {_HAS_WEIGHTS} AS trained
               FROM _experiment FOR UPDATE"""
        )
        used = stored.called or stored.trained
        for name, old, new, is_fixed in (
            ("model", stored.model, self._settings.model, used),
            ("tokenizer", stored.tokenizer, tokenizer, used),
            ("train.lora_rank", stored.lora_rank, lora_rank, stored.trained),
            ("train.lora_alpha", stored.lora_alpha, lora_alpha, stored.trained),
            ("train.lora_experts", stored.lora_experts, lora_experts, stored.trained),
        ):
            if is_fixed and old is not None and new is not None and old != new:
                raise ForgewayError(
                    f"this experiment was started with {name} {old!r}, not {new!r}; put that back, or {_ANOTHER_NAME}"
                )
        await tx.run(
            """UPDATE _experiment
               SET model = :model, tokenizer = coalesce(:tokenizer, tokenizer),
                   lora_rank = coalesce(:rank, lora_rank), lora_alpha = coalesce(:alpha, lora_alpha),
                   lora_experts = coalesce(:experts, lora_experts)""",
            model=self._settings.model,
            tokenizer=tokenizer,
            rank=lora_rank,
            alpha=lora_alpha,
            experts=lora_experts,
        )
        if self._settings.train.init_from:
            await _record_start(tx, self._settings.train.init_from)

    @transactional
    async def leaves_experts_alone(self, tx: Transaction) -> bool:
        """Whether the experiment must go on without an adapter on experts, whatever `train.lora_experts` says now."""
        return bool(
            await tx.value(f"SELECT from_0_1 OR (lora_experts IS NOT TRUE AND {_HAS_WEIGHTS}) FROM _experiment")
        )

    @transactional
    async def model(self, tx: Transaction) -> str | None:
        """The model that the experiment was started with, which may differ from the caller's settings."""
        model: str | None = await tx.value("SELECT model FROM _experiment")
        return model

    @transactional
    async def is_from_0_1(self, tx: Transaction) -> bool:
        """Whether release 0.1 created the experiment. It then keeps that release's tool formats and request fields."""
        return bool(await tx.value("SELECT from_0_1 FROM _experiment"))

    @transactional
    async def token(self, tx: Transaction) -> str:
        """A random string that tells this experiment's folders from those of another database in the same home."""
        return str(await tx.value("SELECT token FROM _experiment"))

    @transactional
    async def first_token(self, tx: Transaction) -> str:
        """Unlike `token`, it stays the same when the experiment is copied, moved or restored."""
        return str(await tx.value("SELECT first_token FROM _experiment"))


async def require_experiment(database: Database, experiment: str) -> None:
    async with database.transaction() as tx:
        schemas = await tx.column("SELECT schemaname FROM pg_tables WHERE tablename = '_experiment' ORDER BY 1")
    names = [experiment_name(schema) for schema in schemas]
    if experiment not in names:
        fix = "run `forgeway up` first"
        if names:
            fix = f"set `experiment` (or --experiment) to one of: {', '.join(names)}"
        raise NoExperiment(f"the database has no experiment {experiment!r}; {fix}")


async def _record_start(tx: Transaction, init_from: str) -> None:
    """It may change until the trainer has copied the weights."""
    copied = await tx.value("SELECT init_from FROM _start WHERE copied_at IS NOT NULL")
    if copied is None:
        await require_unused_start(tx)
        await tx.run(
            """INSERT INTO _start (init_from) VALUES (:init_from)
               ON CONFLICT (one) DO UPDATE SET init_from = excluded.init_from, problem = NULL
               WHERE _start.init_from <> excluded.init_from""",
            init_from=init_from,
        )
    elif copied != init_from:
        raise ForgewayError(
            f"this experiment was started with train.init_from {copied!r}, not {init_from!r}; "
            f"put that back or remove it, or {_ANOTHER_NAME}"
        )


async def require_unused_start(tx: Transaction) -> None:
    """Imported calls and an upstream's were not sampled from version 0, so they do not count."""
    sampled = "EXISTS (SELECT FROM _calls WHERE excluded IS NULL OR excluded NOT IN ('imported', 'upstream'))"
    if await tx.value(f"SELECT {_HAS_WEIGHTS} OR {sampled}"):
        raise ForgewayError(
            "this experiment has already started from the base model, so train.init_from cannot apply to it; "
            f"remove that setting, or {_ANOTHER_NAME}"
        )


async def list_experiments(tx: Transaction) -> list[str]:
    """The experiments in this database that our role may read, newest first."""
    schemas = await tx.column(
        """SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
           WHERE relname = '_experiment' AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
           ORDER BY c.oid DESC"""
    )
    return [experiment_name(schema) for schema in schemas]


async def enter_experiment(tx: Transaction, experiment: str | None) -> None:
    """Make the rest of the transaction read another experiment of this database."""
    if experiment is None:
        return
    if experiment not in (names := await list_experiments(tx)):
        raise NotFound(f"this database has no experiment {experiment!r}; its newest are: {', '.join(names[:10])}")
    schema = "public" if experiment == "default" else experiment
    await tx.run("SELECT set_config('search_path', quote_ident(:schema), true)", schema=schema)


def experiment_name(schema: str) -> str:
    return "default" if schema == "public" else schema


async def lock_window(tx: Transaction) -> None:
    """Take the lock under which positions are assigned, groups are claimed and steps are committed."""
    await tx.run("SELECT FROM _experiment FOR UPDATE")


async def lock_window_as_trainer(tx: Transaction, epoch: int | None) -> None:
    """Take the window's lock, and check that no other trainer has taken over since this one got its epoch."""
    if await tx.value("SELECT trainer_epoch FROM _experiment FOR UPDATE") != epoch:
        raise Superseded("another trainer has taken over this experiment, so this one stops; nothing was lost")


async def at_step_limit(tx: Transaction) -> bool:
    """Whether the last step that `forgeway run --max-steps` allowed has been taken."""
    return bool(await tx.value("SELECT step_limit <= (SELECT coalesce(max(step), 0) FROM _steps) FROM _experiment"))


async def last_step(tx: Transaction) -> int:
    """The number of the last committed step, or 0."""
    return int(await tx.value("SELECT coalesce(max(step), 0) FROM _steps"))
