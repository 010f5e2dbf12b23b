"""What `train.checkpoint_every` saves: the bytes that a step writes, and the time until its weights are served.

A real trainer, gateway, engine and Postgres run a random model. The clock starts when the optimizer's update returns, and
stops when an agent has its first token from the new version.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import httpx

from forgeway.pool import EmbeddedPostgres, open_pool
from forgeway.pool.db.disk import folder_bytes
from forgeway.trainer.learner import Learner
from forgeway.up.ports import free_port
from tests.support.stack import ADMIN_KEY, Gateway, Process, make_settings
from tests.support.training import add_group, random_group, rows, run_trainer, save_byte_model

SHAPE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 8}
ONE_TOKEN = {"model": "policy", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--every", type=int, nargs="+", default=[1, 5], help="the values of train.checkpoint_every")
    parser.add_argument("--steps", type=int, default=10, help="for each value; a multiple of it")
    parser.add_argument("--lora-rank", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, EmbeddedPostgres(Path(folder)) as postgres:
        port = free_port()
        values = {
            "home": folder,
            "database_url": postgres.url,
            "model": save_byte_model(Path(folder, "model"), **SHAPE),
        }
        values |= {"engine.port": port, "train.lora_rank": options.lora_rank, "train.groups_per_step": 1}
        with Process(make_settings(values), "engine"):
            settings = make_settings(values | {"engine.urls": [f"http://127.0.0.1:{port}"]})
            with Gateway(settings).start() as gateway:
                asyncio.run(compare(settings, gateway.url, options))


async def compare(settings, url, options):
    print("| `checkpoint_every` | MB a step, mean | Seconds to the first token, mean | At a checkpoint | Otherwise |")
    print("|---|---|---|---|---|")
    client = httpx.AsyncClient(
        base_url=url, headers={"authorization": f"Bearer {ADMIN_KEY}"}, timeout=120, trust_env=False
    )
    async with open_pool(settings) as pool, client as agent:
        for index, every in enumerate(options.every):
            numbers = range(index * options.steps + 1, (index + 1) * options.steps + 1)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(run_trainer(settings, checkpoint_every=every, max_steps=numbers[-1]))
                steps = [await measure_step(pool, agent, number) for number in numbers]
            sizes, seconds, _ = zip(*steps, strict=True)
            by_kind = [[took for _, took, checkpoint in steps if checkpoint == kind] for kind in (True, False)]
            cells = [f"{statistics.fmean(sizes) / 1e6:,.1f}", f"{statistics.fmean(seconds):.2f}"]
            cells += [f"{statistics.median(some):.2f}" if some else "" for some in by_kind]
            print(f"| {every} | {' | '.join(cells)} |", flush=True)


async def measure_step(pool, agent, number):
    """The bytes of its folder, the seconds until it was served, and whether it is a checkpoint."""
    update, ended = Learner.update, []

    def noting_its_end(learner, learning_rate):
        update(learner, learning_rate)
        ended.append(time.monotonic())

    with patch.object(Learner, "update", noting_its_end):
        await add_group(pool, random_group(number, episodes=2, turns=1))
        async with asyncio.timeout(300):
            while (live := await pool.versions.live()).version < number:
                await asyncio.sleep(0.02)
    served = None
    while served != number:
        reply = (await agent.post(f"/e/step-{number}/v1/chat/completions", json=ONE_TOKEN)).raise_for_status()
        seconds = time.monotonic() - ended[0]
        [(served,)] = await rows(pool, f"SELECT version FROM calls WHERE id = '{reply.json()['id']}'")
    print(f"step {number}: served after {seconds:.2f} s", file=sys.stderr)
    return folder_bytes(Path(live.path)), seconds, live.checkpoint


if __name__ == "__main__":
    main()
