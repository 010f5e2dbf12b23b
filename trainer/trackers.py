"""Logging metrics to TensorBoard and Weights & Biases. Postgres has them too, so a failing tracker never stops training."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from forgeway.errors import ForgewayError
from forgeway.pool import Pool, Unavailable
from forgeway.settings import Settings

log = logging.getLogger(__name__)

FINISH_SECONDS = 10


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._writer = import_module("torch.utils.tensorboard").SummaryWriter(folder)

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, settings: Settings, token: str) -> None:
        settings.logs_dir.mkdir(parents=True, exist_ok=True)
        self._run = import_module("wandb").init(
            project=settings.track.wandb_project,
            name=settings.experiment,
            # The same id after a restart continues the run.
            id=f"{settings.experiment}-{token}",
            resume="allow",
            dir=settings.logs_dir,
            config=settings.model_dump(mode="json", include={"model", "train", "reward", "window"}),
            # By default it would also upload our output, and the command line, which may hold the database's password.
            settings={"console": "off", "x_disable_meta": True, "silent": True},
        )
        # W&B's own step only goes forward, and an evaluation comes later than its version's step.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self) -> None:
        self._run.finish()


class Trackers:
    def __init__(self, pool: Pool, writers: list[_TensorBoard | _Wandb]) -> None:
        self._pool = pool.retrying(0)  # during an outage, evaluations wait for a later step
        self._writers = writers
        self._evaluated: dict[int, int] = {}
        """By version: how many of its episodes were scored when it was last written."""

    async def log_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        await self._write(step, _flatten("train", metrics))
        await self.log_evaluations()

    async def log_evaluations(self) -> None:
        """Log the evaluations that have finished since the last call, each at the step of its version."""
        if not self._writers:
            return
        with suppress(Unavailable):
            for one in await self._pool.dashboard.evaluations():
                if one["finished"] and self._evaluated.get(one["version"]) != one["episodes"]:
                    self._evaluated[one["version"]] = one["episodes"]
                    scalars = {"reward_mean": one["reward"], "reward_by_domain": one["reward_by_domain"]}
                    await self._write(one["step"], _flatten("eval", scalars))

    async def _write(self, step: int, scalars: Mapping[str, float]) -> None:
        for writer in self._writers:
            try:
                await asyncio.to_thread(writer.write, step, scalars)
            except Exception as error:
                log.warning("a tracker has missed the metrics of step %s: %s", step, error)


@asynccontextmanager
async def tracking(pool: Pool) -> AsyncIterator[Trackers]:
    settings, track = pool.settings, pool.settings.track
    writers: list[_TensorBoard | _Wandb] = []
    try:
        if track.tensorboard_dir:
            folder = track.tensorboard_dir.expanduser() / settings.experiment
            writers += await _open("tensorboard_dir", "tensorboard", lambda: _TensorBoard(folder))
        if track.wandb_project:
            token = await pool.experiment.first_token()
            writers += await _open("wandb_project", "wandb", lambda: _Wandb(settings, token))
        trackers = Trackers(pool, writers)
        yield trackers
        await trackers.log_evaluations()
    finally:
        for writer in writers:
            with suppress(Exception):
                await asyncio.wait_for(asyncio.to_thread(writer.close), FINISH_SECONDS)


async def _open(setting: str, package: str, make: Callable[[], _TensorBoard | _Wandb]) -> list[_TensorBoard | _Wandb]:
    if find_spec(package) is None:
        raise ForgewayError(f'track.{setting} needs {package}; in Forgeway\'s folder, run: pip install ".[trackers]"')
    try:
        return [await asyncio.to_thread(make)]
    except Exception as error:
        log.warning("training goes on without %s, which did not start: %s; check track.%s", package, error, setting)
        return []


def _flatten(prefix: str, metrics: Mapping[str, Any]) -> dict[str, float]:
    flat: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, dict):
            flat |= _flatten(f"{prefix}/{name}", value)
        elif isinstance(value, int | float):
            flat[f"{prefix}/{name}"] = value
    return flat
