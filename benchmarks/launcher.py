"""What does an episode of `forgeway.train` cost the launcher? `python -m benchmarks.launcher [--episodes 2000]`

A real gateway and Postgres, and a scripted engine. The launcher is a process of its own, and all of its CPU time during
`train` is counted. That includes the rollout function, which makes one call over a bare socket. No episode makes its
call until `concurrency` of them have started, so that many are known to have run at once.
"""

import argparse
import asyncio
import json
import random
import resource
import socket
import subprocess
import sys
import threading
import time
from contextlib import redirect_stdout
from pathlib import Path
from urllib.parse import urlsplit

import forgeway

GROUP_SIZE = 8
FEW = 64


def _request(episode):
    url = urlsplit(episode.base_url)
    body = json.dumps({"model": episode.model, "messages": [{"role": "user", "content": "Hello."}]})
    head = (
        f"POST {url.path}/chat/completions HTTP/1.0\r\nHost: {url.netloc}\r\nContent-Type: application/json\r\n"
        f"Authorization: Bearer {episode.api_key}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return (url.hostname, url.port), (head + body).encode()


def _rollout(kind, concurrency):
    started = set()
    all_started = asyncio.Event() if kind == "async" else threading.Event()

    def arrive(episode):
        started.add(episode.id)
        if len(started) >= concurrency:
            all_started.set()
        return _request(episode)

    async def asynchronous(task, episode):
        address, request = arrive(episode)
        await all_started.wait()
        reader, writer = await asyncio.open_connection(*address)
        writer.write(request)
        await reader.read()
        writer.close()
        return random.random()

    def plain(task, episode):
        address, request = arrive(episode)
        all_started.wait()
        with socket.create_connection(address) as connection, connection.makefile("rb") as reply:
            connection.sendall(request)
            reply.read()
        return random.random()

    return asynchronous if kind == "async" else plain


def launch(kind, concurrency, episodes):
    """Runs in the launcher's process, and prints one row."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))  # as in a shell
    tasks = [{"id": number, "domain": f"{kind}-{concurrency}"} for number in range(episodes // GROUP_SIZE)]
    train = forgeway.train  # the imports are not counted
    start = time.process_time()
    with redirect_stdout(sys.stderr):
        result = train(tasks, _rollout(kind, concurrency), group_size=GROUP_SIZE, concurrency=concurrency)
    played = result.groups * GROUP_SIZE
    milliseconds = 1000 * (time.process_time() - start) / played
    # Not `getrusage`, whose peak includes that of the process which started this one.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    print(f"{kind:<9}{concurrency:>8,}{played:>10,}{result.errors:>8}{milliseconds:>16.2f}{peak:>10.0f}")


def main():
    # Imported here, so that the launcher's process does not hold these libraries.
    from benchmarks.served import served
    from forgeway.up.open_files import allow_open_files
    from tests.support.scripted_engine import ScriptedEngine
    from tests.support.stack import environment_of

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000)
    episodes = parser.parse_args().episodes // GROUP_SIZE * GROUP_SIZE
    allow_open_files(episodes + 1024)  # for the scripted engine
    print(
        f"{'function':<9}{'at once':>8}{'episodes':>10}{'errors':>8}{'ms an episode':>16}{'peak MiB':>10}", flush=True
    )
    with ScriptedEngine() as engine, served(engine) as stack:
        for concurrency in (min(FEW, episodes), episodes):
            for kind in ("async", "plain"):
                code = f"from benchmarks.launcher import launch; launch({kind!r}, {concurrency}, {episodes})"
                subprocess.run([sys.executable, "-c", code], env=environment_of(stack.gateway.settings), check=True)
                engine.requests.clear()


if __name__ == "__main__":
    main()
