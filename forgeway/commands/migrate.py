"""`forgeway migrate`."""

import asyncio

from ..pool import open_pool
from ..settings import Settings, load_settings
from . import options


def migrate(
    config: options.Config = None,
    experiment: options.Experiment = None,
    home: options.Home = None,
    database_url: options.DatabaseUrl = None,
) -> None:
    """Create the experiment's schema, or bring it to this release's format. Gateway and trainer do this too."""
    settings = load_settings(config, {"experiment": experiment, "home": home, "database_url": database_url})
    asyncio.run(_migrate(settings))


async def _migrate(settings: Settings) -> None:
    async with open_pool(settings) as pool:
        print(f"the schema {settings.db_schema} at {pool.database.address} is up to date")
