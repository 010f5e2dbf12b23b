"""One command takes each library's tasks, agent and reward through a training step. Only the replies are scripted."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import forgeway
from forgeway.settings import as_environment
from tests.support.launching import asked
from tests.support.stack import ADMIN_KEY, environment_of, run_command

pytestmark = pytest.mark.environments

SAMPLES = Path(__file__).with_name("samples")
INSTALLS = Path(__file__).parents[3] / ".venv-environments"
HARBOR = f"harbor:{SAMPLES / 'tasks'},environment.import_path=bubblewrap_sandbox:Bubblewrap"


def run_in(install, *arguments, environment):
    """Runs `forgeway` from one of the installs that have a library and the launcher, but no torch."""
    variables = {**environment, "PYTHONPATH": str(SAMPLES), "HOME": str(INSTALLS / install / "home")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [INSTALLS / install / "bin/forgeway", *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def episodes(stack, done, domain):
    """Those of the domain's newest group, each with the step that trained on it."""
    assert done.returncode == 0, done.stdout + done.stderr
    sql = """SELECT e.*, g.step FROM episodes e JOIN groups g ON g.id = e.group_id
             WHERE g.id = (SELECT group_id FROM episodes WHERE domain = $1 ORDER BY started_at DESC LIMIT 1)
             ORDER BY e.reward DESC NULLS LAST"""
    return stack.sql(sql, domain)


def assert_trained(stack, played):
    (step,) = stack.sql("SELECT * FROM steps WHERE step = $1", played[0]["step"])
    assert step["metrics"]["grad_norm"] > 0


def test_a_reasoning_gym_task_is_trained_on(stack):
    replies = iter(["I add them. <answer>{}</answer>", "{}", "<answer>many</answer>"])

    def solve(body):
        first, sign, second = re.search(r"(\d) ([+-]) (\d) =", asked(stack.engine, body)).groups()
        return next(replies).format(int(first) + int(sign + second))

    stack.engine.script = solve
    source = "reasoning-gym:chain_sum,size=1,max_terms=2,max_digits=1"
    done = run_command("run", source, "--group-size", "3", settings=stack.settings)
    played = episodes(stack, done, "reasoning-gym:chain_sum")
    assert [episode["reward"] for episode in played] == [1, 1, 0]
    assert_trained(stack, played)


def test_a_reasoning_gym_scorer_that_raises_on_an_answer_is_an_error_but_prose_without_one_scores_0(stack):
    stack.engine.say("I do not know.", "<answer>many</answer>")
    done = run_command("run", "reasoning-gym:prime_factorization,size=1", "--group-size", "2", settings=stack.settings)
    prose, unreadable = episodes(stack, done, "reasoning-gym:prime_factorization")
    assert (prose["reward"], unreadable["reward"]) == (0, None)
    assert "ValueError" in unreadable["error"]


def test_a_textarena_game_of_several_turns_is_trained_on(stack):
    openings = iter(["[1]", "I pass."])

    def count_up_or_pass(body):
        game = asked(stack.engine, body)
        if "[Player] " not in game:
            return next(openings)
        return "I pass." if "I pass." in game else f"[{game.count('number is higher') + 1}]"

    stack.engine.script = count_up_or_pass
    source = "textarena:GuessTheNumber-v0,games=1,max_number=4"
    done = run_command("run", source, "--group-size", "2", settings=stack.settings)
    won, lost = played = episodes(stack, done, "textarena:GuessTheNumber-v0")
    assert (won["reward"], lost["reward"]) == (1, 0)
    assert won["num_calls"] == won["metadata"]["turn_count"] > 1
    assert lost["metadata"]["invalid_move"]
    assert_trained(stack, played)


def test_a_textarena_opponent_plays_the_other_seat_and_is_not_trained_on(stack):
    # Cells 0 to 6 in turn give the first player the diagonal 2, 4, 6.
    stack.engine.say(*(f"[{cell}]" for cell in range(7)))
    source = "textarena:TicTacToe-v0,games=1,players=2"
    done = run_command("run", source, "--group-size", "1", settings=stack.settings)
    (episode,) = episodes(stack, done, "textarena:TicTacToe-v0")
    seat = int(episode["metadata"]["role"].removeprefix("Player "))
    trained = [turn for turn, call in enumerate(stack.calls(episode["id"])) if not call["excluded"]]
    assert trained == list(range(seat, 7, 2))
    assert episode["reward"] == [1, -1][seat]


def test_python_takes_a_source_too_and_a_game_whose_calls_run_out_is_lost(stack, monkeypatch):
    for name, value in as_environment(stack.settings).items():
        monkeypatch.setenv(name, value)
    stack.engine.say("[20]")
    forgeway.train("textarena:GuessTheNumber-v0-hardcore,games=1,min_number=21", group_size=1, max_calls=1)
    (episode,) = stack.sql("SELECT * FROM episodes WHERE domain = 'textarena:GuessTheNumber-v0-hardcore'")
    assert (episode["reward"], episode["error"], episode["num_calls"]) == (0, None, 1)


def test_a_harbor_task_is_played_by_terminus_and_trained_on_and_a_broken_verifier_is_an_error(stack):
    words = iter(["hello", "goodbye", "crash"])

    def write_then_stop(body):
        is_first_turn = asked(stack.engine, body).count("<|im_start|>assistant") == 1
        commands = [{"keystrokes": f"echo {next(words)} > /app/greeting.txt\n", "duration": 2}] if is_first_turn else []
        return json.dumps({"analysis": "", "plan": "", "commands": commands, "task_complete": not is_first_turn})

    stack.engine.script = write_then_stop
    done = run_in("harbor", "run", HARBOR, "--group-size", "3", environment=environment_of(stack.settings))
    played = episodes(stack, done, HARBOR.partition(",")[0])
    assert [episode["reward"] for episode in played] == [1, 0, None]
    assert "RewardFileNotFoundError" in played[2]["error"]
    # Terminus asks once whether the task is really complete. It would make more calls if it summarised.
    assert [episode["num_calls"] for episode in played] == [3, 3, 3]
    assert_trained(stack, played)


def test_a_verifiers_taskset_is_trained_on_and_a_broken_reward_is_an_error(stack):
    stack.engine.say("42", "43", "many")
    environment = {**os.environ, "FORGEWAY_URL": stack.url, "FORGEWAY_ADMIN_KEY": ADMIN_KEY}
    source = "verifiers:doubles,size=1,taskset.first=21,agent.harness.id=null"
    done = run_in("verifiers", "run", source, "--group-size", "3", environment=environment)
    played = episodes(stack, done, "verifiers:doubles")
    assert [episode["reward"] for episode in played] == [1, 0, None]
    assert played[0]["metadata"]["correct"] == 1
    assert "invalid literal for int()" in played[2]["error"]
    assert_trained(stack, played)


def test_a_verifiers_simulated_user_with_a_model_of_its_own_is_not_trained_on(stack):
    stack.engine.say("Double 1, please.", "2", "###DONE###")
    source = "verifiers:doubles,size=1,id=user-sim,assistant.harness.id=null,user.model=policy@0"
    done = run_in("verifiers", "run", source, "--group-size", "1", environment=environment_of(stack.settings))
    (episode,) = episodes(stack, done, "verifiers:doubles")
    assert episode["reward"] == 1, episode["error"]
    assert [call["excluded"] is None for call in stack.calls(episode["id"])] == [False, True, False]


def test_eval_plays_held_out_tasks_of_several_environments(stack, tmp_path):
    sources = ["reasoning-gym:leg_counting,size=2", "textarena:Blackjack-v0,games=1"]
    report = tmp_path / "report.json"
    done = run_command(
        "eval", *sources, "--versions", "0", "--samples", "1", "--report", report, settings=stack.settings
    )
    assert done.returncode == 0, done.stdout + done.stderr
    scored = stack.sql("SELECT domain FROM episodes WHERE split = 'eval' AND reward IS NOT NULL ORDER BY domain")
    assert [row["domain"] for row in scored] == [*["reasoning-gym:leg_counting"] * 2, "textarena:Blackjack-v0"]
