"""Other RL gateways, started from an environment of their own with their default stores."""

import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from forgeway.up.ports import free_port
from tests.support.stack import ADMIN_KEY, eventually

Post = Callable[[str, Any], Awaitable[Any]]


class Peer(NamedTuple):
    name: str
    url: str
    pid: int
    open_episode: Callable[[Post, int], Awaitable[str]]
    """Gives an episode's base URL."""


@contextmanager
def agent_lightning(environment: Path, engine_url: str) -> Iterator[Peer]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    async def open_episode(post: Post, number: int) -> str:
        await post(f"{url}/api/rollouts", [{"input": "", "rollout_id": f"r{number}"}])
        return f"{url}/proxy/rollout/r{number}/attempt/0/mode/train/openai/v1"

    options = ["host=127.0.0.1", f"port={port}", f"key={ADMIN_KEY}", "default_proxy.model_name=policy"]
    with _running([environment.absolute() / "bin/agl-server", *options], url) as pid:
        model = [{"model": "policy", "endpoint": f"{engine_url}/v1"}]
        httpx.post(f"{url}/api/models", json=model, headers={"authorization": f"Bearer {ADMIN_KEY}"}).raise_for_status()
        yield Peer("Agent Lightning", url, pid, open_episode)


@contextmanager
def rllm(environment: Path, engine_url: str) -> Iterator[Peer]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    async def open_episode(_: Post, number: int) -> str:
        return f"{url}/sessions/s{number}/v1"

    options = [
        "--host=127.0.0.1",
        f"--port={port}",
        f"--worker={engine_url}/v1",
        "--store=sqlite",
        "--db-path=traces.db",
    ]
    with _running([environment.absolute() / "bin/rllm-model-gateway", *options], url) as pid:
        yield Peer("rLLM", url, pid, open_episode)


PEERS = (agent_lightning, rllm)


@contextmanager
def _running(command: list[Any], url: str) -> Iterator[int]:
    def answers() -> bool:
        assert process.poll() is None, f"{command[0]} did not start"
        try:
            return bool(httpx.get(url).status_code)
        except httpx.TransportError:
            return False

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=folder, **quiet) as process:
        try:
            eventually(answers)
            yield process.pid
        finally:
            process.kill()
