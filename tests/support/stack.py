"""Real Forgeway processes for tests, and plain SQL against their database."""

import asyncio
import json
import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import httpx

from forgeway import Client
from forgeway.home import local_url
from forgeway.settings import as_environment, load_settings
from forgeway.up.ports import free_port
from tests.support.forked import command_line, start_command

ADMIN_KEY = "test-admin-key"


def make_settings(overrides):
    return load_settings(Path(os.devnull), {"admin_key": ADMIN_KEY, "gateway.port": free_port(), **overrides})


def query(url, schema, sql, *values):
    """Rows as dicts, from sync and async tests alike."""

    async def fetch():
        connection = await asyncpg.connect(url, server_settings={"search_path": f'"{schema}"'})
        try:
            await connection.set_type_codec("jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
            return [dict(row) for row in await connection.fetch(sql, *values)]
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, fetch()).result()


def rows(settings, sql, *values):
    return query(settings.database_url.get_secret_value(), settings.db_schema, sql, *values)


def eventually(condition, seconds=120):
    """The first true value of `condition()`."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.05)
    return value


def environment_of(settings=None, **variables):
    return {**os.environ, **(as_environment(settings) if settings else {}), **variables}


def run_command(*arguments, settings=None, cwd=None, input=None, timeout=300, **variables):
    """Run `forgeway ...` to its end."""
    options = {"env": environment_of(settings, **variables), "cwd": cwd}
    if input is not None:
        line = command_line(*arguments)
        return subprocess.run(line, input=input, timeout=timeout, capture_output=True, text=True, **options)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = start_command(arguments, stdout=stdout, stderr=stderr, **options)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(process.args, status, stdout.read(), stderr.read())


class Process:
    """One `forgeway` command that keeps running. It can be stopped, killed and started again."""

    def __init__(self, settings, *arguments, **variables):
        self.settings = settings
        self._arguments = arguments
        self._variables = variables
        settings.home.mkdir(parents=True, exist_ok=True)
        self._log = settings.home / f"{arguments[0]}-{id(self)}.log"
        self.process = None

    @property
    def log(self):
        return self._log.read_text()

    def start(self):
        with self._log.open("a") as log:
            options = {"env": environment_of(self.settings, **self._variables), "stdout": log, "stderr": log}
            if self.process is None:
                self.process = start_command(self._arguments, **options)
            else:  # forks share the seed of Python's hashes, and a restart must not depend on that
                self.process = subprocess.Popen(command_line(*self._arguments), **options)
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise

    def kill(self):
        self.stop(signal.SIGKILL)

    def __enter__(self):
        return self if self.process else self.start()

    def __exit__(self, *_):
        if self.process:
            self.stop()


class Gateway(Process):
    def __init__(self, settings, engine=None, command="gateway", **variables):
        super().__init__(settings, command, **variables)
        self.engine = engine
        self.url = local_url(settings)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        """With no key."""
        self.admin = httpx.Client(
            base_url=self.url, headers={"authorization": f"Bearer {ADMIN_KEY}"}, timeout=120, trust_env=False
        )

    def start(self, wait=True):
        super().start()
        if wait:
            try:
                eventually(self.healthy, 180)
            except BaseException:
                self.kill()
                raise
        return self

    def healthy(self):
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False

    def client(self):
        return Client(self.url, ADMIN_KEY)

    def openai(self, episode=None, *, api_key="none", **options):
        """An OpenAI client on the bare `/v1`, on a named episode (a str), or on a group's episode."""
        import openai

        base_url = f"{self.url}/v1" if episode is None else f"{self.url}/e/{episode}/v1"
        if hasattr(episode, "base_url"):
            base_url, api_key = episode.base_url, episode.api_key
        return openai.OpenAI(base_url=base_url, api_key=api_key, **{"max_retries": 0, **options})

    def sql(self, sql, *values):
        return rows(self.settings, sql, *values)

    def calls(self, episode_id):
        """An episode's calls in order, each with its whole `prompt`."""
        sql = "SELECT *, prompt_ids(id) AS prompt FROM calls WHERE episode_id = $1 ORDER BY created_at"
        return self.sql(sql, episode_id)

    def __exit__(self, *_):
        self.http.close()
        self.admin.close()
        super().__exit__()
