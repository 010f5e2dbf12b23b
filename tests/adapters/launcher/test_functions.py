"""`forgeway.train`, `forgeway.evaluate` and `--rollout`: episodes that a Python function plays."""

import _thread
import asyncio
import itertools
import json
import math
import subprocess
import sys
import threading
import uuid
from collections import Counter
from fractions import Fraction

import httpx
import numpy as np
import pytest

import forgeway
from forgeway.adapters.launcher.rollout import verdict_of
from forgeway.adapters.launcher.tasks import environments, sources
from forgeway.adapters.launcher.tasks.files import RowFormat
from forgeway.settings import as_environment
from forgeway.up.imports import load_function
from tests.support.launching import asked, episodes_of, launch, write_tasks
from tests.support.stack import environment_of, eventually, run_command

PLAIN_HTTP = {"trust_env": False, "verify": False}


@pytest.fixture
def gateway(gateway, monkeypatch):
    """The shared gateway, which this process finds as a user's script would."""
    for name, value in as_environment(gateway.settings).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("forgeway.adapters.launcher.training.TRAINER_GRACE_SECONDS", 0)
    monkeypatch.setattr("forgeway.adapters.launcher.training.POLL_SECONDS", 0.02)
    return gateway


def request(task, episode):
    return {
        "url": f"{episode.base_url}/chat/completions",
        "headers": {"authorization": f"Bearer {episode.api_key}"},
        "json": {"model": episode.model, "messages": [{"role": "user", "content": task["id"]}]},
    }


def ask(task, episode):
    return httpx.post(**request(task, episode), **PLAIN_HTTP).json()["choices"][0]["message"]["content"]


def new_tasks(ids, **fields):
    domain = "d" + uuid.uuid4().hex[:8]
    return [{"id": one, "domain": domain, **fields} for one in ids]


def stored(gateway, tasks):
    return gateway.sql("SELECT * FROM episodes WHERE domain = $1 ORDER BY task, reward", tasks[0]["domain"])


def test_a_plain_function_is_scored_by_what_it_returns_and_the_same_call_resumes(gateway):
    replies = {}
    gateway.engine.script = lambda body: next(replies.setdefault(asked(gateway.engine, body), itertools.cycle("01")))
    tasks = new_tasks("ab", seen=[], weight=Fraction(1, 2))

    def rollout(task, episode):
        task["seen"].append(episode.id)
        return {"reward": int(ask(task, episode)) * task["weight"], "metadata": {"seen": np.int64(len(task["seen"]))}}

    first = forgeway.train(iter(tasks), rollout, group_size=2, eval_tasks=new_tasks("x", seen=[], weight=1), samples=2)
    assert (first.groups, first.errors, first.reward) == (2, 0, 0.25)
    assert [(one.version, one.reward.mean) for one in first.evaluations] == [(0, 0.5)]
    episodes = [(one["task"], one["reward"], one["metadata"]["seen"]) for one in stored(gateway, tasks)]
    assert episodes == [("a", 0, 1), ("a", 0.5, 1), ("b", 0, 1), ("b", 0.5, 1)]
    assert forgeway.train(tasks[::-1], rollout, group_size=2, epochs=2).groups == 4
    assert len(stored(gateway, tasks)) == 8


async def test_inside_a_running_loop_one_async_client_serves_call_after_call(gateway, tmp_path):
    client = httpx.AsyncClient(**PLAIN_HTTP)
    tasks = new_tasks("ab")

    async def rollout(task, episode):
        return (await client.post(**request(task, episode))).is_success

    for function in (rollout, lambda task, episode: rollout(task, episode)):
        before, after = forgeway.evaluate(tasks, function, samples=1, report=tmp_path / "report.json")
        assert (before.version, before.reward.mean, before.errors, after) == (0, 1, 0, before)
    assert json.loads((tmp_path / "report.json").read_text())["versions"][0]["reward"]["tasks"] == 2


@pytest.mark.parametrize("is_async", [False, True])
def test_whatever_goes_wrong_in_a_function_fails_its_episode_alone_and_is_shown(gateway, capsys, is_async):
    released = threading.Event()
    endings = {
        "raises": (lambda: {}["answer"], "raised KeyError: 'answer'"),
        "exits": (lambda: sys.exit(3), "raised SystemExit: 3"),
        "stops": (lambda: next(iter(())), "StopIteration"),
        "forgets": (lambda: None, "returned None: the reward is not a number"),
        "huge": (lambda: 1e300, "the rollout function's result was refused"),
        "hangs": (lambda: asyncio.sleep(60) if is_async else released.wait(), "ran out of time after 1.5 s"),
        "silent": (lambda: 1, "made no call"),
        "works": (lambda: 1, None),
    }

    def plain(task, episode):
        if task["id"] == "works":
            ask(task, episode)
        return endings[task["id"]][0]()

    async def asynchronous(task, episode):
        return await plain(task, episode) if task["id"] == "hangs" else plain(task, episode)

    tasks = new_tasks(endings)
    (result,) = forgeway.evaluate(tasks, asynchronous if is_async else plain, versions=0, samples=1, timeout=1.5)
    released.set()
    assert (result.reward.mean, result.errors) == (1, len(endings) - 1)
    for episode in stored(gateway, tasks):
        wanted = endings[episode["task"]][1]
        assert wanted in episode["error"] if wanted else episode["state"] == "scored"
    assert '{}["answer"]' in capsys.readouterr().out


def test_an_exit_in_a_task_that_the_function_started_fails_its_episode_alone(gateway):
    async def agent(task, episode):
        return len(ask(task, episode)) if task["id"] == "works" else sys.exit(3)

    async def rollout(task, episode):
        return await asyncio.create_task(agent(task, episode))

    tasks = new_tasks(["exits", "works"])
    forgeway.evaluate(tasks, rollout, versions=0, samples=1, concurrency=1, timeout=10)
    exits, works = stored(gateway, tasks)
    assert ("raised SystemExit: 3" in exits["error"], works["reward"]) == (True, 2)


@pytest.mark.parametrize(
    ("returned", "problem"),
    [
        ("1", "not a number"),
        ([1], "not a number"),
        (math.nan, "not finite"),
        (10**400, "not a number"),
        ({"reward": -math.inf}, "not finite"),
        ({"score": 1}, "'score' is not one of its keys"),
        ({"reward": 1, "metadata": [1]}, "metadata is not a dict"),
        ({"reward": 1, "metadata": {"lock": threading.Lock()}}, "cannot be stored"),
        ({"reward": 1, "error": "the judge is down"}, "the judge is down"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_return_value_without_a_finite_reward_is_an_error(returned, problem):
    assert problem in verdict_of(returned).error


def test_any_kind_of_number_is_a_reward():
    numbers = (True, 1, np.float32(1), np.True_, Fraction(1), {"reward": 1})
    assert [verdict_of(number).reward for number in numbers] == [1.0] * len(numbers)


def test_an_interrupt_unwinds_the_rollouts_fails_their_episodes_and_frees_the_run(gateway):
    tasks, started, cleaned_up = new_tasks("a"), [], []

    async def rollout(task, episode):
        if cleaned_up:
            return len(ask(task, episode))
        started.append(episode.id)
        try:
            if len(started) == 2:
                _thread.interrupt_main()
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.05)
            cleaned_up.append(episode.id)

    with pytest.raises(KeyboardInterrupt):
        forgeway.train(tasks, rollout, group_size=2)
    assert sorted(cleaned_up) == sorted(started)
    assert [one["state"] for one in stored(gateway, tasks)] == ["failed"] * 2
    assert forgeway.train(tasks, rollout, group_size=2).reward == 2


SCRIPT = """
import json, os, sys, time, urllib.request
import forgeway
from forgeway.adapters.launcher import training

training.TRAINER_GRACE_SECONDS = 0
played = []

def rollout(task, episode):
    played.append(episode.id)
    number = len(played)
    if number > int(sys.argv[2]):
        time.sleep(300)
    body = json.dumps({"model": episode.model, "messages": [{"role": "user", "content": "Hello."}]}).encode()
    headers = {"authorization": f"Bearer {episode.api_key}", "content-type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"{episode.base_url}/chat/completions", body, headers)).close()
    return number

forgeway.train(json.loads(sys.argv[1]), rollout, epochs=2, group_size=2, concurrency=1)
"""


def test_a_script_that_is_killed_and_run_again_skips_and_repeats_nothing(gateway, tmp_path):
    tasks = new_tasks("abc")
    (tmp_path / "script.py").write_text(SCRIPT)
    line, variables = [sys.executable, tmp_path / "script.py", json.dumps(tasks)], environment_of(no_proxy="*")
    with subprocess.Popen([*line, "5"], env=variables) as running:
        try:
            eventually(lambda: sum(one["state"] == "scored" for one in stored(gateway, tasks)) == 5)
        finally:
            running.kill()
    done = subprocess.run([*line, "99"], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "resuming after 2 groups" in done.stdout
    groups = gateway.sql("SELECT task, state, metadata FROM groups WHERE domain = $1", tasks[0]["domain"])
    queued = Counter((one["task"], one["metadata"]["epoch"]) for one in groups if one["state"] != "dropped")
    assert queued == Counter(itertools.product("abc", (1, 2)))
    assert len(groups) == 7


def test_a_run_says_when_the_window_is_too_small_for_its_concurrency(gateway, capsys, monkeypatch):
    monkeypatch.setattr("forgeway.adapters.launcher.driver.allow_open_files", lambda wanted: wanted)
    forgeway.train(new_tasks("a"), lambda task, episode: len(ask(task, episode)), group_size=1, concurrency=100_001)
    assert "at most 100000 training episodes run at once" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"tasks": []}, "`tasks` is empty"),
        ({"tasks": {"prompt": "Hello."}}, "`tasks` is a dict"),
        ({"tasks": 3}, "`tasks` is a int"),
        ({"tasks": type("DataFrame", (list,), {})(["prompt"])}, "pass its rows as dicts"),
        ({"tasks": ["A long question" * 30 + ": what is it?"]}, "no such file.*pass dicts"),
        ({"tasks": "reasoning_gym:chain_sum"}, "no such file.*reasoning-gym:"),
        ({"tasks": [{}, 7]}, r"tasks\[1\]: a task must be an object"),
        ({"tasks": [{"game": object()}]}, "cannot be stored"),
        ({"tasks": [{"id": 1}, {"id": 1}]}, "an id of its own"),
        ({"tasks": itertools.repeat({})}, "has over 10 tasks"),
        ({"rollout": None}, "needs a rollout function"),
        ({"rollout": "module:function"}, r"takes \(task, episode\)"),
        ({"rollout": lambda task: 1}, r"takes \(task, episode\)"),
        ({"concurrency": 0}, "`concurrency` must be a whole number of at least 1"),
        ({"epochs": 1.5}, "`epochs` must be a whole number"),
        ({"timeout": math.nan}, "`timeout` must be"),
        ({"gate": True}, "needs at least two tasks"),
        ({"field": {"prompt": "question"}}, "there is no column 'question'"),
        ({"set": {"train.lr": 1}}, "did you mean train.learning_rate"),
    ],
)
def test_a_mistake_in_the_call_is_refused_before_anything_starts(arguments, problem, monkeypatch):
    monkeypatch.setattr(sources, "MAX_TASKS_IN_MEMORY", 10)
    monkeypatch.delattr("forgeway.adapters.launcher.driver.find_or_start")
    with pytest.raises(forgeway.ForgewayError, match=problem):
        forgeway.train(**{"tasks": [{}], "rollout": ask, **arguments})


def load(name, options, split):
    """This module is also an environment."""
    tasks = [{"id": f"{name}-{split}-{options}"}]
    return environments.Environment(tasks=tasks, rollout=lambda task, episode: len(ask(task, episode)))


def test_an_environment_supplies_the_tasks_the_held_out_tasks_and_the_function(gateway, monkeypatch):
    monkeypatch.setitem(environments.MODULES, "toy", __name__)
    monkeypatch.setitem(environments.MODULES, "absent", "no_such_library")
    result = forgeway.train("toy:a:b,sizes=[1,2],mode=easy:2", eval_tasks="toy:a:b", group_size=1, samples=1)
    assert (result.reward, result.evaluations[0].reward.mean) == (2, 2)
    played = [one["task"] for one in stored(gateway, [{"domain": "toy:a:b"}])]
    assert played == ["a:b-eval-{}", "a:b-train-{'sizes': [1, 2], 'mode': 'easy'}"]
    with pytest.raises(forgeway.ForgewayError, match=r'pip install "\.\[absent\]"'):
        forgeway.train("absent:x")


def test_a_table_for_a_function_needs_no_prompt_column(tmp_path):
    (tmp_path / "games.csv").write_text("\nSeed;env\n7;maze, small\n")
    (file,) = sources.read_sources([tmp_path / "games.csv"], RowFormat(for_program=False))
    assert [task.row for task in file.tasks] == [{"seed": "7", "env": "maze, small"}]


def test_field_names_a_files_own_columns(gateway, tmp_path):
    path = tmp_path / f"d{uuid.uuid4().hex[:8]}.csv"
    path.write_text("Question,Key\nWhat is it?,k1\n")
    assert "--field prompt=COLUMN" in launch(gateway.settings, path, "--verify", "true", command="eval").stderr
    fields = ("--field", "prompt=Question", "--field", "id=key", "--samples", 1)
    done = launch(gateway.settings, path, *fields, "--verify", "true", command="eval")
    assert done.returncode == 0, done.stderr
    assert "What is it?" in asked(gateway.engine, gateway.engine.requests[0])
    assert [one["task"] for one in episodes_of(gateway, path)] == ["k1"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--rollout", "absent:rollout"], "cannot load absent:rollout"),
        (["--rollout", "operator:add", "--verify", "true"], "are for an agent's command"),
        (["--rollout", "operator:add", "--", "true"], "takes the place of the agent's command"),
        (["--rollout", "operator:add", "--field", "prompt"], "is not FIELD=COLUMN"),
    ],
)
def test_rollout_is_refused_with_flags_that_it_would_ignore(gateway, tmp_path, arguments, problem):
    done = run_command("run", write_tasks(tmp_path, "a"), *arguments, settings=gateway.settings)
    assert done.returncode == 1
    assert problem in done.stderr


def test_a_function_is_found_in_a_file_with_a_hyphen_in_its_name(tmp_path, monkeypatch):
    (tmp_path / "my-agent.py").write_text("def rollout(): return 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert load_function("my-agent:rollout")() == 7


def test_importing_forgeway_loads_no_library():
    code = "import sys, forgeway; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "forgeway" in loaded
    assert not loaded & {"httpx", "pydantic", "rich", "typer", "asyncio"}
