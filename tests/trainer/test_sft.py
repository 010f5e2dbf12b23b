import asyncio
import json
import re
from functools import partial

import pytest
import torch

from forgeway.errors import ForgewayError
from forgeway.gateway.importing.command import import_episodes
from forgeway.pool import Candidate
from forgeway.trainer.sft import Recipe, fine_tune, split
from forgeway.trainer.step.batch import TrainBatch
from forgeway.up.ports import free_port
from tests.support.forests import plain_logprobs
from tests.support.training import (
    add_group,
    exit_status,
    new_learner,
    random_group,
    rows,
    run_trainer,
    trainer_process,
    with_prompts,
)


def episode(task, reward, answer="There are {} left."):
    messages = [
        {"role": "user", "content": f"Item {task}?"},
        {"role": "assistant", "content": answer.format(task)},
        {"role": "user", "content": "Thanks."},
        {"role": "assistant", "content": "Welcome."},
    ]
    return {"task_id": task, "reward": reward, "traj": messages}


async def bring_in(pool, tmp_path, records):
    (path := tmp_path / "shop.json").write_text(json.dumps(records))
    settings = pool.settings
    options = {"experiment": settings.experiment, "database_url": settings.database_url.get_secret_value()}
    await asyncio.to_thread(import_episodes, [path], model=settings.model, **options)


async def test_it_lowers_the_held_out_loss_from_the_best_episodes_and_rl_goes_on_from_its_version(
    new_pool, tmp_path, capsys
):
    pool = await new_pool(groups_per_step=1)
    await bring_in(pool, tmp_path, [episode(task, reward) for task in range(10) for reward in (0, 1)])
    await run_trainer(pool.settings, partial(fine_tune, Recipe(held_out=0.2, epochs=2, episodes_per_step=2)))
    before, after = re.search(r"on 2 episodes: (\S+) before, (\S+) after", capsys.readouterr().out).groups()
    assert float(after) < 0.9 * float(before)
    used = "SELECT reward, count(*) FROM episodes WHERE metadata ->> 'sft_version' = '1' GROUP BY 1"
    assert await rows(pool, used) == [(1, 8)]
    state = new_learner(pool.settings, (await pool.versions.newest()).path).optimizer.snapshot().state
    assert not any(rows.any() for key, rows in state.items() if not key.startswith("weight:"))

    await add_group(pool, random_group(0))
    await run_trainer(pool.settings, max_steps=1)
    assert await rows(pool, "SELECT version, parent, step FROM _versions WHERE version > 0 ORDER BY 1") == [
        (1, 0, 0),
        (2, 1, 1),
    ]


async def test_it_takes_pooled_episodes_but_none_of_an_evaluation_or_past_the_context(new_pool, tmp_path, caplog):
    pool = await new_pool()
    await bring_in(pool, tmp_path, [episode(0, 9, "x" * 5000)])
    with pytest.raises(ForgewayError, match="no call to train on"):
        await run_trainer(pool.settings, partial(fine_tune, Recipe()))
    assert "left out 2 calls" in caplog.text

    evaluation = [await add_group(pool, random_group(seed)) for seed in range(2)][1]
    await pool._database.fetch("UPDATE _episodes SET split = 'eval' WHERE group_id = $1", evaluation)
    with pytest.raises(ForgewayError, match="no episode has a reward of 5 or more"):
        await run_trainer(pool.settings, partial(fine_tune, Recipe(min_reward=5, imported=False)))
    await run_trainer(pool.settings, partial(fine_tune, Recipe(min_reward=2, imported=False)))
    assert await rows(pool, "SELECT task, floor(reward) FROM episodes WHERE metadata ? 'sft_version'") == [
        ("task-0", 2)
    ]


def test_its_loss_is_the_cross_entropy_of_the_replies_at_temperature_1(tiny_settings):
    learner, episodes = new_learner(tiny_settings), random_group(0).episodes
    pairs = [(prompt, call.completion_ids) for one in episodes for prompt, call in with_prompts(one)]
    expected = -torch.cat(plain_logprobs(learner.policy.module, pairs)).mean().item()
    assert learner.loss(TrainBatch.supervised([call for one in episodes for call in one.calls])) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("tasks", "fraction", "held"), [(20, 0.1, 2), (3, 0.1, 1), (1, 0.5, 0), (5, 0, 0), (2, 0.9, 1)]
)
def test_whole_tasks_are_held_out_and_one_is_always_left_to_train_on(tasks, fraction, held):
    candidates = [Candidate(f"{task}/{trial}", "", str(task)) for task in range(tasks) for trial in range(3)]
    training, held_out = ({id_.partition("/")[0] for id_ in side} for side in split(candidates, fraction))
    assert (len(training), len(held_out)) == (tasks - held, held)


@pytest.mark.slow
async def test_the_command_makes_a_version_on_two_ranks(new_pool, tmp_path):
    pool = await new_pool()
    await bring_in(pool, tmp_path, [episode(task, 1) for task in range(10)])
    torchrun = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", str(free_port()))
    options = ("--source", "imported", "--domain", "shop", "--epochs", "2", "--learning-rate", "3e-3")
    with trainer_process(pool.settings, *torchrun, "--nproc-per-node", "2", "-m", "forgeway", "sft", *options) as sft:
        assert await exit_status(sft) == 0, sft.output()
        assert sft.output().count("Version 1 is version 0 fine-tuned on 9 episodes.") == 1
