"""`forgeway rescore` and its route."""

import asyncio
import sys

import pytest
from typer.testing import CliRunner

from forgeway import ForgewayError
from forgeway.cli import load_command
from forgeway.commands.rescore.sources import _not_the_agents, from_file
from forgeway.pool import RunLockRequest
from forgeway.settings import EngineSettings, as_environment
from tests.support.in_process import ADMIN, gateway_here
from tests.support.pool import commit, open_group, score, states
from tests.support.scripted_engine import ScriptedEngine
from tests.support.small_run import blocks
from tests.support.stack import rows


@pytest.fixture
def forgeway(settings, tmp_path, monkeypatch):
    """Runs a command in this process, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(name, *arguments):
        return (
            CliRunner()
            .invoke(load_command(name), arguments, env=as_environment(settings), catch_exceptions=False)
            .stdout
        )

    return run


@pytest.fixture
async def episodes(pool):
    """Two of a trained group, then two of a group that was dropped for equal rewards. Every reply is "Hi"."""
    trained = await open_group(pool, task="trained", task_row={"answer": "Hi"})
    await score(pool, trained, [0, 1])
    async with pool.trainer_lock() as lock:
        await commit(pool, lock, await lock.window.take(1))
    dropped = await open_group(pool, task="dropped", task_row={"answer": "Bye"})
    await score(pool, dropped, [1, 1])
    assert await states(pool) == ["trained", "no_signal"]
    return [episode["id"] for group in (trained, dropped) for episode in group["episodes"]]


def rewards(settings):
    return [row["reward"] for row in rows(settings, "SELECT reward FROM episodes ORDER BY started_at, id")]


def test_a_file_corrects_rewards_and_the_command_names_the_version_to_roll_back_to(
    forgeway, episodes, settings, tmp_path
):
    (tmp_path / "fixed.csv").write_text(f"ID;Reward\n{episodes[0]};0.5\n{episodes[1]};1\n{episodes[2]};0\n")
    assert "Would change 2 of 3" in forgeway("rescore", "fixed.csv", "--dry-run")
    assert rewards(settings) == [0, 1, 1, 1]
    printed = forgeway("rescore", "fixed.csv", "--reason", "units were ignored")
    assert rewards(settings) == [0.5, 1, 0, 1]
    assert "groups that now use the new rewards: 1" in printed
    assert "Version 1 was the first" in printed and "`forgeway rollback 0`" in printed
    assert "from 0 to 0.5: units were ignored" in forgeway("show", episodes[0])


def test_the_manuals_function_gets_the_row_and_the_messages(forgeway, episodes, settings, tmp_path):
    (tmp_path / "my_rewards.py").write_text(blocks("guides/rewards.md", "python")[-1])
    forgeway("rescore", "--function", "my_rewards:score", "--task", "dropped")
    assert rewards(settings) == [0, 1, 0, 0]
    forgeway("rescore", "--function", "my_rewards:score", "--domain", "default", "--split", "train")
    assert rewards(settings) == [1, 1, 0, 0]


def test_a_mistake_anywhere_changes_nothing(forgeway, episodes, settings, tmp_path):
    (tmp_path / "buggy.py").write_text("async def score(episode):\n    return {'trained': 7}[episode['task']]\n")
    (tmp_path / "unknown.csv").write_text(f"id,reward\n{episodes[0]},7\nnobody,7\n")
    (tmp_path / "twice.csv").write_text(f"id,reward\n{episodes[0]},7\n{episodes[0]},8\n")
    for arguments, message in (
        (["--function", "buggy:score"], "KeyError: 'dropped'"),
        (["--function", "buggy:scroe"], "cannot load buggy:scroe"),
        (["unknown.csv"], "no episode or call 'nobody'"),
        (["twice.csv"], "two different rewards"),
        ([], "give either"),
    ):
        with pytest.raises(ForgewayError, match=message):
            forgeway("rescore", *arguments)
    assert rewards(settings) == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "text",
    [
        '{"id": "a", "reward": 0.5, "reason": "own"}\n',
        '[{"episode_id": "a", "reward": 0.5, "reason": "own"}]',
        "\ufeffid,reward,reason\r\na,.5,own\r\n,,\r\n",
    ],
    ids=["JSONL", "JSON", "CSV"],
)
def test_every_format_gives_the_same_correction(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    assert [vars(one) for one in from_file(tmp_path / "file", "given")] == [{"id": "a", "reward": 0.5, "reason": "own"}]


@pytest.mark.parametrize("row", ["a,", "a,nan", "a,1e300", "a,0,5", "a,passed"])
def test_a_reward_that_is_no_number_is_refused_by_its_line(tmp_path, row):
    (tmp_path / "file").write_text(f"id,reward\n{row}\n")
    with pytest.raises(ForgewayError, match="line 2"):
        from_file(tmp_path / "file", "given")


def test_the_route_corrects_an_episode_by_the_id_of_a_reply(gateway):
    with gateway.client() as forge:
        for episode in forge.open_group("rescored", size=2).episodes:
            reply = gateway.openai(episode).responses.create(model="policy", input="Hi")
            episode.finish(1)
        assert forge.rescore(reply.id, 0, reason="a bug") == {
            "id": episode.id,
            "reward": 0,
            "old_reward": 1,
            "group_state": "finished",
            "drop_reason": None,
            "first_trained_version": None,
            "roll_back_to": None,
        }
    stored = "SELECT reward, old_reward, reason FROM episodes e JOIN rescores ON episode_id = e.id WHERE e.id = $1"
    assert gateway.sql(stored, episode.id) == [{"reward": 0, "old_reward": 1, "reason": "a bug"}]
    for body in ({"reward": 1}, {"reward": "1", "reason": "r"}, {"reward": 1, "reason": ""}):
        assert gateway.admin.post(f"/api/episodes/{episode.id}/rescore", json=body).status_code == 422


def test_a_pinned_judge_is_not_taken_for_the_agent_unless_the_agent_is_pinned_too():
    agent, judge = {"id": "a", "excluded": None}, {"id": "b", "excluded": "pinned"}
    assert "pinned" in _not_the_agents([agent, judge])
    assert "pinned" not in _not_the_agents([judge])


@pytest.fixture
def with_engine(settings):
    with ScriptedEngine() as engine:
        yield settings.model_copy(update={"engine": EngineSettings(urls=[engine.url])})


async def test_the_route_cannot_change_a_launchers_reward_while_a_run_is_alive_and_the_command_can(
    forgeway, pool, with_engine, tmp_path
):
    launchers, own = await open_group(pool, scorer="token"), await open_group(pool)
    for group in (launchers, own):
        await score(pool, group, [0, 1])
    guarded, free = (group["episodes"][0]["id"] for group in (launchers, own))
    await pool.runs.lock("run", RunLockRequest(holder="me", host="here", pid=1, pid_namespace=""))
    (tmp_path / "fixed.csv").write_text(f"id,reward\n{guarded},0.5\n")

    async with gateway_here(with_engine) as http:

        async def post(episode_id):
            body = {"reward": 1000, "reason": "r"}
            return await http.post(f"/api/episodes/{episode_id}/rescore", json=body, headers=ADMIN)

        refused = await post(guarded)
        assert (refused.status_code, refused.json()["error"]["code"]) == (409, "run_in_progress")
        assert (await post(free)).status_code == 200
        await asyncio.to_thread(forgeway, "rescore", "fixed.csv")
        await pool.runs.unlock("run", "me")
        assert (await post(guarded)).json()["old_reward"] == 0.5
