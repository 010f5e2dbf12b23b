"""The connection to a Ray cluster, and the workers that a run keeps on its nodes.

Invariants:
- Ray never restarts a worker and never repeats a call, so no episode is played twice.
- The workers belong to this process, so Ray ends them however it ends.
"""

import asyncio
import logging
import math
import pickle
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from forgeway import ForgewayError

from ..executors import Context, WorkerLost
from ..rollout import Episode
from .worker import Job, Worker

REFRESH_SECONDS = 5
NO_WORKER_SECONDS = 180
_CONNECT_SECONDS = 10


class RemoteWorker:
    def __init__(self, node: Mapping[str, Any], job: Job, concurrency: int) -> None:
        self.node_id: str = node["NodeID"]
        self.name = f"the Ray node {node['NodeManagerHostname']} ({self.node_id[:8]})"
        self.running = self.played = 0
        self.is_ready = self.is_lost = self.reaches_gateway = False
        options = {
            "num_cpus": 0,  # episodes mostly wait for the model
            "max_restarts": 0,
            "max_task_retries": 0,
            "max_concurrency": 2 * concurrency + 1,  # each episode's step, and the call that ends it
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node_id, soft=False),
        }
        if job.program:
            # A worker's children are the reapers, which must outlive it to clean up.
            options["runtime_env"] = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}
        self._actor = ray.remote(Worker).options(**options).remote()

    async def ask(self, method: str, *arguments: object) -> Any:
        """Raises what an executor may: ForgewayError, or an OSError."""
        try:
            answer = getattr(self._actor, method).remote(*arguments)
        except (TypeError, pickle.PicklingError) as error:
            raise ForgewayError(f"a task cannot be sent to other nodes; keep to plain values in it: {error}") from None
        try:
            return await answer
        except RayTaskError as error:
            kind = ForgewayError if isinstance(error.cause, ForgewayError) else OSError
            raise kind(f"on {self.name}: {error.cause}") from None
        except RayError as error:
            is_first = not self.is_lost
            self.kill()
            reason = str(error).strip().splitlines()[-1][:300]
            raise WorkerLost(f"its worker on {self.name} was lost: {reason}", is_first=is_first) from None

    async def end(self, episode: Episode, seconds: float) -> Any:
        """Waits for the episode's clean-up, even if this task is cancelled meanwhile."""
        ending = asyncio.create_task(asyncio.wait_for(self.ask("end", episode.id), seconds))
        try:
            await asyncio.wait([ending])
        except asyncio.CancelledError:
            await asyncio.wait([ending])
            raise
        finally:
            failed = ending.done() and ending.exception()
        return None if failed else ending.result()

    def kill(self) -> None:
        """A worker that is merely cut off must not go on with episodes that have been failed."""
        self.is_lost = True
        ray.kill(self._actor)


class Workers:
    def __init__(self, job: Job, context: Context) -> None:
        self._job = job
        self._context = context
        self._workers: list[RemoteWorker] = []
        self._last_loss = "no node has a CPU"

    @asynccontextmanager
    async def running(self, address: str) -> AsyncIterator[None]:
        is_ours = not ray.is_initialized()
        if is_ours:
            await asyncio.to_thread(_connect, address)
        try:
            await self._start_missing()
            if not (nodes := {worker.node_id for worker in self._workers}):
                raise ForgewayError(f"no worker could start on the Ray cluster at {address}: {self._last_loss}")
            self._context.display.say(f"Ray: {len(self._workers)} workers on {len(nodes)} nodes")
            async with asyncio.TaskGroup() as background:
                following = background.create_task(self._follow_nodes())
                yield
                following.cancel()
        finally:
            for worker in self._workers:
                worker.kill()
            if is_ours:
                await asyncio.to_thread(ray.shutdown)

    @asynccontextmanager
    async def lend(self, episode: Episode) -> AsyncIterator[RemoteWorker]:
        """The worker with the fewest episodes."""
        deadline = time.monotonic() + NO_WORKER_SECONDS
        while not (usable := [worker for worker in self._workers if worker.is_ready and not worker.is_lost]):
            if time.monotonic() > deadline:
                raise ForgewayError(f"the Ray cluster has had no worker for {NO_WORKER_SECONDS} s: {self._last_loss}")
            await asyncio.sleep(0.5)
        worker = min(usable, key=lambda one: (one.running, one.played))
        worker.running += 1
        worker.played += 1
        try:
            if not worker.reaches_gateway:
                await self._check_gateway(worker, episode)
            yield worker
        finally:
            worker.running -= 1

    async def _check_gateway(self, worker: RemoteWorker, episode: Episode) -> None:
        """Only an episode tells which address the gateway gives to agents."""
        gateway = episode.base_url.rpartition("/e/")[0]
        if problem := await worker.ask("why_unreachable", gateway):
            # Asked again, because the gateway may have been restarting.
            if not await self._context.client.is_healthy() or not await worker.ask("why_unreachable", gateway):
                raise OSError(f"the gateway did not answer {worker.name}: {problem}")
            raise ForgewayError(
                f"{worker.name} cannot reach the gateway at {gateway} ({problem}); set gateway.public_url to an "
                'address that every node can reach, with gateway.host = "0.0.0.0" and an agent_key'
            )
        worker.reaches_gateway = True

    async def _follow_nodes(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            await self._start_missing()

    async def _start_missing(self) -> None:
        """Gives each node a worker for each of its CPUs, but no more than its share of the episodes could keep busy."""
        listed = await asyncio.to_thread(ray.nodes)
        nodes = {node["NodeID"]: node for node in listed if node["Alive"] and node["Resources"].get("CPU")}
        self._workers = [worker for worker in self._workers if not worker.is_lost and worker.node_id in nodes]
        share = min(1, self._context.concurrency / max(1, sum(node["Resources"]["CPU"] for node in nodes.values())))
        async with asyncio.TaskGroup() as starting:
            for node_id, node in nodes.items():
                present = sum(worker.node_id == node_id for worker in self._workers)
                for _ in range(present, math.ceil(share * node["Resources"]["CPU"])):
                    self._workers.append(RemoteWorker(node, self._job, self._context.concurrency))
                    starting.create_task(self._prepare(self._workers[-1]))
        self._workers = [worker for worker in self._workers if not worker.is_lost]

    async def _prepare(self, worker: RemoteWorker) -> None:
        try:
            await asyncio.wait_for(worker.ask("prepare", self._job), NO_WORKER_SECONDS)
            worker.is_ready = True
        except OSError as error:
            worker.kill()
            self._last_loss = f"{str(error) or 'it did not answer'}; is Forgeway installed in that node's Python?"
            self._context.display.say_once(f"warning: {worker.name} plays no episode: {self._last_loss}", worker.name)


def _connect(address: str) -> None:
    try:
        if address != "auto":
            # Ray would try an address where nothing listens for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        with suppress(Exception):
            ray.shutdown()
        raise ForgewayError(
            f"cannot join the Ray cluster at {address} ({error}); start it with `ray start --head`, and run this "
            "command on one of its nodes"
        ) from None
