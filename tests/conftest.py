"""One real Postgres for the whole run, and an experiment of its own for each test."""

import gc
import ssl
import uuid
from functools import cache

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from forgeway.pool import EmbeddedPostgres, open_pool
from forgeway.up.imports import long_lived_imports
from tests.support.network import loopback_only  # noqa: F401 (a fixture)
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import Gateway, make_settings, query

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.set_threshold(20_000)  # some tests import torch only as they run
    with long_lived_imports():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _certificates_are_read_once():
    """Each new HTTP client reads the same file of certificates, which takes longer than most tests do."""
    create, create_once = ssl.create_default_context, cache(ssl.create_default_context)

    def create_context(*arguments, **options):
        return (create_once if options.get("cafile") else create)(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ssl, "create_default_context", create_context)
        yield


@pytest.fixture(scope="session")
def database_url(tmp_path_factory):
    with EmbeddedPostgres(tmp_path_factory.mktemp("postgres")) as postgres:
        # This server is never killed, so it need not wait for the disk.
        query(postgres.url, "public", "ALTER SYSTEM SET fsync = off")
        query(postgres.url, "public", "SELECT pg_reload_conf()")
        yield postgres.url


@pytest.fixture(scope="session")
def new_settings(database_url, tmp_path_factory):
    """Makes the settings of a new experiment. Keys are dotted: `new_settings({"window.capacity": 2})`."""

    def make(overrides=None):
        own = {"experiment": f"t{uuid.uuid4().hex[:12]}", "home": tmp_path_factory.mktemp("home")}
        return make_settings({"database_url": database_url, **own, **(overrides or {})})

    return make


@pytest.fixture
def settings(new_settings):
    return new_settings()


@pytest.fixture
async def pool(settings):
    async with open_pool(settings) as pool:
        yield pool


@pytest.fixture
def start_gateway(new_settings):
    """Starts a gateway process of a new experiment, on a scripted engine unless `engine.urls` is given."""
    started = []

    def start(overrides=None, *, engine=None, wait=True):
        overrides = overrides or {}
        if engine is None and "engine.urls" not in overrides:
            engine = ScriptedEngine(**({"model": overrides["model"]} if "model" in overrides else {})).__enter__()
            started.append(engine)
        urls = {"engine.urls": [engine.url]} if engine else {}
        started.append(Gateway(new_settings(urls | overrides), engine))
        return started[-1].start(wait=wait)

    yield start
    for one in reversed(started):
        one.__exit__()


@pytest.fixture(scope="session")
def _shared_gateway(new_settings):
    with ScriptedEngine() as engine:
        overrides = {"engine.urls": [engine.url], "window.capacity": 100_000}
        with Gateway(new_settings(overrides), engine).start() as gateway:
            yield gateway


@pytest.fixture
def gateway(_shared_gateway):
    """A gateway process that many tests share, as starting one takes seconds. `gateway.engine` is scripted."""
    engine = _shared_gateway.engine
    engine.requests.clear()
    engine._replies.clear()
    engine.script = lambda body: "ok"
    return _shared_gateway
