"""`forgeway run` against a real gateway, with real agents and hooks."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.launching import AGENT, REPLY_AS_REWARD, asked, episodes_of, is_alive, launch, start_run, write_tasks
from tests.support.stack import ADMIN_KEY, eventually

SOLO = ("--group-size", 1)


def variables(path):
    return dict(line.partition("=")[::2] for line in path.read_text().split("\0") if line)


def test_the_agent_gets_its_prompt_as_typed_and_no_secret_and_hooks_get_the_rest(gateway, tmp_path):
    prompt = "-x \"a\" 'b'\n{workdir} {} $(touch pwned) `id` $HOME \\n é 🙂 "
    row = {"id": "t", "prompt": prompt, "answer": "the-hidden-answer", "env": {"LEVEL": 3}}
    tasks = write_tasks(tmp_path, [row])
    (tmp_path / "setup.sh").write_text('#!/bin/sh\nls -A > "$OUT/listing"; echo FROM_SETUP=yes >> "$FORGE_ENV_FILE"\n')
    (tmp_path / "setup.sh").chmod(0o755)
    (tmp_path / "agent.sh").write_text(
        'env -0 > "$OUT/agent"; cp "$2" "$OUT/prompt"; cp "$FORGE_ENV_FILE" "$OUT/env"\n'
        f'echo "$3 $4 $(pwd)" > "$OUT/places"; {" ".join(AGENT[:-1])} "$1"; exit 3\n'
    )
    done = launch(
        gateway.settings,
        *(tasks.name, *SOLO, "--setup", "./setup.sh", "--teardown", 'touch "$OUT/torn-down"'),
        *("--verify", 'env -0 > "$OUT/hook"; cp "$FORGE_TASK_FILE" "$FORGE_AGENT_STDOUT" "$OUT"'),
        agent=["sh", "agent.sh", "{prompt}", "{prompt_file}", "{episode}", "{workdir}"],
        cwd=tmp_path,
        OUT=str(tmp_path),
        ALIAS=ADMIN_KEY,
        DATABASE_URL=gateway.settings.database_url.get_secret_value(),
        FORGE_JUDGE_API_KEY="judge-key",
    )
    assert done.returncode == 0, done.stderr
    (episode,) = episodes_of(gateway, tasks)
    assert (episode["task"], episode["reward"]) == ("t", 1)
    assert prompt in asked(gateway.engine, gateway.engine.requests[0])
    assert (tmp_path / "prompt").read_text() == prompt

    agent, hook = variables(tmp_path / "agent"), variables(tmp_path / "hook")
    workdir = agent["FORGE_WORKDIR"]
    assert (tmp_path / "places").read_text().split() == [episode["id"], workdir, workdir]
    assert agent["FORGE_BASE_URL"] == agent["OPENAI_BASE_URL"] == agent["ANTHROPIC_BASE_URL"] + "/v1"
    assert (agent["FORGE_EPISODE"], agent["LEVEL"], agent["FROM_SETUP"]) == (episode["id"], "3", "yes")
    assert f"FORGE_API_KEY={agent['OPENAI_API_KEY']}\n" in (tmp_path / "env").read_text()
    for hidden in (
        ADMIN_KEY,
        "postgresql://",
        "the-hidden-answer",
        "judge-key",
        "FORGE_TASK_FILE",
        "FORGE_REWARD_FILE",
    ):
        assert hidden not in str(agent) + (tmp_path / "env").read_text()

    assert (hook["FORGE_AGENT_EXIT"], hook["FORGE_JUDGE_API_KEY"]) == ("3", "judge-key")
    assert ADMIN_KEY not in str(hook)
    assert json.loads((tmp_path / "task.json").read_text())["answer"] == "the-hidden-answer"
    assert (tmp_path / "agent.stdout").read_text() == "ok\n"
    assert (tmp_path / "listing").read_text() == ""
    assert (tmp_path / "torn-down").exists()
    assert not Path(workdir).parent.exists()
    assert not Path(hook["FORGE_TASK_FILE"]).parent.exists()


def test_every_way_in_which_an_episode_can_end(gateway, tmp_path):
    cases = {
        "passes": ({}, 1),
        "fails": ({"VERIFY": "echo wrong answer >&2; exit 1"}, 0),
        "misspelt": ({"VERIFY": "pyton verify.py"}, "the verifier could not start (exit 127)"),
        "not-executable": ({"VERIFY": "touch verify; ./verify"}, "the verifier could not start (exit 126)"),
        "no-script": ({"VERIFY": f"{sys.executable} -I -S verfiy.py"}, "the verifier could not start"),
        "no-solution": ({"VERIFY": f"{sys.executable} -I -S solution.py"}, 0),
        "killed": ({"VERIFY": 'echo 0 > "$FORGE_REWARD_FILE"; kill -9 $$'}, "the verifier was killed by signal 9"),
        "child-killed": ({"VERIFY": "sh -c 'kill -15 $$'; exit $?"}, "the verifier was killed by signal 15"),
        "passes-on": ({"AGENT": "kill -9 $$", "VERIFY": "exit $FORGE_AGENT_EXIT"}, 0),
        "number": ({"VERIFY": 'echo 0.25 > "$FORGE_REWARD_FILE"; exit 1'}, 0.25),
        "object": ({"VERIFY": """echo '{"reward": 2, "metadata": {"n": 7}}' > "$FORGE_REWARD_FILE" """}, 2),
        "crashes": ({"AGENT": "kill -9 $$", "VERIFY": 'echo $FORGE_AGENT_EXIT > "$FORGE_REWARD_FILE"'}, 137),
        "deletes-its-folder": ({"AGENT": 'rmdir "$FORGE_WORKDIR"'}, 1),
        "leaves-a-process": (
            {"AGENT": "setsid sleep 300 & echo $! > pid", "VERIFY": 'test -s pid && ! kill -0 "$(cat pid)"'},
            1,
        ),
        "needs-a-service": ({"SETUP": "sleep 300 & echo $! > pid", "VERIFY": 'kill -0 "$(cat pid)"'}, 1),
        "temporary": ({"VERIFY": "echo no sandbox >&2; exit 75"}, "the verifier exited with 75: no sandbox"),
        "error": ({"VERIFY": """echo '{"error": "judge is down"}' > "$FORGE_REWARD_FILE" """}, "judge is down"),
        "garbage": ({"VERIFY": 'echo yes > "$FORGE_REWARD_FILE"'}, "FORGE_REWARD_FILE holds 'yes'"),
        "absurd": ({"VERIFY": 'echo 1e300 > "$FORGE_REWARD_FILE"'}, "the verifier's result was refused"),
        "no-setup": ({"SETUP": "echo no image >&2; exit 1"}, "the set-up exited with 1: no image"),
        "no-call": ({"MAX_TOKENS": "many"}, "no call reached the gateway"),
    }
    rows = [{"id": name, "prompt": "p", "env": env} for name, (env, _) in cases.items()]
    tasks = write_tasks(tmp_path, rows, "endings")  # the name fixes the order, in which no ten errors are in a row
    hooks = ("--setup", 'eval "$SETUP"', "--verify", 'eval "$VERIFY"', "--teardown", 'echo >> "$OUT/teardowns"')
    done = launch(gateway.settings, tasks, *SOLO, *hooks, agent=[*AGENT, 'eval "$AGENT"'], OUT=str(tmp_path))
    assert done.returncode == 0, done.stderr
    episodes = {episode["task"]: episode for episode in episodes_of(gateway, tasks)}
    for name, (_, outcome) in cases.items():
        if isinstance(outcome, str):
            assert episodes[name]["state"] == "failed"
            assert outcome in episodes[name]["error"]
            assert outcome in done.stdout
        else:
            assert episodes[name]["reward"] == outcome, episodes[name]
    assert "warning, shown once: the verifier exited with 1: wrong answer" in done.stdout
    assert episodes["fails"]["metadata"].items() >= {"verifier_exit": 1, "verifier_stderr": "wrong answer\n"}.items()
    assert episodes["object"]["metadata"]["n"] == 7
    assert (tmp_path / "teardowns").read_text() == "\n" * len(cases)


def test_an_agent_out_of_time_is_scored_and_a_verifier_out_of_time_is_an_error(gateway, tmp_path):
    rows = [{"id": name, "prompt": "p", "env": {name: "sleep 300"}} for name in ("AGENT", "VERIFY")]
    tasks = write_tasks(tmp_path, rows)
    verify = '$VERIFY; echo $FORGE_AGENT_EXIT > "$FORGE_REWARD_FILE"'
    launch(
        gateway.settings,
        tasks,
        *SOLO,
        "--timeout",
        4,
        "--hook-timeout",
        3,
        "--verify",
        verify,
        agent=[*AGENT, "$AGENT"],
    )
    episodes = {episode["task"]: episode for episode in episodes_of(gateway, tasks)}
    assert episodes["AGENT"]["reward"] == 124
    assert "the verifier ran out of time" in episodes["VERIFY"]["error"]


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_an_agent_run_as_another_user_can_use_its_folder_and_cannot_read_the_task(gateway, tmp_path):
    tasks = write_tasks(tmp_path, ["a"])
    setup = 'chown -R nobody "$FORGE_WORKDIR/.."; echo "$FORGE_TASK_FILE" > hint'
    agent = ["setpriv", "--reuid", "nobody", "--clear-groups", "--", "sh", "-c"]
    agent += ['cp "$0" copy && cat copy && cat "$(cat hint)"', "{prompt_file}"]
    shown = launch(gateway.settings, tasks, "--dry-run", "--setup", setup, agent=agent).stdout
    assert "stdout\n    Do a.\n" in shown
    assert "task.json: Permission denied" in shown


def test_the_launcher_the_verifiers_and_the_agent_need_only_the_base_install():
    modules = ", ".join(f"forgeway.adapters.{name}.command" for name in ("launcher", "verifiers", "agent"))
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "httpx" in loaded
    assert not loaded & {"forgeway.pool", "torch", "fastapi", "openai", "psutil", "transformers", "numpy"}


@pytest.mark.slow
def test_an_agent_that_fails_while_the_engine_is_down_is_not_given_a_zero(start_gateway, tmp_path):
    gateway, tasks = start_gateway(), write_tasks(tmp_path, ["a"])
    agent = [*AGENT, 'touch "$OUT/called"; until test -e "$OUT/down"; do sleep 0.1; done; exit 1']
    with start_run(gateway.settings, tasks, *SOLO, "--verify", "false", agent=agent, OUT=str(tmp_path)) as running:
        try:
            eventually((tmp_path / "called").exists)
            gateway.engine.faults.add("down")
            eventually(lambda: not gateway.healthy())
        finally:
            (tmp_path / "down").touch()
        assert "every episode ended in an error" in running.communicate()[0]
    assert "the gateway could not serve calls" in episodes_of(gateway, tasks)[0]["error"]


@pytest.mark.slow
def test_an_agent_that_fails_after_its_gateway_was_killed_and_restarted_is_not_given_a_zero(start_gateway, tmp_path):
    gateway, tasks = start_gateway(), write_tasks(tmp_path, ["a"])
    agent = [*AGENT, 'touch "$OUT/called"; until test -e "$OUT/back"; do sleep 0.1; done; exit 1']
    with start_run(gateway.settings, tasks, *SOLO, "--verify", "false", agent=agent, OUT=str(tmp_path)) as running:
        try:
            eventually((tmp_path / "called").exists)
            gateway.kill()
            gateway.start()
        finally:
            (tmp_path / "back").touch()
        assert "every episode ended in an error" in running.communicate()[0]
    assert "a gateway started anew" in episodes_of(gateway, tasks)[0]["error"]


def test_ten_errors_in_a_row_stop_the_run(gateway, tmp_path):
    tasks = write_tasks(tmp_path, range(30))
    as_on_a_terminal = {"TTY_COMPATIBLE": "1", "TERM": "xterm"}
    flags = (*SOLO, "--concurrency", 1, "--verify", "true")
    done = launch(gateway.settings, tasks, *flags, agent=["true"], **as_on_a_terminal)
    assert "/30 groups" in done.stdout
    assert done.returncode == 1
    assert done.stderr.startswith("error: 10 episodes in a row ended in an error")
    episodes = episodes_of(gateway, tasks)
    assert len(episodes) in (10, 11)
    assert {episode["state"] for episode in episodes} == {"failed"}

    # The tasks that failed come first again, and must not keep the others from running.
    launch(gateway.settings, tasks, *flags, agent=["true"])
    assert len({episode["task"] for episode in episodes_of(gateway, tasks)}) >= 20


@pytest.mark.parametrize("then_another_model", [False, True])
def test_a_verifier_that_calls_the_policy_is_an_error(gateway, tmp_path, then_another_model):
    tasks, judge = write_tasks(tmp_path, range(1)), f"{' '.join(AGENT[:-1])} judge"
    launch(gateway.settings, tasks, *SOLO, "--verify", judge + f"; OPENAI_MODEL=gpt-4o {judge}" * then_another_model)
    assert "the verifier called the policy" in episodes_of(gateway, tasks)[0]["error"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_run_leaves_no_process_and_its_episodes_are_failed_and_retried(gateway, tmp_path, number):
    tasks, pids = write_tasks(tmp_path, ["a"]), tmp_path / "pids"
    pids.touch()
    linger = 'test -e "$OUT/go" || { setsid env -i sleep 300 & echo $$ $! $PPID >> "$OUT/pids"; sleep 300; }'
    arguments = (tasks, "--group-size", 3, "--concurrency", 2, "--verify", "true", "--teardown", 'echo >> "$OUT/down"')
    options = {"agent": [*AGENT, linger], "OUT": str(tmp_path)}
    with start_run(gateway.settings, *arguments, **options) as running:
        try:
            eventually(lambda: len(pids.read_text().split()) == 6)
            if number == signal.SIGKILL:
                assert "already running" in launch(gateway.settings, *arguments, **options).stderr
        finally:
            running.send_signal(number)
        assert "Traceback" not in running.communicate()[0]
    assert running.returncode == (130 if number == signal.SIGINT else -9)
    eventually(lambda: not any(is_alive(int(pid)) for pid in pids.read_text().split()), 30)
    assert (tmp_path / "down").read_text() == "\n\n"

    (tmp_path / "go").touch()
    assert launch(gateway.settings, *arguments, **options).returncode == 0
    episodes = episodes_of(gateway, tasks)
    assert [episode["state"] for episode in episodes] == ["failed"] * 3 + ["scored"] * 3
    assert sorted(episode["num_calls"] for episode in episodes) == [0, 1, 1, 1, 1, 1]


def test_the_same_command_resumes_and_restart_starts_over(gateway, tmp_path):
    def tasks_run_after(*more):
        assert launch(gateway.settings, tasks, *SOLO, "--verify", "true", *more).returncode == 0
        return sorted(episode["task"] for episode in episodes_of(gateway, tasks))

    tasks = write_tasks(tmp_path, ["a"])
    assert tasks_run_after() == ["a"]
    write_tasks(tmp_path, ["new", "a"], tasks.stem)
    assert tasks_run_after("--epochs", 2, "--concurrency", 3) == ["a"] * 2 + ["new"] * 2
    assert tasks_run_after("--restart") == ["a"] * 3 + ["new"] * 3
    assert tasks_run_after("--epochs", 2) == ["a"] * 4 + ["new"] * 4


def test_domains_are_mixed_and_tasks_with_equal_rewards_rest(gateway, tmp_path):
    replies = {"always": iter("1111"), "never": iter("0000"), "sometimes": iter("01" * 6)}
    gateway.engine.script = lambda body: next(
        next(it for key, it in replies.items() if key in asked(gateway.engine, body))
    )
    flat, varied = write_tasks(tmp_path, ["always", "never"]), write_tasks(tmp_path, ["sometimes"])
    arguments = (f"{flat}:2", f"{varied}:1", "--epochs", 3, "--rest-epochs", 1, "--group-size", 2)
    done = launch(gateway.settings, *arguments, "--verify", REPLY_AS_REWARD)
    assert done.returncode == 0, done.stderr
    turns = {(one["task"], one["metadata"]["epoch"]) for path in (flat, varied) for one in episodes_of(gateway, path)}
    assert turns == {(task, epoch) for task in replies for epoch in (1, 3)} | {("sometimes", 2)}
    table = {line.split()[0]: line.split()[1:] for line in done.stdout.splitlines()}
    assert table[flat.stem] == ["4", "0", "0", "0.500", "50%", "50%", "33%"]
    assert table[varied.stem] == ["3", "0", "0", "0.500", "0%", "0%", "0%"]
    assert "3 groups wait in the queue, as no trainer is running" in done.stdout


def test_a_running_gateway_keeps_its_settings_and_the_command_says_so(gateway, tmp_path):
    tasks = write_tasks(tmp_path, ["a"])
    done = launch(gateway.settings, tasks, "--dry-run", "--set", "train.learning_rate=1e-3")
    assert "warning: --set does not change the gateway" in done.stdout
    refused = launch(gateway.settings, tasks, "--dry-run", "--set", "model=another")
    assert "not 'another'; pass the same --model" in refused.stderr


def test_a_dry_run_shows_everything_and_trains_nothing(gateway, tmp_path):
    gateway.engine.say("It is [bold]4 \x1b[2J")
    tasks = write_tasks(tmp_path, [{"prompt": "2 + 2?", "answer": 4}, "other"])
    hooks = ("--setup", "echo preparing", "--verify", "grep -c 4 $FORGE_AGENT_STDOUT", "--teardown", "echo leaving >&2")
    done = launch(gateway.settings, tasks, "--dry-run", *hooks)
    assert done.returncode == 0, done.stderr
    for shown in (
        "preparing",
        "OPENAI_BASE_URL=",
        "user: 2 + 2?",
        r"assistant: It is [bold]4 \x1b",
        "leaving",
        "reward 1",
    ):
        assert shown in done.stdout
    assert [episode["split"] for episode in episodes_of(gateway, tasks)] == ["eval"]


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (["a", {"id": "b"}], ["--verify", "true"], "line 2: `prompt` is missing"),
        (["a", {"prompt": "x" * 140_000}], ["--verify", "true"], "line 2: the prompt is too long"),
        (["a"], [], "add --verify"),
        (["a"], ["--verify", "./verfiy.sh"], "the --verify program ./verfiy.sh was not found"),
    ],
    ids=["bad row", "long prompt", "no verifier", "typo"],
)
def test_a_mistake_is_reported_before_any_episode_starts(gateway, tmp_path, rows, arguments, message):
    tasks = write_tasks(tmp_path, rows)
    done = launch(gateway.settings, tasks, *arguments)
    assert (done.returncode, done.stderr[:7]) == (1, "error: ")
    assert message in done.stderr
    assert episodes_of(gateway, tasks) == []
