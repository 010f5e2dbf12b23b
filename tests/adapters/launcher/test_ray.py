"""`--ray`, on a real cluster of two nodes. The tests share it, and the last of them kills a node."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import forgeway
from forgeway import ForgewayError
from forgeway.adapters.launcher.checks.verifier import fingerprint
from forgeway.adapters.launcher.cluster.worker import Job, Worker
from tests.support.launching import AGENT, REPLY_AS_REWARD, asked, episodes_of, is_alive, launch, start_run, write_tasks
from tests.support.ray_cluster import kill_node, two_nodes
from tests.support.stack import Process, environment_of, eventually
from tests.support.vllm import save_tiny_llama


@pytest.fixture(scope="module")
def cluster(loopback_only):
    home = Path.home()
    with pytest.MonkeyPatch.context() as patch:
        # The cluster has a home of its own, and the tokenizer is cached in ours.
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(home / ".cache/huggingface")))
        with two_nodes() as cluster:
            yield cluster


def node_ids(cluster):
    return {node.node_id for node in cluster.list_all_nodes()}


@pytest.mark.parametrize("address", ["local", "", "head", "ray://head:10001"])
def test_an_address_that_names_no_running_cluster_is_refused(address):
    with pytest.raises(ForgewayError, match="must be `auto`, or the HOST:PORT"):
        forgeway.train([{"id": "a"}], lambda task, episode: 1, ray=address)


def test_a_node_that_lacks_what_the_run_needs_says_what(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "agent.py"
    script.write_text("the launcher's")
    job = Job(version=forgeway.__version__, folder=tmp_path, open_files=0, files={script: fingerprint([script])})

    def refusal(job):
        with pytest.raises(ForgewayError) as raised:
            asyncio.run(Worker().prepare(job))
        return str(raised.value)

    assert "install 0.0.1" in refusal(replace(job, version="0.0.1"))
    assert "No module named 'absent'" in refusal(replace(job, rollouts=[b"cabsent\nrollout\n."]))
    assert "agent.py differs" in refusal(replace(job, files={script: {"agent.py": "another digest"}}))
    script.unlink()
    assert "agent.py is missing" in refusal(job)


SCRIPT = """
import sys, httpx, forgeway

async def rollout(task, episode):
    if task["id"] == "b":
        raise KeyError("mine")
    async with httpx.AsyncClient(headers={"authorization": f"Bearer {episode.api_key}"}) as client:
        body = {"model": episode.model, "messages": [{"role": "user", "content": task["prompt"]}]}
        reply = await client.post(f"{episode.base_url}/chat/completions", json=body)
    return reply.json()["choices"][0]["message"]["content"] == "ok"

forgeway.evaluate(sys.argv[1], rollout, versions=[0], samples=2, ray=sys.argv[2])
"""


@pytest.mark.ray
def test_a_scripts_function_is_played_on_both_nodes(gateway, cluster, tmp_path):
    tasks = write_tasks(tmp_path, "ab")
    line = [sys.executable, "-c", SCRIPT, tasks, cluster.address]
    done = subprocess.run(line, env=environment_of(gateway.settings), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    episodes = episodes_of(gateway, tasks)
    assert Counter((one["task"], one["reward"], one["error"]) for one in episodes) == {
        ("a", 1, None): 2,
        ("b", None, "the rollout function raised KeyError: 'mine'"): 2,
    }
    assert {one["metadata"]["ray_node"] for one in episodes} == node_ids(cluster)


@pytest.mark.ray
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_on_the_nodes_when_the_launcher_is_stopped(gateway, cluster, tmp_path, number):
    (tmp_path / "pids").mkdir()
    agent = [*AGENT, 'setsid sleep 300 & echo "$FORGE_WORKDIR" > "$OUT/pids/$!"; wait']
    arguments = (write_tasks(tmp_path, "a"), "--group-size", 2, "--ray", cluster.address, "--verify", "true")
    teardown = ("--teardown", 'touch "$OUT/ended-$FORGE_EPISODE"')
    with start_run(gateway.settings, *arguments, *teardown, agent=agent, OUT=str(tmp_path)) as running:
        try:
            eventually(lambda: running.poll() or sum(bool(one.read_text()) for one in tmp_path.glob("pids/*")) == 2)
        finally:
            running.send_signal(number)
        output = running.stdout.read()
    workdirs = {int(one.name): Path(one.read_text().strip()) for one in tmp_path.glob("pids/*")}
    assert len(workdirs) == 2, output
    assert "Traceback" not in output
    eventually(lambda: not any(is_alive(pid) or workdir.exists() for pid, workdir in workdirs.items()), 60)
    assert len(list(tmp_path.glob("ended-*"))) == 2


@pytest.mark.ray
def test_a_gateway_that_the_nodes_cannot_reach_stops_the_run_with_the_setting_to_change(
    cluster, start_gateway, tmp_path
):
    gateway = start_gateway({"gateway.public_url": "http://127.0.0.1:1"})
    done = launch(gateway.settings, write_tasks(tmp_path, "a"), "--dry-run", "--ray", cluster.address)
    assert done.returncode == 1
    assert "cannot reach the gateway at http://127.0.0.1:1" in done.stderr
    assert "gateway.public_url" in done.stderr


@pytest.mark.ray
def test_a_run_that_loses_a_node_ends_by_itself_and_trains_each_task_once(cluster, start_gateway, tmp_path):
    train = {"train.groups_per_step": 7, "train.flush_seconds": 1, "train.lora_rank": 2, "window.group_size": 2}
    window = {"window.capacity": 16, "window.fraction": 1}
    gateway = start_gateway({"model": str(save_tiny_llama(tmp_path / "model")), **window, **train})
    replies = {}
    gateway.engine.script = lambda body: next(replies.setdefault(asked(gateway.engine, body), itertools.cycle("01")))
    tasks = write_tasks(tmp_path, "abcdefghijklmn")
    # Each agent waits for the kill, so the lost node has 12 episodes: more than the errors in a row that stop a run.
    agent = [*AGENT, 'echo "$FORGE_EPISODE" >> "$OUT/played"; until [ -e "$OUT/go" ]; do sleep 1; done']
    arguments = (tasks, "--concurrency", 24, "--ray", cluster.address, "--verify", REPLY_AS_REWARD)
    played, (second_node,) = tmp_path / "played", cluster.worker_nodes
    played.touch()

    with (
        Process(gateway.settings, "trainer"),
        start_run(gateway.settings, *arguments, agent=agent, OUT=str(tmp_path)) as running,
    ):
        try:
            eventually(lambda: running.poll() or len(played.read_text().split()) == 24)
            orphans = kill_node(second_node)
            eventually(lambda: running.poll() or sum(bool(one["error"]) for one in episodes_of(gateway, tasks)) >= 12)
            (tmp_path / "go").touch()
            output, _ = running.communicate(timeout=240)
        finally:
            running.kill()
    assert running.returncode == 0, output
    assert "Ray: 2 workers on 2 nodes" in output

    trained = gateway.sql("SELECT task FROM groups WHERE state = 'trained'")
    assert sorted(group["task"] for group in trained) == list("abcdefghijklmn"), output
    episodes = episodes_of(gateway, tasks)
    assert set(Counter(played.read_text().split()).values()) == {1}
    assert max(one["num_calls"] for one in episodes) == 1
    errors = [one["error"] for one in episodes if one["state"] != "scored"]
    assert len(errors) >= 12
    assert all(f"({second_node.node_id[:8]}) was lost" in error for error in errors)
    assert {one["metadata"]["ray_node"] for one in episodes if one["state"] == "scored"} == {cluster.head_node.node_id}
    assert orphans
    eventually(lambda: not any(is_alive(process.pid) for process in orphans), 30)
