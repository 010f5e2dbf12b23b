from contextlib import AsyncExitStack, ExitStack

import pytest

from forgeway.gateway.engines import fleet, reconciler
from forgeway.gateway.engines.swaps import swap_order
from tests.support.fleet import running_fleet
from tests.support.scripted_engine import ScriptedEngine


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(reconciler, "CHECK_SECONDS", 0.1)
    monkeypatch.setattr(reconciler, "RETRY_SECONDS", {"adapter": 0.3, "full": 120.0})
    monkeypatch.setattr(swap_order, "TURN_SECONDS", 0.4)
    monkeypatch.setattr(swap_order, "SETTLE_SECONDS", 0.1)
    monkeypatch.setattr(fleet, "PINNED_SECONDS", 0.3)
    monkeypatch.setattr(fleet, "START_SECONDS", 30)


@pytest.fixture
def new_engine():
    with ExitStack() as stack:
        yield lambda *faults, **options: stack.enter_context(ScriptedEngine(faults=faults, **options))


@pytest.fixture
def engine(new_engine):
    return new_engine()


@pytest.fixture
async def start(new_engine, new_settings):
    """`await start(engine, …, **{"dotted.key": value})` gives a fleet and its pool; `like=pool` joins an experiment."""
    async with AsyncExitStack() as stack:

        async def start(*engines, like=None, **overrides):
            settings = like.settings if like else new_settings({"engine.urls": [e.url for e in engines], **overrides})
            return await stack.enter_async_context(running_fleet(settings))

        yield start
