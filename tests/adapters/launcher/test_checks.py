"""What stops a run, or is said aloud: a broken or edited verifier, a foreign reward, a second run, other settings."""

import asyncio
import itertools
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

from forgeway import ForgewayError
from forgeway.adapters.launcher.checks import run_lock as locking
from forgeway.adapters.launcher.checks.agent_files import AgentFiles
from forgeway.adapters.launcher.checks.verifier import SAME_CRASHES, FirstVerifiers, verdict_of
from forgeway.adapters.launcher.display import Display
from forgeway.adapters.launcher.gateway import LauncherClient
from forgeway.adapters.launcher.program.argv import hook_files
from forgeway.adapters.launcher.program.process import ProcessResult, Stage
from forgeway.adapters.verdict import Verdict
from forgeway.pool import Correction, open_pool
from forgeway.settings import as_environment, load_settings
from tests.support.launching import AGENT, REPLY_AS_REWARD, asked, episodes_of, launch, start_run, write_tasks
from tests.support.pool import commit
from tests.support.stack import ADMIN_KEY, eventually

SOLO = ("--group-size", 1)
PYTHON = f"{shlex.quote(sys.executable)} -I -S"


def groups_of(gateway, tasks):
    return gateway.sql("SELECT * FROM groups WHERE domain = $1 ORDER BY position", tasks.stem)


def test_a_run_whose_first_verifiers_end_in_one_traceback_stops_and_shows_it(gateway, tmp_path):
    (tmp_path / "verify.py").write_text("import os\nopen(os.environ['FORGE_TASK_FILE'] + 'l')\n")
    tasks = write_tasks(tmp_path, range(20))
    flags = (*SOLO, "--concurrency", 2, "--verify", f"{PYTHON} verify.py")
    done = launch(gateway.settings, tasks, *flags, cwd=tmp_path)
    assert done.returncode == 1
    assert "all ended in the same traceback" in done.stderr
    assert 'verify.py", line 2' in done.stderr and "FileNotFoundError" in done.stderr
    scored = [episode for episode in episodes_of(gateway, tasks) if episode["state"] == "scored"]
    assert 0 < len(scored) < SAME_CRASHES
    assert all("FileNotFoundError" in episode["metadata"]["verifier_stderr"] for episode in scored)


def verifiers_ending_in(*programs, tasks="ab"):
    first, results = FirstVerifiers(), {}
    for program in set(programs):
        done = subprocess.run([sys.executable, "-I", "-S", "-c", program], capture_output=True, text=True)
        results[program] = ProcessResult(
            stage=Stage.VERIFIER, command="", code=done.returncode, seconds=0, stderr=done.stderr
        )
    for program, task in zip(programs, itertools.cycle(tasks)):
        first.add(results[program], Verdict(reward=float(results[program].code == 0)), task)
    return first


@pytest.mark.parametrize(
    "program",
    [
        "import no_such_module",
        "def broken(:",
        "{}['answer']",
        "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('answer'); parser.parse_args()",
        "import os; os.execlp('sh', 'sh', '-c', 'echo (', 'verify.sh')",
        "import os; os.execlp('bash', 'bash', '-c', 'bash <(echo if true)')",
    ],
)
def test_any_bug_that_every_verifier_meets_is_found_even_in_a_short_run(program):
    first = verifiers_ending_in(program, program)
    first.check()
    with pytest.raises(ForgewayError, match="same traceback"):
        first.check(run_is_over=True)


@pytest.mark.parametrize(
    "programs",
    [
        ["assert False"] * 9,
        ["raise SystemExit('wrong answer')"] * 9,
        ["int('one')", "int('two')"] * 5,
        ["pass", *["{}['answer']"] * 9],
    ],
    ids=["an assertion", "a message", "what the agent wrote", "one that worked"],
)
def test_verifiers_that_reject_answers_do_not_stop_a_run(programs):
    verifiers_ending_in(*programs).check(run_is_over=True)


def test_one_bad_row_does_not_stop_a_run():
    crashes = ["{}['answer']"] * SAME_CRASHES
    verifiers_ending_in(*crashes, tasks="a").check()
    with pytest.raises(ForgewayError, match="KeyError: 'answer'"):
        verifiers_ending_in(*crashes, tasks="ab").check()


@pytest.mark.parametrize(
    ("hook", "reward"),
    [
        ("{python} solution.py", 0),
        ("{python} src/check_prime.py", 0),
        ("sh solution.sh", 0),
        ("bash solution.sh", 0),
        ("true && ./a.out", 0),
        ("touch solution; ./solution", 0),
        ("echo no_such_command > solution.sh; sh solution.sh", 0),
        ("pyton verify.py", None),
        ("pyton solution.py", None),
        ("bash -c 'pyton solution.py'", None),
        ("{python} verfiy.py", None),
        ("sh scripts/run_tests.sh", None),
        ("{python} comprae.py", None),
        ("{python} {home}/solution.py", None),
        ("echo no_such_command > grade.sh; sh grade.sh", None),
    ],
)
def test_a_program_that_the_agent_did_not_deliver_scores_0_and_a_mistyped_verifier_is_an_error(tmp_path, hook, reward):
    (tmp_path / "compare.py").touch()
    (workdir := tmp_path / "work").mkdir()
    hook = hook.format(python=PYTHON, home=tmp_path)
    done = subprocess.run(hook, shell=True, cwd=workdir, capture_output=True, text=True)
    result = ProcessResult(stage=Stage.VERIFIER, command=hook, code=done.returncode, seconds=0, stderr=done.stderr)
    verdict = verdict_of(result, None, 0, AgentFiles(workdir, "Write src/check_prime.py.", tmp_path))
    assert (verdict.reward, "could not start" in (verdict.error or "")) == (reward, reward is None)


async def rescore(settings, correction):
    async with open_pool(settings) as pool:
        await pool.rescoring.rescore([correction])


def test_the_row_is_stored_and_an_edited_verifier_is_named_on_resume(gateway, tmp_path):
    row = {"id": "a", "prompt": "p", "answer": 10**30 + 1, "gap": float("nan"), "blob": "x" * 2**20}
    tasks = write_tasks(tmp_path, [row])
    (tmp_path / "verify.sh").write_text("exit 0")
    arguments = (tasks, *SOLO, "--verify", "sh verify.sh")
    first = launch(gateway.settings, *arguments, cwd=tmp_path)
    assert groups_of(gateway, tasks)[0]["task_row"] == {"id": "a", "prompt": "p", "answer": 10**30 + 1, "gap": None}
    assert "`blob` is too large to be stored" in first.stdout
    assert "was edited" not in first.stdout

    (tmp_path / "verify.sh").write_text("exit 1")
    # The route would refuse if another test's run had left its lock behind.
    asyncio.run(rescore(gateway.settings, Correction(id=episodes_of(gateway, tasks)[0]["id"], reward=0, reason="r")))
    second = launch(gateway.settings, *arguments, "--epochs", 3, cwd=tmp_path)
    assert second.stdout.count("verify.sh was edited") == 1
    assert "1 rewards are not the verifier's" in second.stdout


def test_a_verifiers_files_are_its_programs_and_scripts_and_not_what_it_writes(tmp_path):
    for name in ("check", "test_it.py", "log"):
        (tmp_path / name).touch()
    hook = f"cd x && {tmp_path}/check >> {tmp_path}/log; pytest {tmp_path}/test_it.py solution.py"
    assert hook_files(hook) == [tmp_path / "check", tmp_path / "test_it.py"]


def test_a_reward_that_the_agent_posts_drops_its_group_and_stops_the_run(gateway, tmp_path):
    (tmp_path / "post.py").write_text(
        "import os, http.client\n"
        f"gateway = http.client.HTTPConnection('127.0.0.1', {gateway.settings.gateway.port})\n"
        "path = f\"/api/episodes/{os.environ['FORGE_EPISODE']}/finish\"\n"
        f"gateway.request('POST', path, '{{\"reward\": 1000}}', {{'authorization': 'Bearer {ADMIN_KEY}'}})\n"
        "gateway.getresponse()\n"
    )
    tasks = write_tasks(tmp_path, range(9))
    flags = ("--group-size", 2, "--concurrency", 1, "--verify", "true")
    done = launch(gateway.settings, tasks, *flags, agent=[*AGENT, f"{PYTHON} {tmp_path}/post.py"])
    assert done.stdout.startswith("warning: the agent is not isolated")
    assert done.returncode == 1
    assert "a reward that this command did not post" in done.stderr
    assert groups_of(gateway, tasks)[0]["drop_reason"] == "foreign_reward"
    assert len(groups_of(gateway, tasks)) <= 2
    assert {episode["reward"] for episode in episodes_of(gateway, tasks)} == {None}


@pytest.mark.parametrize("route", ["episodes/{}/finish", "calls/{}/reward"])
async def test_a_foreign_reward_cannot_complete_a_group_or_be_added_to_a_call(gateway, route):
    async with LauncherClient(gateway.url, ADMIN_KEY) as launcher:
        group = await launcher.open({"task": "t", "size": 2})
        first, last = group["episodes"]
        for episode in (first, last):
            body = {"model": "policy", "messages": [{"role": "user", "content": "Hi"}]}
            key = {"authorization": f"Bearer {episode['api_key']}"}
            call = gateway.http.post(f"{episode['base_url']}/chat/completions", json=body, headers=key).json()
        await launcher.post(first["id"], Verdict(reward=0))
        refusal = gateway.admin.post(f"/api/{route.format(call['id'])}", json={"reward": 1})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "foreign_reward")
        assert (await launcher.group(group["id"]))["drop_reason"] == "foreign_reward"
    assert gateway.sql("SELECT * FROM rewards WHERE episode_id = $1", last["id"]) == []


def test_a_second_run_is_refused_from_anywhere_and_leaves_the_first_alone(gateway, tmp_path):
    tasks, elsewhere = write_tasks(tmp_path, ["a"]), tmp_path / "elsewhere"
    elsewhere.mkdir()
    agent = [*AGENT, 'touch "$OUT/started"; until test -e "$OUT/go"; do sleep 0.1; done']
    flags, options = (*SOLO, "--verify", "true"), {"agent": agent, "OUT": str(tmp_path)}
    with start_run(gateway.settings, tasks, *flags, **options) as first:
        try:
            eventually((tmp_path / "started").exists)
            for rows in (["a"], ["a", "more"]):
                copy = write_tasks(elsewhere, rows, tasks.stem)
                second = launch(gateway.settings, copy, *flags, TMPDIR=str(elsewhere), **options)
                assert second.returncode == 1
                assert f"already running (process {first.pid} on" in second.stderr
        finally:
            (tmp_path / "go").touch()
        first.communicate()
    assert [episode["reward"] for episode in episodes_of(gateway, tasks)] == [1]


async def test_the_lock_of_a_silent_run_on_another_machine_is_taken_and_that_run_stops(gateway, monkeypatch):
    monkeypatch.setattr(locking, "SILENT_SECONDS", 0)
    other = {"holder": "other", "host": "elsewhere", "pid": 1, "pid_namespace": ""}
    async with LauncherClient(gateway.url, ADMIN_KEY) as client:
        await client.lock("silent", other)
        with pytest.raises(ExceptionGroup) as stopped:
            async with locking.run_lock(SimpleNamespace(client=client, display=Display()), "silent", None):
                ours = await client.lock("silent", other)
                assert ours["holder"] != "other"
                while ours["holder"] != "other":
                    takeover = {"dead_holder": ours["holder"], "dead_renewals": ours["renewals"]}
                    ours = await client.lock("silent", other | takeover)
                await asyncio.sleep(60)
    assert stopped.group_contains(ForgewayError, match="on elsewhere has taken it over")


@pytest.mark.parametrize("way", ["--set", "a variable", "a file"])
def test_training_settings_that_the_running_processes_lack_are_refused(gateway, tmp_path, way):
    (tmp_path / "forgeway.toml").write_text("[train]\nlearning_rate = 0.5\n")
    arguments, variables = {
        "--set": (["--set", "train.learning_rate=0.5"], {}),
        "a variable": ([], {"FORGEWAY_TRAIN__LEARNING_RATE": "0.5"}),
        "a file": (["--config", tmp_path / "forgeway.toml"], {"FORGEWAY_TRAIN__LEARNING_RATE": ""}),
    }[way]
    tasks = write_tasks(tmp_path, ["a"])
    done = launch(gateway.settings, tasks, "--verify", "true", *arguments, **variables)
    assert done.returncode == 1
    assert "has train.learning_rate = 1e-05, not 0.5. Restart it" in done.stderr
    assert episodes_of(gateway, tasks) == []


async def test_status_names_the_settings_that_were_edited_after_the_start(settings, tmp_path, monkeypatch):
    file = tmp_path / "forgeway.toml"
    file.write_text("[train]\nlearning_rate = 0.1\nseed = 1\n")
    # As a child of `up` gets them.
    for name, value in as_environment(settings.read_from(load_settings(file).file)).items():
        monkeypatch.setenv(name, value)
    child = load_settings()
    file.write_text("[train]\nseed = 1  # only moved\nlearning_rate = 0.1\n")
    assert child.file.warnings() == []
    file.write_text("[train]\nlearning_rate = 0.2\n[window]\ncapacity = 3\n")
    async with open_pool(child) as pool, pool.reporting("gateway", dict), asyncio.timeout(60):
        while not (warnings := (await pool.status())["warnings"]):
            await asyncio.sleep(0.01)
    assert warnings[0].endswith("restart it to apply train.learning_rate, train.seed, window.capacity")
    file.write_text("[train")
    assert "can no longer be read" in child.file.warnings()[0]


def test_an_agent_that_only_asks_for_json_is_told_that_nothing_is_trained(gateway, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import json, os, http.client\n"
        f"gateway = http.client.HTTPConnection('127.0.0.1', {gateway.settings.gateway.port})\n"
        "body = {'model': 'policy', 'messages': [{'role': 'user', 'content': 'Hi'}]}\n"
        "body['response_format'] = {'type': 'json_schema', 'json_schema': {'name': 'n', 'schema': {'type': 'object'}}}\n"
        "headers = {'authorization': 'Bearer ' + os.environ['FORGE_API_KEY'], 'content-type': 'application/json'}\n"
        "gateway.request('POST', f\"/e/{os.environ['FORGE_EPISODE']}/v1/chat/completions\", json.dumps(body), headers)\n"
        "gateway.getresponse().read()\n"
    )
    gateway.engine.script = lambda body: "{}"
    arguments = (write_tasks(tmp_path, ["a"]), "--group-size", 2, "--verify", "true")
    agent = [sys.executable, "-I", "-S", tmp_path / "agent.py"]
    dry_run = launch(gateway.settings, *arguments, "--dry-run", agent=agent)
    assert "training would leave out: 1 of 1 calls (100%): grammar 100%" in dry_run.stdout
    done = launch(gateway.settings, *arguments, agent=agent)
    assert "not trained on: 2 of 2 calls (100%): grammar 100%" in done.stdout
    assert done.stderr.startswith("error: no call can be trained on")


@pytest.mark.slow
async def test_max_steps_stops_a_trainer_that_was_already_running(start_gateway, tmp_path):
    gateway = start_gateway({"window.group_size": 2})
    replies = {}
    gateway.engine.script = lambda body: next(replies.setdefault(asked(gateway.engine, body), itertools.cycle("01")))
    arguments = (write_tasks(tmp_path, "abc"), "--max-steps", 1, "--verify", REPLY_AS_REWARD)
    async with open_pool(gateway.settings) as pool, pool.trainer_lock() as lock:
        with start_run(gateway.settings, *arguments) as running:
            try:
                finished = "SELECT FROM groups WHERE state = 'finished' OFFSET 2"
                await asyncio.to_thread(eventually, lambda: gateway.sql(finished))
                await commit(pool, lock, await lock.window.take(1))
                output, _ = await asyncio.to_thread(running.communicate, timeout=120)
            finally:
                running.kill()
        assert "step 1 is the last" in output
        assert await lock.window._fill(1) == "waiting"
        assert "made step 1 the last" in (await pool.status())["waiting_for"]
