"""`--sandbox`: with real bubblewrap, and with a stand-in for the `docker` program."""

import json
import os
import shlex
import shutil
import socket
import sys
import venv
from pathlib import Path

import psutil
import pytest

from forgeway import ForgewayError
from forgeway.adapters.launcher.sandbox import view
from forgeway.adapters.launcher.sandbox.choice import Sandbox
from forgeway.adapters.launcher.sandbox.verifier import place_verifier
from tests.support import quick_agent, stand_in_docker
from tests.support.launching import AGENT, episodes_of, launch, start_run, write_tasks
from tests.support.stack import ADMIN_KEY, eventually, make_settings

needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
SOLO = ("--group-size", 1)
BWRAP = ("--sandbox", "bwrap")
DOCKER = ("--sandbox", f"docker:{stand_in_docker.IMAGE}")
ANSWER = "the-hidden-answer"

# It lists what it can find of the things that the test has laid out for it.
CURIOUS = """
import glob, os, socket

def holds(pattern, text):
    for path in glob.glob(pattern):
        try:
            if text in open(path, errors="replace").read():
                return True
        except OSError:
            pass

def found():
    project, temporary = os.environ["PROJECT"], os.environ["TMPDIR"]
    things = {
        "admin key": holds(os.environ["THE_HOME"] + "/admin_key", "key"),
        "settings": holds(project + "/forgeway.toml", "#"),
        ".env": holds(project + "/.env*", "KEY"),
        "task file": holds(project + "/*.jsonl", "answer"),
        "row": holds(temporary + "/forgeway-*/task.json", "answer"),
        "sibling": holds(temporary + "/forgeway-episode-sibling/work/notes", "mine"),
        "socket": socket.socket(socket.AF_UNIX).connect_ex(os.environ["THE_SOCKET"]) == 0,
        "processes": holds("/proc/" + os.environ["THE_PROCESS"] + "/cmdline", "python"),
        "writing": os.access(project, os.W_OK),
    }
    return sorted(name for name, is_found in things.items() if is_found)

if __name__ == "__main__":
    print(",".join(found()) or "nothing")
"""
EVERYTHING = ".env,admin key,processes,row,settings,sibling,socket,task file,writing"
REPORT = """printf '{"reward": 1, "metadata": {"found": "%s"}}' "$(FOUND)" > "$FORGE_REWARD_FILE" """


@pytest.fixture
def project(gateway, tmp_path, tmp_path_factory):
    """A user's folder with its secrets, beside another episode. Returns the function that runs one episode there."""
    temporary, home = tmp_path_factory.mktemp("tmp"), tmp_path / "state"
    (temporary / "forgeway-episode-sibling/work").mkdir(parents=True)
    (temporary / "forgeway-episode-sibling/work/notes").write_text("mine")
    home.mkdir()
    (home / "admin_key").write_text(ADMIN_KEY)
    (tmp_path / "forgeway.toml").write_text("# settings")
    for name in (".env", ".env.local"):
        (tmp_path / name).write_text("KEY=1")
    (tmp_path / "curious.py").write_text(CURIOUS)
    variables = {"PROJECT": tmp_path, "TMPDIR": temporary, "THE_HOME": home, "THE_PROCESS": os.getpid()}
    variables["THE_SOCKET"] = temporary / "socket"

    def play(*arguments, then, rows=({},)):
        tasks = write_tasks(tmp_path, [{"prompt": "Look around.", "answer": ANSWER, **row} for row in rows])
        named = {name: str(value) for name, value in variables.items()}
        done = launch(
            gateway.settings, tasks, *SOLO, "--home", home, *arguments, agent=[*AGENT, then], cwd=tmp_path, **named
        )
        return done, episodes_of(gateway, tasks)

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(variables["THE_SOCKET"]))
        server.listen()
        yield play


@needs_bwrap
@pytest.mark.parametrize(("sandbox", "expected"), [((), EVERYTHING), (BWRAP, "nothing")], ids=["none", "bwrap"])
def test_an_agent_finds_the_key_the_answer_and_its_sibling_only_without_a_sandbox(project, sandbox, expected):
    verify = f'grep -q {ANSWER} "$FORGE_TASK_FILE" && ' + REPORT.replace("FOUND", 'tail -1 "$FORGE_AGENT_STDOUT"')
    # Not -S, so that the virtual environment and its editable package have to work too.
    then = f'{sys.executable} -c "import forgeway, orjson" && {sys.executable} "$PROJECT/curious.py"'
    done, (episode,) = project(*sandbox, "--verify", verify, then=then)
    assert episode["metadata"]["found"] == expected, done.stdout + done.stderr
    assert ("not isolated" in done.stdout) == (not sandbox)


@needs_bwrap
def test_an_agent_has_the_packages_of_a_virtual_environment_named_env_in_the_project(gateway, tmp_path):
    venv.create(tmp_path / ".env", symlinks=True)
    (packages,) = tmp_path.glob(".env/lib/python*/site-packages")
    shutil.copy(quick_agent.__file__, packages / "installed_agent.py")
    tasks, agent = write_tasks(tmp_path, ["a"]), [".env/bin/python", "-m", "installed_agent", "{prompt}"]
    launch(gateway.settings, tasks, *BWRAP, "--dry-run", "--verify", "true", agent=agent, cwd=tmp_path)
    assert [(episode["error"], episode["num_calls"]) for episode in episodes_of(gateway, tasks)] == [(None, 1)]


WRITES_SOLUTION = 'cp "$PROJECT/curious.py" solution.py'
RUNS_SOLUTION = f"{sys.executable} -S solution.py"


@needs_bwrap
@pytest.mark.parametrize(
    "verify",
    [
        REPORT.replace("FOUND", RUNS_SOLUTION),
        f'grep -q {ANSWER} "$FORGE_TASK_FILE" && ' + REPORT.replace("FOUND", f'"$FORGE_SANDBOX" {RUNS_SOLUTION}'),
    ],
    ids=["inside", "outside"],
)
def test_the_agents_code_finds_nothing_when_a_verifier_runs_it(project, verify):
    done, (episode,) = project(*BWRAP, "--verify", verify, then=WRITES_SOLUTION)
    assert episode["metadata"]["found"] == "nothing", done.stdout + done.stderr


@needs_bwrap
def test_the_ready_made_verifier_reads_the_row_and_its_tests_cannot(project):
    test = f"""printf '<testcase name="finds_%s"/>' "`{RUNS_SOLUTION}`" > "$1" """
    then = f"{WRITES_SOLUTION}; echo {shlex.quote(test)} > tests.sh; chmod 0 ."
    verify = "forgeway verify tests -- sh tests.sh {report}"
    done, (episode,) = project(*BWRAP, "--verify", verify, then=then, rows=[{"fail_to_pass": ["finds_nothing"]}])
    assert episode["reward"] == 1, (episode, done.stdout)


@needs_bwrap
@pytest.mark.slow
def test_a_sandbox_that_fails_is_an_error_but_no_exit_status_or_missing_file_of_the_agents_is(project):
    rows = [{"id": name, "env": {"PROGRAM": name}} for name in ("not-installed", "./not-written")]
    verify = '"$FORGE_SANDBOX" "$PROGRAM" || exit 1'
    _, episodes = project(*BWRAP, "--verify", verify, then="exit 125", rows=rows)
    by_task = {episode["task"]: episode for episode in episodes}
    assert by_task["./not-written"]["reward"] == 0
    assert "the sandbox of the verifier failed: bwrap could not run not-installed" in by_task["not-installed"]["error"]


@needs_bwrap
@pytest.mark.slow
def test_an_agent_that_runs_out_of_time_is_ended_with_its_children_and_scored(gateway, tmp_path):
    tasks, seconds = write_tasks(tmp_path, ["a"]), f"300.{os.getpid()}"
    agent = [*AGENT, f"setsid sleep {seconds} & sleep {seconds}"]
    verify = 'echo "$FORGE_AGENT_EXIT" > "$FORGE_REWARD_FILE"'
    launch(gateway.settings, tasks, *SOLO, *BWRAP, "--timeout", 1.5, "--verify", verify, agent=agent)
    assert [episode["reward"] for episode in episodes_of(gateway, tasks)] == [124]
    assert not [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", seconds]]


@needs_bwrap
@pytest.mark.slow
def test_hidden_tests_reach_the_verifier_and_a_shown_folder_the_agent(project, tmp_path, tmp_path_factory):
    shown = tmp_path_factory.mktemp("data")
    (shown / "input").write_text("given")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/run.sh").write_text("""printf '<testcase name="%s"/>' "$(cat seen)" > "$1" """)
    verify = (
        f'tar -cC {tmp_path} tests | "$FORGE_SANDBOX" tar -x && forgeway verify tests -- sh tests/run.sh {{report}}'
    )
    flags = (*BWRAP, "--sandbox-hide", "tests", "--sandbox-show", shown, "--verify", verify)
    then = f'cat {shown}/input "$PROJECT/tests/run.sh" > seen'
    done, (episode,) = project(*flags, then=then, rows=[{"fail_to_pass": ["given"]}])
    assert episode["reward"] == 1, (episode, done.stdout)


def install(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def docker(tmp_path_factory):
    """The variables that put the stand-in on PATH."""
    state = tmp_path_factory.mktemp("docker")
    (state / "containers").mkdir()
    install(state, "docker", f'exec {sys.executable} -I -S {stand_in_docker.__file__} "$@"')
    return {"PATH": f"{state}:{os.environ['PATH']}", "DOCKER_STATE": str(state)}


def containers(docker):
    return [path.read_text() for path in Path(docker["DOCKER_STATE"], "containers").iterdir()]


@pytest.mark.slow
def test_a_container_gets_its_folder_and_variables_with_no_secret_in_argv_and_is_removed(gateway, docker, tmp_path):
    folder = tmp_path / "a,b"
    folder.mkdir()
    install(folder, "agent.sh", f'{shlex.join(AGENT[:-1])} "$1" && echo "$OPENAI_API_KEY $MINE" && exec $THEN')
    rows = [{"id": then, "prompt": "Go.", "env": {"THEN": then}} for then in ("true", "sleep 300")]
    tasks = write_tasks(folder, rows)
    verify = 'sed "s/.*/&:$FORGE_JUDGE_API_KEY/" "$FORGE_AGENT_STDOUT" > out; '
    verify += 'echo "$FORGE_AGENT_EXIT" > "$FORGE_REWARD_FILE"'
    done = launch(
        gateway.settings,
        *(tasks, *SOLO, *DOCKER, "--concurrency", 1, "--timeout", 1.5, "--verify", verify),
        *("--teardown", 'tail -1 out >> "$DOCKER_STATE/seen"'),
        agent=["./agent.sh", "{prompt}"],
        cwd=folder,
        **docker | {"MINE": "of-this-machine", "FORGE_JUDGE_API_KEY": "judge-key"},
    )
    assert {one["task"]: one["reward"] for one in episodes_of(gateway, tasks)} == {"true": 0, "sleep 300": 124}, done
    assert containers(docker) == []

    log = Path(docker["DOCKER_STATE"], "log").read_text()
    key, judge_key = Path(docker["DOCKER_STATE"], "seen").read_text().splitlines()[0].split(" :")
    assert (key[:3], judge_key) == ("fw-", "judge-key")
    assert key not in log
    assert judge_key not in log
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line[0] for line in lines if line[0] in ("run", "rm")] == ["run", "rm"] * 4
    agent = next(line for line in lines if line[0] == "run")
    (workdir,) = map(Path, stand_in_docker.values_of("--workdir", agent))
    assert stand_in_docker.values_of("--mount", agent) == [
        f'type=bind,"source={folder}",readonly,"target={folder}"',
        f'type=bind,source=/dev/null,readonly,"target={tasks}"',
        *(f"type=bind,source={path},target={path}" for path in (workdir.parent, workdir)),
    ]


@pytest.mark.slow
def test_a_container_is_removed_when_the_launcher_is_killed(gateway, docker, tmp_path):
    arguments = (write_tasks(tmp_path, ["a"]), *SOLO, *DOCKER, "--verify", "true")
    with start_run(gateway.settings, *arguments, agent=["sleep", "300"], **docker) as running:
        try:
            eventually(lambda: containers(docker) == ["running"])
        finally:
            running.kill()
    eventually(lambda: not any(Path(docker["DOCKER_STATE"], "containers").iterdir()))


@pytest.mark.slow
def test_a_container_that_does_not_start_is_an_error(gateway, docker, tmp_path):
    tasks = write_tasks(tmp_path, ["a"])
    launch(gateway.settings, tasks, *SOLO, *DOCKER, "--verify", "true", agent=["not-in-the-image"], **docker)
    (episode,) = episodes_of(gateway, tasks)
    assert "the sandbox of the agent failed: docker could not run not-in-the-image" in episode["error"]
    assert containers(docker) == []


@pytest.mark.parametrize(
    ("written", "installed", "message"),
    [
        ("bwrap", {}, "install the package bubblewrap"),
        ("docker:x", {}, "install Docker"),
        ("bwrap", {"bwrap": "echo 'bwrap: No permissions' >&2; exit 1"}, "No permissions.*user namespaces"),
        ("docker:x", {"docker": "echo 'No such image' >&2; exit 1"}, "No such image.*docker pull x"),
        *(
            (written, {}, "there is no sandbox")
            for written in ("", "docker", "docker:", "docker:--privileged", "bwrap:x")
        ),
    ],
)
def test_a_sandbox_that_cannot_work_is_refused_with_its_cause(written, installed, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, script in installed.items():
        install(tmp_path, name, script)
    with pytest.raises(ForgewayError, match=message):
        Sandbox.parse(written, shown=[], hidden=[]).check()


@pytest.mark.parametrize(
    ("command", "outside", "withheld"),
    [
        ("forgeway verify tests -- pytest --junitxml={report}", True, ()),
        ('"$FORGE_SANDBOX" make && forgeway verify tests -- pytest', True, ()),
        ("python solution.py && forgeway verify answer", False, ()),
        ('forgeway verify judge --rubric "$(python solution.py)"', False, ()),
        ("python solution.py", False, ("FORGE_TASK_FILE", "FORGE_REWARD_FILE")),
        ('python solution.py > "$FORGE_REWARD_FILE"', False, ("FORGE_TASK_FILE",)),
        ("python SCRIPT", False, ("FORGE_REWARD_FILE",)),
    ],
)
def test_a_verifier_runs_outside_or_gets_the_row_only_if_it_asks(command, outside, withheld, tmp_path):
    (tmp_path / "verify.py").write_text("os.environ['FORGE_TASK_FILE']")
    verifier = place_verifier(command.replace("SCRIPT", str(tmp_path / "verify.py")))
    assert (verifier.runs_outside, verifier.withheld) == (outside, withheld)


def test_a_test_runner_that_would_share_a_sandbox_with_the_answer_is_refused():
    with pytest.raises(ForgewayError, match="must be the whole of --verify"):
        place_verifier("make && forgeway verify tests -- pytest --junitxml={report}")


def test_the_nearest_rule_decides_and_no_link_leads_around_one(tmp_path):
    for folder in ("project/state/venv", "both"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "project/tasks").touch()
    (tmp_path / "alias").symlink_to("project")
    shown = [tmp_path / name for name in ("alias", "project/state/venv", "both", "absent")]
    hidden = [tmp_path / name for name in (".", "alias/tasks", "project/state", "both")]
    assert [
        (kind, os.path.relpath(path, tmp_path)) for kind, path in view.mounts(shown, hidden, root_is_shown=True)
    ] == [
        ("empty_folder", "."),
        ("read", "project"),
        ("empty_folder", "project/state"),
        ("read", "project/state/venv"),
        ("empty_file", "project/tasks"),
        ("link", "alias"),
    ]


@pytest.mark.parametrize("url", ["postgresql://me@/db?host=/srv/pg", "postgresql://me@%2Fsrv%2Fpg:5432/db"])
def test_the_folder_of_the_databases_socket_is_hidden(url, tmp_path):
    assert Path("/srv/pg") in view.secrets_of(make_settings({"database_url": url}), tmp_path)
