"""The system under test: Postgres, two gateways, two built-in engines and a trainer, on a tiny model."""

import asyncio
import json
import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from forgeway.pool import EmbeddedPostgres, open_pool
from forgeway.up.ports import free_port
from tests.chaos.processes import Service
from tests.chaos.proxy import Proxy
from tests.support.pool import fetch_retrying
from tests.support.stack import make_settings
from tests.support.training import save_byte_model

PATIENCE_SECONDS = 180
SETTINGS = {
    "window.capacity": 3,
    "window.fraction": 0.7,
    "window.group_size": 2,
    "window.lease_seconds": 8,
    "window.gather_seconds": 5,
    "engine.hang_seconds": 4,
    "train.groups_per_step": 2,
    "train.flush_seconds": 1,
    "train.lora_rank": 4,
    "train.learning_rate": 2e-3,
}
# Each commit that matters, as: who makes it, and the rows that it writes.
BOUNDARIES = {
    "admitting a group": ("gateway", "INSERT ON _groups", "NOT NEW.gathered"),
    "storing a call": ("gateway", "INSERT ON _calls", "true"),
    "scoring an episode": ("gateway", "UPDATE ON _episodes", "OLD.state = 'open' AND NEW.state = 'scored'"),
    "claiming a group": ("trainer", "UPDATE ON _groups", "OLD.state = 'finished' AND NEW.state = 'claimed'"),
    "committing a step": ("trainer", "INSERT ON _steps", "true"),
    "publishing a version": ("gateway", "UPDATE ON _versions", "NEW.state = 'live'"),
}
_WATCHERS = """
    CREATE FUNCTION wait_at_commit() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(TG_ARGV[0]::bigint); RETURN NULL; END $$;
    CREATE TABLE trainings (group_id text, step integer);
    CREATE FUNCTION note_training() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN INSERT INTO trainings VALUES (NEW.id, NEW.step); RETURN NULL; END $$;
    CREATE TRIGGER note_training AFTER UPDATE OF step ON _groups FOR EACH ROW EXECUTE FUNCTION note_training();
"""


class World:
    def __init__(self, home, clock=None, settings=None):
        self.home = home
        self._values = SETTINGS | (settings or {})
        self.clock = clock
        """Postgres' clock, if it can be made to jump."""
        self.postgres = EmbeddedPostgres(home)
        self.restarts = asyncio.Lock()
        """While it is held, no killed process is restarted."""
        self._whole = {}

    @asynccontextmanager
    async def running(self):
        async with AsyncExitStack() as stack:
            url = stack.enter_context(self.postgres).url
            self._values |= {"home": self.home, "model": save_byte_model(self.home / "model")}
            self.settings = make_settings(self._values | {"database_url": url})
            self.pool = await stack.enter_async_context(open_pool(self.settings))
            await self._add_triggers()

            ports = [free_port(), free_port()]
            self.engines = [self._service(f"engine-{n}", {"engine.port": port}) for n, port in enumerate(ports)]
            self.engine_proxies = [await stack.enter_async_context(Proxy(port)) for port in ports]
            self._values["engine.urls"] = [proxy.url for proxy in self.engine_proxies]
            clients = []
            for name in ("gateway-0", "gateway-1", "trainer-0", "trainer-1"):
                proxy = await stack.enter_async_context(Proxy(urlsplit(url).port))
                own = url.replace(f":{urlsplit(url).port}/", f":{proxy.port}/")
                clients.append(self._service(name, {"database_url": own}, proxy))
            *self.gateways, self.trainer, self.spare_trainer = clients
            self.front = await stack.enter_async_context(Proxy(*(one.settings.gateway.port for one in self.gateways)))
            self._supervisor = asyncio.create_task(self._restart_killed())
            stack.push_async_callback(self.stop)
            yield self

    async def stop(self):
        """All but Postgres."""
        self._supervisor.cancel()
        for service in (self.trainer, self.spare_trainer, *self.gateways, *self.engines):
            await service.kill()

    def _service(self, name, values, database=None):
        return Service(name, make_settings(self._values | values), database)

    async def _add_triggers(self):
        """Whoever holds the advisory lock with a boundary's number stops that commit just before it is written."""
        connection = await self.pool._database.connect()
        await connection.execute(_WATCHERS)
        for number, (_, event, condition) in enumerate(BOUNDARIES.values()):
            await connection.execute(
                f"""CREATE CONSTRAINT TRIGGER boundary_{number} AFTER {event} INITIALLY DEFERRED FOR EACH ROW
                    WHEN ({condition}) EXECUTE FUNCTION wait_at_commit({number})"""
            )
        await connection.close()

    async def _restart_killed(self):
        """Restart killed processes, which is all that Forgeway asks of an operator or of Docker."""
        while True:
            async with self.restarts:
                for service in (*self.engines, *self.gateways, self.trainer):
                    if not service.alive:
                        service.start()
            await asyncio.sleep(0.5)

    def postgres_processes(self):
        server = psutil.Process(int((self.home / "postgres/data/postmaster.pid").read_text().split()[0]))
        return [server, *server.children()]

    async def sql(self, sql, *values):
        return await fetch_retrying(self.pool, PATIENCE_SECONDS, sql, *values)

    async def until(self, sql, *values):
        while not (rows := await self.sql(sql, *values)):
            await asyncio.sleep(0.05)
        return rows

    async def goes_on(self):
        """Wait until a call made from now on has been trained on, and every process is back at its work."""
        [(now,)] = await self.sql("SELECT greatest(now(), max(created_at)) FROM _calls")  # the clock may step back
        while not await self._has_gone_on(now):
            await asyncio.sleep(0.15)

    async def _has_gone_on(self, since):
        [(live, trained, engines, gateways)] = await self.sql(
            """SELECT live.version, EXISTS (
                   SELECT FROM _groups g JOIN _episodes e ON e.group_id = g.id JOIN _calls c ON c.episode_id = e.id
                   WHERE g.step = live.step AND c.created_at > $1
               ), engines, ARRAY(SELECT pid FROM _processes WHERE role = 'gateway')
               FROM _versions live, _fleet WHERE live.state = 'live'""",
            since,
        )
        serving = [status for status in json.loads(engines).values() if str(live) in status["serves"]]
        return trained and len(serving) == 2 and all(one.process.pid in gateways for one in self.gateways)

    def keep_copy(self, folder):
        """Before a checkpoint is damaged: the checker needs its weights."""
        if folder not in self._whole:
            self._whole[folder] = shutil.copytree(folder, self.home / "whole" / Path(folder).name)

    def whole(self, folder):
        return Path(self._whole.get(folder, folder))
