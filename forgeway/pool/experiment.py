"""The experiment's one row: what the experiment was started with, and the lock on the window.

The window's lock is that row's lock. It is always taken before any other, so transactions cannot deadlock on it.
"""

from ..errors import ForgewayError
from .db import Database, Part, Transaction, transactional
from .errors import NoExperiment, Superseded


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
        """
        stored = await tx.one(
            """SELECT model, tokenizer, lora_rank, lora_alpha, lora_experts, EXISTS (SELECT FROM _calls) AS called,
                      EXISTS (SELECT FROM _versions WHERE version > 0) AS trained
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
                    f"this experiment was started with {name} {old!r}, not {new!r}; "
                    "put that back, or set `experiment` to a new name to start another"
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

    @transactional
    async def leaves_experts_alone(self, tx: Transaction) -> bool:
        """Whether the experiment must go on without an adapter on experts, whatever `train.lora_experts` says now."""
        return bool(
            await tx.value(
                """SELECT from_0_1 OR (lora_experts IS NOT TRUE AND EXISTS (SELECT FROM _versions WHERE version > 0))
                   FROM _experiment"""
            )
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
