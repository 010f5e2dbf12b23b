"""One run of a study: a Forgeway of its own, which starts from the published weights and is deleted afterwards.

Invariant: a run in which an episode ended in an error gives no figures, because they would leave that episode out.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from openai import AsyncOpenAI

import forgeway

FORGEWAY = [sys.executable, "-m", "forgeway"]
DEFAULTS = {
    "window.capacity": 4,
    "window.fraction": 0.5,
    "window.group_size": 8,
    "train.groups_per_step": 3,
    "train.flush_seconds": 1,
    "train.learning_rate": 4e-4,
}
STEPS = """
SELECT step, round(extract(epoch FROM created_at - (SELECT min(created_at) FROM groups WHERE split = 'train')), 1) AS at,
       {metrics}
FROM steps ORDER BY step
"""
GROUPS = """
SELECT g.domain, g.step, avg(e.reward) AS reward
FROM groups g JOIN episodes e ON e.group_id = g.id WHERE g.split = 'train'
GROUP BY g.position, g.domain, g.step ORDER BY g.position
"""

_client = AsyncOpenAI(api_key="each episode has its own")


async def chat(episode, messages, **options):
    """Calls the policy, and returns the message of its reply."""
    client = _client.with_options(base_url=episode.base_url, api_key=episode.api_key)
    completion = await client.chat.completions.create(model=episode.model, messages=messages, **options)
    return completion.choices[0].message


class Lab:
    """A running Forgeway. Tasks and rollout functions are those of `forgeway.train`, but a rollout must be async."""

    def __init__(self, config, settings):
        self.config = config
        self._episodes_in_window = settings["window.capacity"] * settings["window.group_size"]

    def train(self, tasks, rollout):
        """Plays one group of each task, and returns when the last one has been trained on."""
        result = forgeway.train(_numbered(tasks), rollout, concurrency=self._episodes_in_window, config=self.config)
        _refuse_errors(result.errors)

    def evaluate(self, tasks, rollout, *, version="live", samples=1, concurrency=64):
        """The mean of the `reward`, and of each number in the `metadata` that the rollout returns with it."""
        episodes = []

        async def recorded(task, episode):
            returned = await rollout(task, episode)
            episodes.append({"reward": returned["reward"], **returned.get("metadata", {})})
            return returned

        (result,) = forgeway.evaluate(
            _numbered(tasks), recorded, versions=[version], samples=samples, concurrency=concurrency, config=self.config
        )
        _refuse_errors(result.errors)
        return {name: round(fmean(episode[name] for episode in episodes), 4) for name in episodes[0]}

    def steps(self, *metrics):
        """Each step's number, these of its metrics, and `at`: the seconds from the first group to its commit."""
        columns = ", ".join(f"round((metrics ->> '{name}')::numeric, 4) AS {name}" for name in metrics)
        return self.sql(STEPS.format(metrics=columns))

    def groups(self):
        """The training groups in the order of their admission. The `step` of one that was dropped is None."""
        return self.sql(GROUPS)

    def sql(self, query):
        return json.loads(self.command("sql", "--format", "json", query))

    def command(self, *arguments):
        """Runs a `forgeway` command on this run, and returns what it prints."""
        return subprocess.check_output([*FORGEWAY, *arguments, "--config", self.config], text=True)


@contextmanager
def lab(settings, seed):
    """Runs `forgeway up` in a temporary folder. `settings` has dotted keys, as `--set` does."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # for root, Postgres runs as another user
        own = {"home": f"{folder}/home", "gateway.port": _free_port(), "engine.port": _free_port(), "train.seed": seed}
        settings = DEFAULTS | settings | own
        config = Path(folder, "forgeway.toml")
        config.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
        with _serving(config):
            yield Lab(config, settings)


@contextmanager
def _serving(config):
    # The engine and the trainer work at the same time, on tensors that are too small to gain from more threads.
    environment = {"OMP_NUM_THREADS": "1"} | os.environ
    up = subprocess.Popen([*FORGEWAY, "up", "--config", config], env=environment, stdout=subprocess.PIPE, text=True)
    try:
        if not any(line.startswith("Forgeway is serving") for line in up.stdout):
            raise SystemExit(up.wait())
        # Keep reading its output, or it would block once the pipe is full.
        threading.Thread(target=up.stdout.read, daemon=True).start()
        yield
    finally:
        up.terminate()
        up.wait()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def _numbered(tasks):
    """A study may draw the same task twice, and only an id tells the two apart."""
    return [{"id": str(index), **task} for index, task in enumerate(tasks)]


def _refuse_errors(count):
    if count:
        raise SystemExit(f"{count} episodes ended in an error, so this run is not saved; see the lines above")
