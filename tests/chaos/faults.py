"""The faults. Each returns when it is over, and `World` restarts the processes that it killed."""

import asyncio
import itertools
import shutil
import signal
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from forgeway.gateway.engines.client import ANSWER_SECONDS
from forgeway.pool.db.binaries import as_account, unprivileged_account
from tests.chaos.processes import Service
from tests.chaos.world import BOUNDARIES

_EVERYTHING = {"gateway", "engine", "trainer", "postgres", "client"}
_NEED_NO_CORE = (b"GET /health", b"GET /v1/models", b"GET /metrics")
_ENGINE_ERROR = b"HTTP/1.1 500 Internal Server Error\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class Fault(NamedTuple):
    name: str
    parts: set[str]
    """Faults that affect different components may be injected together."""
    strike: Callable[[], Awaitable[None]]
    long: bool = False
    """It outlasts a lease or a timeout."""


class _Commit(NamedTuple):
    service: Service
    backend: int
    release: Callable[[], None]


class Faults:
    def __init__(self, world, agents, random):
        self._world = world
        self._agents = agents
        self._random = random

    def all(self):
        ways = {
            "killed before": self._killed_before,
            "killed after": self._killed_after,
            "frozen while": self._frozen_while,
            "cut off while": self._cut_off_while,
            "loses Postgres while": self._loses_postgres_while,
        }
        return [
            *(
                Fault(f"{part} {way} {boundary}", {part, "postgres"}, partial(self._at_commit, boundary, act))
                for (boundary, (part, *_)), (way, act) in itertools.product(BOUNDARIES.items(), ways.items())
            ),
            *(
                Fault(f"{part} {verb}", {part}, partial(act, part))
                for part in ("gateway", "engine", "trainer")
                for verb, act in (("killed", self._kill), ("frozen", self._freeze), ("terminated", self._terminate))
            ),
            Fault("every gateway killed", {"gateway"}, partial(self._kill_all, "gateway")),
            Fault("every engine killed", {"engine"}, partial(self._kill_all, "engine")),
            Fault("Postgres killed", {"postgres"}, self._kill_postgres),
            Fault("Postgres frozen", {"postgres"}, self._freeze_postgres),
            Fault("engine cut mid-stream", {"engine"}, self._cut_engine),
            Fault("healthy engines answer 500", {"engine"}, self._fail_calls),
            Fault("client stops reading", {"client"}, partial(self._agents.stop_reading, 1.5)),
            Fault("oversized count_tokens", {"client", "gateway", "postgres"}, self._count_too_much),
            Fault("database disk full", {"postgres"}, self._fill_database_disk),
            Fault("client cut mid-stream", {"client"}, partial(self._world.front.cut_within, b'"content":"')),
            Fault("client cut from a reward's answer", {"client"}, partial(self._world.front.cut_within, b'"scored"')),
            Fault("second trainer", {"trainer"}, self._second_trainer),
            Fault("weights disk full", {"trainer"}, self._fill_disk),
            Fault("checkpoint corrupted", {"trainer"}, self._corrupt_checkpoint),
            Fault("agent vanishes with its group", {"client"}, self._vanish, long=True),
            Fault("gateway frozen past its lease", {"gateway"}, partial(self._freeze, "gateway", 12), long=True),
            Fault("trainer frozen, replaced and thawed", {"trainer"}, self._replace_trainer, long=True),
            Fault("engine core hangs", {"engine"}, self._hang_core, long=True),
            Fault("version loads slowly", {"engine"}, self._load_slowly, long=True),
            *(
                Fault(f"database clock jumps {seconds:+} s", _EVERYTHING, partial(self._jump_clock, seconds))
                for seconds in (-5, 3600)
                if self._world.clock
            ),
        ]

    def until_an_agent_gives_up(self):
        """Forgeway hides most faults from agents. This one makes sure that some episode meets one."""
        return Fault("every engine's streams cut until an agent gives up", {"engine"}, self._cut_engines_until_blamed)

    def until_an_agent_is_killed_in_a_call(self):
        """Most calls are too short for a kill to be sure to strike inside one."""
        return Fault("every gateway killed in mid-call", _EVERYTHING, self._kill_gateways_in_call)

    async def _kill_gateways_in_call(self):
        seen = self._agents.seen
        while not seen.killed_in_call:
            free = asyncio.Event()

            async def hold(request, free=free):
                if _is_call(request):
                    await free.wait()

            with _intercepting(self._world.engine_proxies, hold):
                await asyncio.sleep(1.5)
                if waiting := self._agents.impatient_in_call(1):
                    await self._kill_all("gateway")
                free.set()
            await asyncio.sleep(0.3)
            seen.killed_in_call |= waiting & seen.cut_off

    async def _cut_engines_until_blamed(self):
        async def keep_cutting(proxy):
            while True:
                await proxy.cut_within(b"data: {")

        async with asyncio.TaskGroup() as tasks:
            cuts = [tasks.create_task(keep_cutting(proxy)) for proxy in self._world.engine_proxies]
            while not self._agents.seen.blamed:
                await asyncio.sleep(0.05)
            for cut in cuts:
                cut.cancel()

    def _services(self, part):
        return {"gateway": self._world.gateways, "engine": self._world.engines, "trainer": [self._world.trainer]}[part]

    async def _one(self, part):
        await asyncio.sleep(self._random.uniform(0, 0.5))
        return self._random.choice(self._services(part))

    async def _kill(self, part):
        await (await self._one(part)).kill()

    async def _kill_all(self, part):
        await asyncio.gather(*(service.kill() for service in self._services(part)))

    async def _terminate(self, part):
        service = await self._one(part)
        service.send(signal.SIGTERM)
        assert await service.ended() == 0, f"{service.name} did not end cleanly on SIGTERM"

    async def _freeze(self, part, seconds=None):
        service = await self._one(part)
        service.send(signal.SIGSTOP)
        await asyncio.sleep(seconds or self._random.uniform(0.5, 3))
        service.send(signal.SIGCONT)

    async def _kill_postgres(self):
        _signal_all(self._world.postgres_processes(), signal.SIGKILL)
        await asyncio.sleep(self._random.uniform(0.1, 1))
        await asyncio.to_thread(self._world.postgres.ensure_running)

    async def _freeze_postgres(self):
        processes = self._world.postgres_processes()
        _signal_all(processes, signal.SIGSTOP)
        try:
            await asyncio.sleep(self._random.uniform(1, 6))
        finally:
            _signal_all(processes, signal.SIGCONT)

    async def _cut_engine(self):
        cuts = [asyncio.create_task(proxy.cut_within(b"data: {")) for proxy in self._world.engine_proxies]
        await asyncio.wait(cuts, return_when=asyncio.FIRST_COMPLETED)
        for cut in cuts:
            cut.cancel()

    async def _fail_calls(self):
        async def fail(request):
            return _is_call(request) and _ENGINE_ERROR

        with _intercepting(self._world.engine_proxies, fail):
            await asyncio.sleep(self._random.uniform(1.5, 2.5))

    @contextmanager
    def _core_blocked(self, by=b""):
        """From the first request that starts with `by`, one engine answers only what vLLM can without its core."""
        proxy, blocked, free = self._random.choice(self._world.engine_proxies), asyncio.Event(), asyncio.Event()

        async def hold(request):
            if request.startswith(by):
                blocked.set()
            if blocked.is_set() and not request.startswith(_NEED_NO_CORE):
                await free.wait()

        with _intercepting([proxy], hold):
            try:
                yield proxy.url
            finally:
                free.set()

    async def _hang_core(self):
        with self._core_blocked() as url:
            # A gateway that takes the lead meanwhile finds the hang with its first question to the core.
            named = [f"%{url} answers /health, but%", f"%{url} does not answer /weight_info%"]
            await self._world.until("SELECT FROM _fleet WHERE engines LIKE ANY($1)", named)

    async def _load_slowly(self):
        with self._core_blocked(by=b"POST /v1/load_lora_adapter"):
            await asyncio.sleep(ANSWER_SECONDS + 2)

    async def _count_too_much(self):
        status = await self._agents.count_tokens("1234567890" * 1_200_000)
        assert status in (400, 413), f"an oversized count_tokens got {status}"

    async def _jump_clock(self, seconds):
        expired = "SELECT id FROM _episodes WHERE state = 'expired' AND group_id IS NOT NULL ORDER BY id"
        before = await self._world.sql(expired)
        self._world.clock.jump(seconds)
        await asyncio.sleep(1.5)  # three sweeps
        assert await self._world.sql(expired) == before, "live episodes expired when the clock jumped"

    async def _fill_database_disk(self):
        """Postgres crashes when it cannot write its log, and exits when its recovery cannot write either."""
        processes = self._world.postgres_processes()
        prlimit = as_account(unprivileged_account(), Path(shutil.which("prlimit")))  # as the user that Postgres runs as
        for process in processes:
            command = [*prlimit, f"--pid={process.pid}", "--fsize=0"]
            # A backend may have ended meanwhile, but the server has not.
            await asyncio.to_thread(subprocess.run, command, capture_output=True, check=process is processes[0])
        while processes[0].status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._world.postgres.ensure_running)

    async def _vanish(self):
        group_id = await self._agents.vanish()
        await self._world.until("SELECT FROM groups WHERE id = $1 AND drop_reason = 'too_few'", group_id)

    async def _second_trainer(self):
        self._world.spare_trainer.start()
        assert await self._world.spare_trainer.ended() == 1, "a second trainer was not turned away"

    async def _replace_trainer(self):
        world = self._world
        [(epoch,)] = await world.sql("SELECT trainer_epoch FROM _experiment")
        world.trainer.send(signal.SIGSTOP)
        world.trainer, world.spare_trainer = world.spare_trainer, world.trainer
        await world.until("SELECT FROM _experiment WHERE trainer_epoch > $1", epoch)
        world.spare_trainer.send(signal.SIGCONT)
        assert await world.spare_trainer.ended() == 1, "a trainer that was replaced did not stop"

    async def _fill_disk(self):
        trainer = psutil.Process(self._world.trainer.process.pid)
        limits = trainer.rlimit(psutil.RLIMIT_FSIZE)
        trainer.rlimit(psutil.RLIMIT_FSIZE, (self._random.randrange(4096), limits[1]))
        await self._world.until("SELECT FROM _processes WHERE report ->> 'problem' LIKE '%cannot write%'")
        trainer.rlimit(psutil.RLIMIT_FSIZE, limits)

    async def _corrupt_checkpoint(self):
        world = self._world
        async with world.restarts:
            await world.trainer.kill()
            [(folder,)] = await world.sql("SELECT path FROM versions ORDER BY version DESC LIMIT 1")
        world.keep_copy(folder)
        file = self._random.choice(sorted(Path(folder).rglob("*.safetensors")))
        content = bytearray(file.read_bytes())
        content[-self._random.randint(1, 1000)] ^= 0x40
        # Engines may be reading the adapter, so it is replaced, and by something that they cannot take for whole.
        file.with_suffix(".new").write_bytes(content if file.parent.name == "state" else content[:-1000])
        file.with_suffix(".new").replace(file)

    async def _at_commit(self, boundary, act):
        """Stop the next such commit, act, and let it go on if it still can."""
        world, number = self._world, list(BOUNDARIES).index(boundary)
        holder = await world.pool._database.connect()
        try:
            await holder.execute("SELECT pg_advisory_lock($1)", number)
            (backend, port), *_ = await world.until(
                """SELECT pid, client_port FROM pg_locks JOIN pg_stat_activity USING (pid)
                   WHERE locktype = 'advisory' AND NOT granted AND classid = 0 AND objid = $1""",
                number,
            )
            service = next(one for one in (*world.gateways, world.trainer) if one.database.carries(port))
            await act(_Commit(service, backend, holder.terminate))
        finally:
            holder.terminate()

    async def _killed_before(self, commit):
        await commit.service.kill()
        await self._world.sql("SELECT pg_terminate_backend($1, 10000)", commit.backend)

    async def _killed_after(self, commit):
        """Postgres goes on with a commit whose client is gone."""
        await commit.service.kill()

    async def _frozen_while(self, commit):
        commit.service.send(signal.SIGSTOP)
        commit.release()
        await asyncio.sleep(self._random.uniform(0.3, 1.5))
        commit.service.send(signal.SIGCONT)

    async def _cut_off_while(self, commit):
        """The commit lands, and the process, which lives on, never hears of it."""
        commit.service.database.cut_all()
        await asyncio.sleep(self._random.uniform(0, 0.3))

    async def _loses_postgres_while(self, _):
        await self._kill_postgres()


@contextmanager
def _intercepting(proxies, intercept):
    for proxy in proxies:
        proxy.intercept = intercept
    try:
        yield
    finally:
        for proxy in proxies:
            proxy.intercept = None


def _signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _is_call(request):
    return request.startswith((b"POST /v1/completions", b"POST /inference/")) and b"forgeway-probe" not in request
