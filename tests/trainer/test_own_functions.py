import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from forgeway.errors import ForgewayError
from forgeway.pool import open_pool
from forgeway.settings import RewardSettings
from forgeway.trainer.step.batch import TrainBatch
from tests.support.training import add_group, new_learner, random_group, rows, run_trainer, with_train

MANUAL = Path(__file__).parents[2] / "docs/guides/losses.md"


@pytest.fixture
def mine(monkeypatch):
    """The module `mine`, with the functions that the manual gives."""
    module = ModuleType("mine")
    for code in re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL):
        if "def " in code:
            exec(code, vars(module))
    monkeypatch.setitem(sys.modules, "mine", module)
    return module


def test_the_manuals_copy_of_cispo_gives_the_built_in_ones_weights_bit_for_bit(tiny_settings, mine):
    built_in, own = (new_learner(with_train(tiny_settings, loss=loss)) for loss in ("cispo", "mine:cispo"))
    for learner in (built_in, own):
        for seed in range(3):
            learner.gradient(TrainBatch.from_groups([random_group(seed), random_group(9)], RewardSettings()))
            learner.update(1e-2)
    torch.testing.assert_close(own.policy.parameters, built_in.policy.parameters, atol=0, rtol=0)


async def test_a_function_that_fails_stops_the_trainer_and_its_group_is_trained_once_it_is_mended(new_pool, mine):
    opened = await new_pool(groups_per_step=1, max_steps=1, loss="mine:loss")
    settings = opened.settings.model_copy(update={"reward": RewardSettings(advantage="mine:rule")})
    mine.rule, group = lambda group: 1 / 0, random_group(0, episodes=2, turns=1)
    async with open_pool(settings) as gateways_pool:
        await add_group(gateways_pool, group)

    with pytest.raises(ForgewayError, match="cannot load mine:loss"):
        await run_trainer(settings)
    mine.loss = lambda tokens: tokens.logprobs.sum()
    with pytest.raises(ForgewayError, match=r"reward\.advantage = 'mine:rule' raised ZeroDivisionError"):
        await run_trainer(settings)
    mine.rule = mine.leave_one_out
    with pytest.raises(ForgewayError, match=r"train\.loss = 'mine:loss' returned the shape"):
        await run_trainer(settings)
    assert await rows(opened, "SELECT state, attempts FROM _groups") == [("finished", 0)]

    mine.loss = mine.cispo
    await run_trainer(settings)
    gap = group.episodes[1].reward - group.episodes[0].reward
    stored = await rows(opened, "SELECT advantage FROM calls ORDER BY advantage")
    assert [advantage for (advantage,) in stored] == pytest.approx([-gap, gap])
