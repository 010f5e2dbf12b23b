"""The studies in examples/experiments: how they resume, how they score, and the figures that they report."""

import runpy
import shutil
import subprocess
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.stack import environment_of

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "examples/experiments"
ARMS = {"low": {"rate": 1}, "high": {"rate": 10}}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return import_module


def options(results, **changes):
    usual = {"seeds": [1, 2], "arms": None, "groups": 4, "held_out": 2, "report": False}
    return Namespace(results=results, **usual | changes)


def test_a_stopped_study_resumes_and_runs_seed_by_seed(script, tmp_path):
    started = []

    def run(arm, seed, _):
        started.append((seed, arm["rate"]))
        if len(started) == 3:
            raise KeyboardInterrupt
        return {"figure": seed * arm["rate"]}

    study = script("study")
    with pytest.raises(KeyboardInterrupt):
        study.run_study("rates", ARMS, run, options(tmp_path))
    saved = study.run_study("rates", ARMS, run, options(tmp_path, report=True))
    assert {arm: list(runs) for arm, runs in saved.items()} == {"low": [1], "high": [1]}

    results = study.run_study("rates", ARMS, run, options(tmp_path))
    assert started == [(1, 1), (1, 10), (2, 1), (2, 1), (2, 10)]
    assert study.by_seed(results["high"], lambda result: result["figure"], "d") == "10, 20"


@pytest.mark.parametrize(("arms", "changes"), [({"low": {"rate": 2}}, {}), (ARMS, {"groups": 5})])
def test_a_result_of_other_settings_is_refused_and_kept(script, tmp_path, arms, changes):
    run_study = script("study").run_study
    first = run_study("rates", ARMS, lambda *_: {"figure": 1}, options(tmp_path))
    with pytest.raises(SystemExit, match=r"low-seed1\.json was measured with other settings"):
        run_study("rates", arms, lambda *_: {"figure": 2}, options(tmp_path, **changes))
    assert run_study("rates", ARMS, None, options(tmp_path)) == first


def test_a_curve_has_the_mean_of_each_block_at_its_middle(script):
    assert script("study").block_means([0, 1, 1, 1, 0.25], 2) == [(1, 0.5), (3, 1), (4.5, 0.25)]


def test_no_held_out_question_is_trained_on_by_any_seed(script):
    needle = script("needle")
    splits = [split for seed in range(4) for split in needle.draw_tasks(seed, needle.GROUPS, needle.HELD_OUT)]
    assert len({task["question"] for split in splits for task in split}) == 4 * (needle.GROUPS + needle.HELD_OUT)


@pytest.mark.parametrize(
    ("reply", "reward", "starts_with_a_name", "has_a_name", "first_name_is_right"),
    [
        ("Mary-Ann.", 1, True, True, True),
        ("Bo, or Mary-Ann", 0, True, True, False),
        ("It is Mary-Ann, not Bo", 0, False, True, True),
        ("Mary", 0, False, False, False),
        ("", 0, False, False, False),
    ],
)
def test_a_wrong_name_is_told_from_a_wrong_format(
    script, reply, reward, starts_with_a_name, has_a_name, first_name_is_right
):
    task = {"question": "Bo likes tea. Mary-Ann hates rain. \nWho hates rain?", "answer": "Mary-Ann"}
    scored = script("needle").score(task, reply)
    assert scored["reward"] == reward
    assert list(scored["metadata"].values()) == [starts_with_a_name, has_a_name, first_name_is_right]


def test_the_windows_figures_agree_with_ones_worked_out_by_hand(script):
    window = script("window")
    run = {
        "steps": [{"at": 10, "seconds": 4}, {"at": 40, "seconds": 6}],
        "trained": [[2, window.LONG], [1, window.SHORT], [1, window.SHORT], [2, window.SHORT]],
    }
    assert (window.steps_per_minute(run), window.idle_share(run)) == (3, 0.75)
    assert [window.long_share(run, step) for step in (1, 2)] == [0, 0.25]


@pytest.mark.parametrize("name", ["losses", "rates", "window", "parallel", "context", "schema"])
def test_the_page_has_the_tables_that_the_saved_results_give(script, monkeypatch, capsys, tmp_path, name):
    shutil.copytree(ROOT / "docs/studies", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "argv", [name, "--results", str(tmp_path), "--report"])
    runpy.run_path(SCRIPTS / f"{name}.py", run_name="__main__")
    tables = [block.strip() for block in capsys.readouterr().out.split("\n\n") if block.startswith("|")]
    assert tables
    assert [table for table in tables if table not in (ROOT / "docs/studies.md").read_text()] == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arm"), [("domains", "mixed"), ("format", "penalty"), ("speed", "bonus")])
def test_a_study_runs_on_a_tiny_model(tmp_path, name, arm):
    from tests.support.training import save_byte_model  # it imports torch

    save_byte_model(tmp_path / "model", max_position_embeddings=4096)
    sizes = ["--seeds", "1", "--groups", "2", "--held-out", "2"]
    done = subprocess.run(
        [sys.executable, SCRIPTS / f"{name}.py", "--arms", arm, *sizes, "--results", tmp_path],
        env=environment_of(FORGEWAY_MODEL=str(tmp_path / "model")),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / name / f"{arm}-seed1.json").exists()
    assert "0%" in done.stdout.splitlines()[-1]
