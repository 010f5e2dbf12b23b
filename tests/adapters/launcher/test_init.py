"""`forgeway init`: its files train as they are, and it overwrites nothing."""

import json
import subprocess
import sys

import pytest

from forgeway.settings import load_settings
from forgeway.up.ports import free_port
from tests.support.stack import environment_of, run_command


def test_the_starter_scores_a_right_answer_and_a_second_init_keeps_what_was_edited(gateway, tmp_path):
    folder = tmp_path / "new" / "project"
    assert run_command("init", folder).returncode == 0
    assert load_settings(folder / "forgeway.toml").train.learning_rate == 4e-4
    first = json.loads((folder / "tasks.jsonl").read_text().splitlines()[0])
    gateway.engine.say(first["answer"])
    arguments = ("tasks.jsonl", "--rollout", "rollout:rollout", "--dry-run")
    done = run_command("run", *arguments, settings=gateway.settings, cwd=folder)
    assert done.stdout.endswith("reward 1; nothing was trained\n"), done.stdout + done.stderr

    (folder / "rollout.py").write_text("mine")
    (folder / "tasks.jsonl").unlink()
    again = run_command("init", cwd=folder)
    assert "kept rollout.py" in again.stdout and "wrote tasks.jsonl" in again.stdout
    assert (folder / "rollout.py").read_text() == "mine"
    assert "cannot write to" in run_command("init", folder / "rollout.py").stderr


NOTEBOOK = """
import asyncio, json, forgeway
from rollout import rollout

async def cell():
    trained = forgeway.train("tasks.jsonl", rollout, max_steps=1, concurrency=32)
    evaluated = forgeway.evaluate([{"prompt": "cups, jars. Last word?", "answer": "jars"}], rollout, samples=1)
    print(json.dumps([trained.step, trained.trained, [(one.version, one.errors) for one in evaluated]]))

asyncio.run(cell())
"""


@pytest.mark.slow
def test_from_a_running_loop_the_starter_starts_the_stack_trains_a_real_model_and_starts_it_again(tmp_path):
    run_command("init", tmp_path)
    variables = environment_of(FORGEWAY_GATEWAY__PORT=str(free_port()), FORGEWAY_ENGINE__PORT=str(free_port()))
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [1, 3, [[0, 0], [1, 0]]]
