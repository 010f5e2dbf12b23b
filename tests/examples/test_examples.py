"""Each example's own command, with the model's replies scripted."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.launching import asked
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import environment_of
from tests.support.written_replies import written

ROOT = Path(__file__).parents[2]
FIRST = json.loads((ROOT / "examples/sums.jsonl").read_text().splitlines()[0])


def dry_run(gateway, example, scaffold=None, **variables):
    folders = [*([ROOT / ".venv-scaffolds" / scaffold / "bin"] if scaffold else []), sysconfig.get_path("scripts")]
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    done = subprocess.run(
        [ROOT / "examples" / example / "run.sh", "--dry-run"],
        env=environment_of(gateway.settings, PATH=path, **variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.stdout.endswith("reward 1; nothing was trained\n"), done.stdout + done.stderr


def test_the_plain_script(gateway):
    gateway.engine.say(f"It is {FIRST['answer']}.")
    dry_run(gateway, "plain_script")
    assert FIRST["prompt"] in asked(gateway.engine, gateway.engine.requests[0])


@pytest.mark.scaffolds
@pytest.mark.parametrize(
    ("example", "scaffold"), [("openai_agents", "openai-agents"), ("langgraph_agent", "langgraph")]
)
def test_a_framework_with_a_tool(gateway, example, scaffold):
    gateway.engine.say(written("", "", [("add", '{"a": 1000, "b": 234}')]), f"It is {FIRST['answer']}.")
    dry_run(gateway, example, scaffold)
    assert "1234" in asked(gateway.engine, gateway.engine.requests[1])


@pytest.mark.scaffolds
def test_the_coding_agent(start_gateway, tmp_path):
    fix = "printf 'from statistics import median\\n' > stats.py"
    with ScriptedEngine(max_model_len=65_536) as engine:
        engine.say(written("", "", [("exec_command", json.dumps({"cmd": fix}))]), "Fixed.")
        dry_run(start_gateway(engine=engine), "coding_agent", "codex", SANDBOX="danger-full-access", HOME=str(tmp_path))


def test_the_context_example_can_be_finished_only_with_a_context_action(gateway):
    def reply(body):
        warned = "% full" in asked(gateway.engine, body).rpartition("<|im_start|>user")[2]
        return '<tool_call>{"name": "NAME", "arguments": {}}</tool_call>'.replace(
            "NAME", "drop_results" if warned and manages else "next_page"
        )

    def train():
        line = [sys.executable, ROOT / "examples/context/train.py", "1", "1"]
        return subprocess.run(line, env=environment_of(gateway.settings), capture_output=True, text=True).stdout

    gateway.engine.script, manages = reply, False
    assert "3.00 pages, 0% took a context action, 0 finished" in train()
    manages = True
    assert "100% took a context action, 1 finished" in train()
