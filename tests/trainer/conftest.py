import asyncio
import secrets
from contextlib import AsyncExitStack

import pytest

from forgeway.pool import open_pool
from forgeway.settings import Settings
from tests.support.training import publish, save_byte_model


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def tiny_settings(byte_model, tmp_path):
    train = {"lora_rank": 4, "learning_rate": 1e-2, "groups_per_step": 2}
    return Settings(model=byte_model, home=tmp_path / "home", train=train)


@pytest.fixture
async def new_pool(tiny_settings, database_url):
    """Opens a new experiment, whose versions go live as they come unless `published` is false."""
    async with AsyncExitStack() as stack:

        async def open_new(*, published=True, model=tiny_settings.model, **train):
            values = tiny_settings.model_dump() | {"model": model, "database_url": database_url}
            values |= {"experiment": f"t{secrets.token_hex(6)}", "train": values["train"] | train}
            pool = await stack.enter_async_context(open_pool(Settings(**values)))
            if published:
                stack.callback(asyncio.create_task(publish(pool)).cancel)
            return pool

        yield open_new
