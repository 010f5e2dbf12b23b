import pytest

from tests.chaos.checker import Checker
from tests.chaos.run import strike
from tests.chaos.world import World

pytestmark = pytest.mark.slow

# Each is something that must never happen, and the checker's words for it.
DAMAGE = {
    "UPDATE _calls SET version = version + 1 WHERE version = 1": "calls have a false version label",
    "UPDATE _episodes SET reward = 1 - reward": "acknowledged rewards are missing",
    "UPDATE _episodes SET state = 'scored', reward = -1 WHERE state = 'failed'": "episodes were scored for a fault",
    "UPDATE _episodes SET state = 'scored', reward = -0.5 WHERE error LIKE 'a gateway was killed%'": (
        "episodes were scored for a killed gateway"
    ),
    "INSERT INTO trainings SELECT * FROM trainings LIMIT 1": "groups were not trained exactly once",
}


async def test_nothing_is_lost_or_trained_twice_and_the_checker_would_see_it(tmp_path):
    async with World(tmp_path).running() as world:
        seen = await strike(world, count=15, seed=0, long=False)
        assert seen.blamed and (await Checker(world, seen).run()).violations == {}

        for statement in DAMAGE:
            await world.sql(statement)
        await world.sql("DELETE FROM _calls WHERE id = $1", seen.replies[-1].id)
        found = (await Checker(world, seen).run()).violations
    assert found.keys() >= {
        *DAMAGE.values(),
        "delivered replies are missing",
        "weights differ from an undisturbed trainer's",
    }
