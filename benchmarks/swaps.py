"""How long a new call waits during a swap of full weights, if the engine is drained and if its replies are kept.

    python -m benchmarks.swaps [--engine built-in]

A tiny random model is in the middle of four long replies when a version is committed. The new call, for one token, is
made as soon as the engine is closed to new calls. With `engine.shared_cache` set, the same engine is drained.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from forgeway.pool import EmbeddedPostgres
from forgeway.settings import Settings
from tests.support.fleet import call, commit_version, holding, running_fleet, until
from tests.support.reference_logprobs import load, probe_of, prompt_of
from tests.support.stack import make_settings
from tests.support.vllm import running_builtin, running_vllm, save_tiny_llama

FULL = {"train": {"lora_rank": 0}}
CONTEXT = 2048
REPLIES, REPLY_TOKENS, SWAPS = 4, 1000, 3


async def measure(settings: Settings, folders: list[Path]) -> str:
    """A row with the medians of the new call's wait, and of the time from the commit until that call's token."""
    base, waits, releases = load(settings.model), [], []
    async with running_fleet(settings) as (fleet, pool):
        await call(fleet, max_tokens=1)
        for folder in folders:
            probe = probe_of(load(folder), base)
            streams: list[list[Any]] = [[] for _ in range(REPLIES)]
            long = {"stream": True, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
            replies = [
                asyncio.create_task(call(fleet, prompt_of(300, at), chunks=chunks, **long))
                for at, chunks in enumerate(streams)
            ]
            await until(lambda streams=streams: all(streams))
            committed = time.monotonic()
            version = await commit_version(pool, lora_rank=0, folder=folder, probe=probe)
            await until(lambda: holding(fleet) == [[]])
            asked = time.monotonic()
            new = await call(fleet, max_tokens=1)
            waits.append(time.monotonic() - asked)
            releases.append(time.monotonic() - committed)
            assert new.version == version
            for reply in replies:
                reply.cancel()
            await asyncio.wait(replies)
    return f"{statistics.median(waits):.2f} s | {statistics.median(releases):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=["vllm", "built-in"], default="vllm")
    on_vllm = parser.parse_args().engine == "vllm"
    with tempfile.TemporaryDirectory() as home, EmbeddedPostgres(Path(home)) as postgres:
        base, *trained = (
            save_tiny_llama(Path(home, str(seed)), seed, max_position_embeddings=CONTEXT) for seed in range(SWAPS + 1)
        )
        process = (
            running_vllm(base, "--max-model-len", str(CONTEXT), settings=FULL) if on_vllm else running_builtin(base)
        )
        with process as engine:
            print("| Swap | A new call waits | From the commit to the version's first token |")
            for name in ("drained", "kept"):
                own = {"home": home, "database_url": postgres.url, "experiment": name, "model": str(base)}
                own |= {"engine.urls": [engine.url], "engine.shared_cache": name == "drained", **FULL}
                print(f"| {name} | {asyncio.run(measure(make_settings(own), trained))} |", flush=True)


if __name__ == "__main__":
    main()
