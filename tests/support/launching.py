"""Running `forgeway run` and `forgeway eval` as a user does."""

import json
import subprocess
import sys
import uuid

import psutil

from tests.support import quick_agent
from tests.support.stack import command_line, environment_of, run_command

AGENT = [sys.executable, "-I", "-S", quick_agent.__file__, "{prompt}"]
REPLY_AS_REWARD = 'cp "$FORGE_AGENT_STDOUT" "$FORGE_REWARD_FILE"'


def write_tasks(folder, tasks, name=None):
    """`tasks` are rows or ids. The file's name, and so the domain, is new unless it is given."""
    path = folder / f"{name or 'd' + uuid.uuid4().hex[:8]}.jsonl"
    rows = [task if isinstance(task, dict) else {"id": task, "prompt": f"Do {task}."} for task in tasks]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def launch(settings, *arguments, agent=AGENT, command="run", **options):
    return run_command(command, *arguments, "--", *agent, settings=settings, **options)


def start_run(settings, *arguments, agent=AGENT, **variables):
    line = command_line("run", *arguments, "--", *agent)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(line, env=environment_of(settings, **variables), text=True, **streams)


def episodes_of(gateway, path):
    return gateway.sql("SELECT * FROM episodes WHERE domain = $1 ORDER BY started_at, finished_at", path.stem)


def asked(engine, body):
    return engine.tokenizer.decode(body["prompt"], False)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
