"""Agents and hooks that misbehave are bounded and cleaned up."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from forgeway.adapters.launcher.program.episode import EpisodeRunner, Program
from forgeway.adapters.launcher.reaper import connection, folders
from forgeway.adapters.launcher.rollout import Episode
from forgeway.adapters.launcher.tasks.sources import read_sources
from tests.support.launching import AGENT, episodes_of, is_alive, write_tasks
from tests.support.stack import command_line, environment_of

LINGER = 'setsid env -i sleep 300 & echo $$ $! >> "$OUT/pids"'
REAPER = "$(cut -d' ' -f4 /proc/$PPID/stat)"
DEEP = f"{sys.executable} -I -S -c \"import os\nfor _ in range(1500): os.mkdir('deep'); os.chdir('deep')\""


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Runs one episode, and checks that it was torn down once and left no process and no folder."""
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(connection, "RESUME_SECONDS", 0.05)
    (tmp_path / "pids").touch()
    (task,) = read_sources([str(write_tasks(tmp_path, ["a"]))])[0].tasks
    episode = Episode(
        id="ep_1", group_id="g", base_url="http://127.0.0.1:1/v1", api_key="key", model="policy", context_limit=100
    )

    async def run(runner):
        try:
            async with runner:
                return await runner.run_agent() or await runner.verify()
        except ChildProcessError as error:
            return error

    def play(agent, verify="true", setup=None, timeout=60):
        program = Program(["sh", "-c", agent], "sdk", setup, verify, 'echo >> "$OUT/down"', timeout, timeout)
        runner = EpisodeRunner(program, task, episode, {"PATH": os.defpath, "OUT": str(tmp_path)})
        outcome = asyncio.run(run(runner))
        assert (tmp_path / "down").read_text() == "\n"
        assert not any(is_alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())
        assert list(temporary.iterdir()) == runner.left_behind == []
        return outcome, runner.results

    return play


def test_the_verifier_gets_both_ends_of_a_flood_as_text(play, tmp_path):
    flood = "echo first; yes 🙂é | head -n 6000000; echo last"
    _, (agent, *_) = play(flood, verify='cp "$FORGE_AGENT_STDOUT" "$OUT/kept"')
    kept = (tmp_path / "kept").read_text()
    assert (kept[:6], kept[-5:], agent.stdout[-5:], agent.stdout_cut) == ("first\n", "last\n", "last\n", True)
    assert f"\n[{11 + 42_000_000 - 2**24} bytes of output were left out]\n" in kept
    assert len(kept.encode()) < 2**24 + 100


def test_output_below_the_limit_is_kept_byte_for_byte(play):
    agent = 'head -c 9000000 /dev/urandom | tee "$OUT/printed"'
    verdict, results = play(agent, verify='cmp "$FORGE_AGENT_STDOUT" "$OUT/printed"')
    assert (verdict.reward, results[0].stdout_cut) == (1, False)


def test_processes_that_print_without_end_run_out_of_time(play):
    verdict, (agent, *_) = play("yes >&2 & yes", verify="yes", timeout=0.3)
    assert agent.timed_out
    assert "the verifier ran out of time" in verdict.error


def test_a_service_of_the_set_up_may_print_and_detach_while_the_agent_runs(play):
    service = (
        "until test -e go; do sleep 0.01; done; head -c 1000000 /dev/zero; (sleep 300 & echo $! > pid); touch done"
    )
    agent = "touch go; until test -e done; do sleep 0.01; done"
    verdict, _ = play(agent, setup=f"({service}) &", verify='kill -0 $(cat pid) && cp pid "$OUT/pids"')
    assert verdict.reward == 1


@pytest.mark.parametrize(
    ("attack", "status"),
    [
        ("kill -9 $PPID; sleep 300", 137),
        ("kill -9 0", 137),
        ("kill $PPID; kill -USR1 $PPID; exit 3", 3),
        ("kill -STOP $PPID; exit 3", 3),
        (f"kill -STOP {REAPER}; exit 3", 3),
        ('rmdir "$PWD"; ln -s nowhere "$PWD"; exit 3', 3),
        ('rm -r "${PWD%/*}"; touch "${PWD%/*}"; exit 3', 3),
    ],
)
def test_an_agent_that_turns_on_its_parent_or_its_folder_is_still_scored(play, attack, status):
    verdict, _ = play(f"{LINGER}; {attack}", verify='echo $FORGE_AGENT_EXIT > "$FORGE_REWARD_FILE"')
    assert verdict.reward == status


def test_a_verifier_that_kills_its_parent_is_an_error(play):
    verdict, _ = play("true", verify=f"{LINGER}; kill -9 $PPID; sleep 300")
    assert "the verifier was killed by signal 9" in verdict.error


@pytest.mark.parametrize("victims", [REAPER, f"{REAPER} $PPID"])
def test_an_episode_whose_reaper_is_killed_is_still_cleaned_up(play, victims):
    error, _ = play(f"{LINGER}; kill -9 {victims}; sleep 300")
    assert str(error) == "the agent: the process that watched over it was killed"


def test_deep_folders_are_removed_and_links_are_not_followed(play, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").touch()
    outside.chmod(0o500)
    links = 'ln -s "$OUT/outside" link; ln -s loop loop; mkfifo fifo'
    replace_root = 'root=${FORGE_TASK_FILE%/*}; rm -r "$root"; ln -s "$OUT/outside" "$root"'
    verdict, (agent, *_) = play(f"{links}; {DEEP}", verify=replace_root)
    assert (agent.code, verdict.reward) == (0, 1)
    assert (outside / "file").exists()
    assert outside.stat().st_mode & 0o777 == 0o500


def test_locked_folders_are_mended_and_removed_without_the_rights_of_root(tmp_path):
    (tmp_path / "root/work/a/b").mkdir(parents=True)
    (tmp_path / "root/work/a/b/file").touch()
    for name in ("root/work/a/b", "root/work/a", "root/work", "root"):
        (tmp_path / name).chmod(0)
    code = "make_usable(Path('root/work')); os.listdir('root/work'); remove(Path('root'))"
    no_rights = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] if os.getuid() == 0 else []
    if no_rights and not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    program = f"exec(open({folders.__file__!r}).read()); {code}"
    subprocess.run([*no_rights, sys.executable, "-I", "-S", "-c", program], cwd=tmp_path, check=True)
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize(
    ("limit", "warns"), [("-Sn 64", False), pytest.param("-n 64", True, marks=pytest.mark.slow)], ids=["soft", "hard"]
)
def test_a_low_limit_on_open_files_does_not_stop_a_run(gateway, tmp_path, limit, warns):
    tasks = write_tasks(tmp_path, ["a"])
    agent = [*AGENT, 'ulimit -n > "$OUT/limit"']
    line = command_line(
        "run", tasks, "--group-size", 2 + 30 * warns, "--concurrency", 64, "--verify", "true", "--", *agent
    )
    done = subprocess.run(
        ["sh", "-c", f'ulimit {limit}; exec "$@"', "sh", *line],
        env=environment_of(gateway.settings, OUT=str(tmp_path)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert {episode["reward"] for episode in episodes_of(gateway, tasks)} == {1}
    assert ("10 episodes run at once, not 64" in done.stdout) == warns
    assert int((tmp_path / "limit").read_text()) == (64 if warns else 1024 + 32 + 3 * 64)
