from itertools import combinations, pairwise

import pytest

from forgeway.trainer.tree import Forest, Scorer
from tests.support.forests import random_pairs
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="module")
def scorers():
    return {"tree": Scorer(tiny_model()), "rows": Scorer(tiny_model("lfm2", layer_types=["conv", "full_attention"]))}


def fits(scorer, part, budget):
    return scorer.tokens(part) <= budget or len(part.shape.starts) == 1


@pytest.mark.parametrize("layout", ["tree", "rows"])
@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_a_plan_has_each_call_once_keeps_the_budget_and_gives_ranks_as_many_forwards(scorers, layout, ranks):
    scorer = scorers[layout]
    for seed in range(30):
        forest, budget = Forest.from_pairs(random_pairs(seed, count=1 + seed)), 5 + 3 * seed
        plan = scorer.plan(forest, budget, ranks)
        parts = [part for rank in plan for part in rank]
        assert len(plan) == ranks
        assert len({len(rank) for rank in plan}) == 1
        assert sorted(key for part in parts for key in part.keys) == sorted(forest.keys)
        assert sum(part.row_tokens for part in parts) == forest.row_tokens
        assert all(fits(scorer, part, budget) for part in parts)


def test_no_other_cuts_repeat_fewer_tokens(scorers):
    scorer = scorers["tree"]
    for seed in range(20):
        forest, budget = Forest.from_pairs(random_pairs(seed, count=8)), 20 + seed
        count = len(forest.shape.starts)
        every_split = (
            forest.parts(range(*run) for run in pairwise([0, *cuts, count]))
            for size in range(count)
            for cuts in combinations(range(1, count), size)
        )
        least = min(
            sum(p.tokens for p in parts) for parts in every_split if all(fits(scorer, p, budget) for p in parts)
        )
        assert sum(part.tokens for part in scorer.plan(forest, budget)[0]) == least


def test_groups_are_kept_whole_rather_than_parts_filled(scorers):
    forest = Forest.from_pairs([([group] * 100, [episode] * 11) for group in range(3) for episode in range(4)])
    assert [part.tokens for part in scorers["tree"].plan(forest, 270)[0]] == [140, 140, 140]


def test_an_episode_over_the_budget_stays_one_part(scorers):
    forest = Forest.from_pairs([([7] * 10 * turn, [7] * 5) for turn in range(1, 30)])
    assert [len(part.keys) for part in scorers["tree"].plan(forest, 50)[0]] == [29]


def test_ranks_are_balanced_by_cost_so_one_long_call_weighs_more_than_its_tokens(scorers):
    forest = Forest.from_pairs([([0] * 1000, [1])] + [([n] * 100, [1]) for n in range(1, 21)])
    assert [[part.tokens for part in rank] for rank in scorers["tree"].plan(forest, ranks=2)] == [[1000], [2000]]


def test_a_forest_within_the_budget_is_one_forward(scorers):
    forest = Forest.from_pairs(random_pairs(0, count=30))
    assert [part.tokens for part in scorers["tree"].plan(forest, forest.tokens)[0]] == [forest.tokens]


def test_on_a_cpu_large_trees_that_share_next_to_nothing_get_forwards_of_their_own(scorers):
    forest = Forest.from_pairs([([9] + [group] * 1099, [episode] * 11) for group in range(3) for episode in range(4)])
    assert [part.tokens for part in scorers["tree"].plan(forest)[0]] == [1140, 1140, 1140]
