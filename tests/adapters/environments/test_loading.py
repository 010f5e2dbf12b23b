"""What a source gives, or why it is refused, before any episode is played."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from forgeway import ForgewayError
from forgeway.adapters.environments.private_random import PrivateRandom
from forgeway.adapters.launcher.tasks.environments import MODULES, load_environment
from forgeway.settings.tables import nested

SAMPLES = Path(__file__).with_name("samples")
INSTALLS = Path(__file__).parents[3] / ".venv-environments"
LOAD_EACH = """
import json, pickle, sys
from forgeway import ForgewayError
from forgeway.adapters.launcher.tasks.environments import load_environment

def tasks_or_refusal(source, split):
    try:
        _, environment = load_environment(source, split)
        pickle.loads(pickle.dumps(environment.rollout))  # as it would travel to another node
        return [task["prompt"] for task in environment.tasks]
    except ForgewayError as error:
        return str(error)

print(json.dumps({name: tasks_or_refusal(*request) for name, request in json.load(sys.stdin).items()}))
"""


def tasks(source, split="train"):
    return list(load_environment(source, split)[1].tasks)


def load_in(install, **requests):
    """The prompts of each source and split, or its refusal. One process loads them all, and finds no Docker."""
    environment = {"PATH": os.devnull, "PYTHONPATH": str(SAMPLES), "HOME": str(INSTALLS / install / "home")}
    command = [INSTALLS / install / "bin/python", "-c", LOAD_EACH]
    done = subprocess.run(command, input=json.dumps(requests), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("prefix", MODULES)
def test_a_missing_library_is_an_error_that_names_its_extra(prefix, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for module in [name for name in sys.modules if name.startswith(prefix.replace("-", "_"))]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.delitem(sys.modules, MODULES[prefix], raising=False)
    monkeypatch.setitem(sys.modules, prefix.replace("-", "_"), None)
    with pytest.raises(ForgewayError, match=re.escape(f'pip install ".[{prefix}]"')):
        tasks(f"{prefix}:anything")


def test_dotted_options_and_tables_are_merged():
    options = {"agent.kwargs": {"a": 1}, "agent.kwargs.b": 2, "agent.name": "x"}
    assert nested(options) == {"agent": {"kwargs": {"a": 1, "b": 2}, "name": "x"}}


def test_a_private_random_sequence_neither_disturbs_others_nor_is_disturbed():
    private, expected = PrivateRandom(7), random.Random(7)
    for _ in range(3):
        random.random()
        outside = random.getstate()
        with private:
            assert random.random() == expected.random()
        assert random.getstate() == outside


@pytest.mark.environments
@pytest.mark.usefixtures("loopback_only")
class TestWithTheLibraries:
    def test_reasoning_gym_holds_out_other_questions_even_if_there_are_few(self):
        source = "reasoning-gym:chain_sum,size=1000,max_terms=2,max_digits=1"
        train, held_out = ([task["prompt"] for task in tasks(source, split)] for split in ("train", "eval"))
        assert len(train) > len(held_out) > 0
        assert len({*train, *held_out}) == len(train) + len(held_out)

    def test_a_larger_size_keeps_the_tasks_of_a_smaller_one(self):
        # This generator draws from the global `random`.
        assert tasks("reasoning-gym:list_functions,size=9")[:5] == tasks("reasoning-gym:list_functions,size=5")

    def test_textarena_holds_out_other_seeds(self):
        train, held_out = (
            {task["seed"] for task in tasks("textarena:Blackjack-v0", split)} for split in ("train", "eval")
        )
        assert (len(train), len(held_out), train & held_out) == (500, 50, set())

    def test_games_from_one_seed_deal_the_same_cards_when_played_at_once(self):
        from forgeway.adapters.environments.textarena import _Game

        (task,) = tasks("textarena:Blackjack-v0,games=1")
        first, second = _Game(task), _Game(task)
        for move in ["[hit]", "[stand]"] * 2:
            first.move(move)
            second.move(move)
            assert first.observe() == second.observe()

    @pytest.mark.parametrize(
        ("source", "cause"),
        [
            ("reasoning-gym:chain-sums", "closest are chain_sum"),
            ("reasoning-gym:chain_sum,max_digit=1", "closest are max_digits"),
            ("reasoning-gym:chain_sum,min_terms=0", "min_terms must be positive"),
            ("reasoning-gym:chain_sum,size=many", "size must be a whole number"),
            ("reasoning-gym:countdown", "runs the model's answer as Python.*run_answers=true"),
            ("textarena:GuessTheNumber", "closest are GuessTheNumber-v0"),
            ("textarena:GuessTheNumber-v0,colour=red", "colour"),
            ("textarena:GuessTheNumber-v0-raw", "without -raw"),
            ("textarena:TicTacToe-v0", "players=1.*has to be 2"),
            ("textarena:TwentyQuestions-v0", "OpenRouter"),
        ],
    )
    def test_a_mistake_in_a_source_is_refused_with_its_cause(self, source, cause):
        with pytest.raises(ForgewayError, match=cause):
            tasks(source)

    def test_a_word_game_downloads_nothing_and_says_how_to_fetch_its_words(self, monkeypatch):
        import nltk

        monkeypatch.setattr(nltk.data, "path", [])
        monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("it asked for a download"))
        with pytest.raises(ForgewayError, match=re.escape("python -m nltk.downloader words")):
            tasks("textarena:Hangman-v0")

    def test_harbor_splits_a_folder_on_request_and_refuses_what_it_cannot_run(self, tmp_path):
        for number in range(8):
            shutil.copytree(SAMPLES / "tasks/greet", tmp_path / f"task-{number}")
            (tmp_path / f"task-{number}/instruction.md").write_text(f"Task {number}.")
        source = f"harbor:{tmp_path},environment.import_path=bubblewrap_sandbox:Bubblewrap"
        loaded = load_in(
            "harbor",
            whole=(source, "eval"),
            train=(f"{source},held_out=0.5", "train"),
            held_out=(f"{source},held_out=0.5", "eval"),
            one=(source.replace(",", "/task-3,"), "train"),
            no_task=(f"harbor:{tmp_path / 'nothing'}", "train"),
            no_docker=(f"harbor:{tmp_path}", "train"),
            misspelt=(f"{source},agent.nmae=x", "train"),
            unconnected=(f"{source},agent.name=oracle", "train"),
        )
        assert loaded["whole"] == [f"Task {number}." for number in range(8)]
        assert loaded["train"] and loaded["held_out"]
        assert sorted(loaded["train"] + loaded["held_out"]) == loaded["whole"]
        assert loaded["one"] == ["Task 3."]
        assert "holds no Harbor task" in loaded["no_task"]
        assert "Docker" in loaded["no_docker"] and "environment.type=NAME" in loaded["no_docker"]
        assert "agent.nmae" in loaded["misspelt"]
        assert "does not support base_url" in loaded["unconnected"]

    def test_verifiers_splits_a_taskset_on_request_and_defaults_to_no_cloud(self):
        source = "verifiers:doubles,agent.harness.id=null"
        loaded = load_in(
            "verifiers",
            whole=(source, "eval"),
            train=(f"{source},held_out=0.5", "train"),
            held_out=(f"{source},held_out=0.5", "eval"),
            unknown=("verifiers:triples", "train"),
            misspelt=(f"{source},taskset.frist=2", "train"),
            no_docker=("verifiers:doubles", "train"),
            hosted_judge=(f'{source},taskset.task.judges=[{{id = "reference"}}]', "train"),
            own_judge=(f'{source},taskset.task.judges=[{{id = "reference", base_url = "http://127.0.0.1"}}]', "train"),
        )
        assert loaded["whole"] == loaded["own_judge"] == [f"Double {number}." for number in range(1, 21)]
        assert loaded["train"] and loaded["held_out"]
        assert sorted(loaded["train"] + loaded["held_out"]) == sorted(loaded["whole"])
        assert "must already be installed" in loaded["unknown"]
        assert "frist" in loaded["misspelt"]
        assert "agent.runtime.type=NAME" in loaded["no_docker"]
        assert "taskset.task.judges.0.base_url" in loaded["hosted_judge"]
