"""`forgeway status`."""

import asyncio
import json
import os
from typing import Annotated, Any

import typer

from ..client import Client
from ..settings import Settings
from . import options
from .terminal import printable


@options.shared(*options.POOL)
def status(
    flags: options.Flags,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")] = False,
) -> None:
    """Show the run's progress and what it waits for.

    It reads the database. If FORGEWAY_URL is set and no database is named, it asks that gateway instead.

    Examples:
      forgeway status
      forgeway status --experiment maths --json
    """
    settings = flags.load()
    database_named = settings.database_url or flags.given("home") or flags.given("experiment")
    if os.environ.get("FORGEWAY_URL") and not database_named:
        with Client(admin_key=settings.admin_key.get_secret_value() if settings.admin_key else None) as forge:
            facts = forge.status()
    else:
        facts = asyncio.run(_read(settings))
    print(json.dumps(facts, indent=2) if as_json else printable(_describe(facts)))


async def _read(settings: Settings) -> dict[str, Any]:
    # Imported late: the base install has no database driver, but can still ask a gateway.
    from ..pool import open_pool

    async with open_pool(settings, create=False) as pool:
        return await pool.status()


def _describe(facts: dict[str, Any]) -> str:
    window, metrics = facts["window"], facts["metrics"] or {}
    excluded = facts.get("excluded")  # a gateway of release 0.1.0 does not count them
    reward = f", mean reward {metrics['reward_mean']:.3g}" if "reward_mean" in metrics else ""
    processes = [f"{process['role']} ({process['host']}, {process['pid']})" for process in facts["processes"]]
    lines = [
        ("experiment", f"{facts['experiment']} ({facts['model'] or 'no model yet'})"),
        *([("started from", _describe_start(facts["lineage"]))] if facts.get("lineage") else []),
        ("step", f"{facts['step']}{reward}"),
        ("version", f"{facts['version']} is live, {facts['newest_version']} is the newest"),
        (
            "window",
            f"head {facts['head']}, N {window['capacity']}, W {window['width']}; "
            f"groups: {window['open']} open, {window['finished']} finished, {window['claimed']} claimed",
        ),
        *([("not trained", f"of the latest, {excluded['summary']}")] if excluded and excluded["calls"] else []),
        ("running", ", ".join(processes) or "nothing"),
        ("waiting for", facts["waiting_for"]),
        *(("warning", warning) for warning in facts["warnings"]),
    ]
    return "\n".join(f"{name:<13}{text}" for name, text in lines)


def _describe_start(lineage: dict[str, Any]) -> str:
    if not lineage["copied"]:
        return f"{lineage['init_from']}, which is not yet copied"
    if lineage["source_experiment"]:
        return f"{lineage['source_experiment']}@{lineage['source_version']}"
    return f"the adapter in {lineage['source_path']}"
