"""A rule's change waits while held-out reward rises, and while an earlier change has not had its time."""

import json

import pytest

from forgeway.diagnose import rules
from tests.support.pool import open_group, score

RATE = "train.learning_rate"


async def add_steps(pool, entropies, rates=None):
    """Step n makes version n, and the reward stays where it is."""
    for step, (entropy, rate) in enumerate(zip(entropies, rates or [1e-3] * len(entropies), strict=True), 1):
        metrics, config = {"entropy": entropy, "reward_mean": 0.5}, {"train": {"learning_rate": rate}}
        await pool._database.fetch(
            """WITH version AS (INSERT INTO _versions (version, step, state, lora_rank) VALUES ($1, $1, 'retired', 0))
               INSERT INTO _steps VALUES ($1, $1, $2, $3)""",
            *(step, json.dumps(metrics), json.dumps(config)),
        )


async def evaluate(pool, version, solved, **fields):
    for task in range(4):
        group = await open_group(pool, size=1, task=f"held-out {task}", split="eval", version=version, **fields)
        await score(pool, group, [float(task < solved)])


async def findings(pool):
    return {finding.name: finding for finding in rules.find(await pool.diagnosis.evidence())}


def falling(steps):
    return [0.8**step for step in range(steps)]


@pytest.mark.parametrize(
    ("solved_by_version", "waits"),
    [
        ({0: 1, 28: 4}, True),
        ({0: 1, 20: 4, 28: 4}, True),
        ({0: 1, 28: 1}, False),
        ({0: 0, 20: 4, 28: 2}, False),
        ({0: 1, 5: 4}, False),
    ],
    ids=["rose", "rose and held", "flat", "fell since", "rose long ago"],
)
async def test_the_learning_rate_is_not_halved_while_held_out_reward_rises(pool, solved_by_version, waits):
    await add_steps(pool, falling(30))
    for version, solved in solved_by_version.items():
        await evaluate(pool, version, solved)
    finding = (await findings(pool))["entropy_collapse"]
    assert finding.change == (None if waits else (RATE, 5e-4))
    assert ("held-out reward went from 0.25 (version 0) to 1 (version 28)" in finding.advice) == waits


@pytest.mark.parametrize("metadata", [{"dry_run": True}, {"planned_tasks": 8}])
async def test_a_dry_run_or_an_unfinished_evaluation_is_not_weighed(pool, metadata):
    await add_steps(pool, falling(30))
    await evaluate(pool, 0, 1)
    await evaluate(pool, 28, 4, metadata=metadata)
    assert (await findings(pool))["entropy_collapse"].change == (RATE, 5e-4)


@pytest.mark.parametrize(
    ("entropies", "advice"),
    [
        (falling(24), "went from 0.001 to 0.0005 at step 21, and its effect needs 10 steps"),
        ([*falling(20), *[0.01] * 15], "and the steps since then do not show this"),
        (falling(35), "Lower train.learning_rate"),
    ],
    ids=["too soon", "it helped", "it did not help"],
)
async def test_a_rate_that_was_halved_is_halved_again_only_if_the_fall_goes_on(pool, entropies, advice):
    await add_steps(pool, entropies, [1e-3] * 20 + [5e-4] * (len(entropies) - 20))
    finding = (await findings(pool))["entropy_collapse"]
    assert advice in finding.advice
    assert finding.change == ((RATE, 2.5e-4) if advice.startswith("Lower") else None)


async def test_flat_training_curves_are_no_finding_while_held_out_reward_rises(pool):
    await add_steps(pool, [1.0] * 12)
    assert list(await findings(pool)) == ["policy_hardly_moves"]
    await evaluate(pool, 0, 1)
    await evaluate(pool, 12, 4)
    assert await findings(pool) == {}
