"""A gateway's fleet inside the test's own process, and versions committed as a trainer commits them."""

import asyncio
import time
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, dataclass
from functools import cache

from forgeway import jsontext
from forgeway.gateway.engines import Fleet, Generation
from forgeway.gateway.text import Codec
from forgeway.pool import open_pool
from tests.support.scripted_engine import SMOLLM2, save_scripted_version

PROMPT = list(range(1000, 1040))


@cache
def codec():
    return Codec.load(SMOLLM2, template_kwargs={})


@asynccontextmanager
async def running_fleet(settings):
    async with open_pool(settings) as pool:
        fleet = Fleet(pool, codec())
        async with fleet.running():
            yield fleet, pool


@dataclass
class Reply:
    version: int
    ids: list[int]
    logprobs: list[float]
    chunks: list
    spans: list


def generation(
    prompt=PROMPT, *, stream=False, episode="e", group=None, position=None, shared=0, top_logprobs=0, **sampling
):
    return Generation(
        prompt_ids=list(prompt),
        sampling={"temperature": 1.0, "max_tokens": 64, **sampling},
        stream=stream,
        episode_id=episode,
        group_id=group,
        position=position,
        shared_tokens=shared,
        top_logprobs=top_logprobs,
    )


async def call(fleet, *prompt, version=None, chunks=None, **options):
    """The list `chunks` gets each chunk as it comes."""
    chunks = [] if chunks is None else chunks
    async with (
        fleet.dispatch(version) as dispatch,
        aclosing(dispatch.generate(generation(*prompt, **options))) as stream,
    ):
        async for chunk in stream:
            chunks.append(chunk)
    ids = [token for chunk in chunks for token in chunk.ids]
    logprobs, spans = [logprob for chunk in chunks for logprob in chunk.logprobs], dispatch.version_spans(len(ids))
    return Reply(min((span.version for span in spans), default=dispatch.version), ids, logprobs, chunks, spans)


async def commit_version(pool, *, lora_rank=8, folder=None, probe=None):
    """With no folder, scripted weights that are named `v` and the version's number."""
    number = (await pool.versions.newest()).version + 1
    folder = folder or pool.settings.weights_dir / f"v{number}"
    probe = probe or save_scripted_version(folder, f"v{number}")
    await pool._database.fetch(
        """INSERT INTO _versions (version, parent, step, state, path, lora_rank, probe)
           VALUES ($1, $1 - 1, $1, 'pending', $2, $3, $4)""",
        *(number, str(folder), lora_rank, jsontext.jsonb(asdict(probe))),
    )
    return number


async def states(pool):
    return [row["state"] for row in await pool._database.fetch("SELECT state FROM versions ORDER BY version")]


async def until(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (await value if asyncio.iscoroutine(value := condition()) else value):
        assert time.monotonic() < give_up, "the condition never held"
        await asyncio.sleep(0.02)


async def reaches(pool, version, state, seconds=60):
    async def there():
        return (await pool.versions.get(version)).state == state

    await until(there, seconds)


async def release(fleet, pool, seconds=60, **options):
    """Commit a version and wait until it is live."""
    number = await commit_version(pool, **options)
    await until(lambda: fleet.live_version == number, seconds)
    return number


def holding(fleet):
    return [engine["versions"] for engine in fleet.report()["engines"]]
