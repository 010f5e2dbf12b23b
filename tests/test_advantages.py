"""Every expected value here is worked out by hand from the formulas in docs/guides/rewards.md."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgeway.advantages import advantages, batch_advantages, drop_reason
from forgeway.pool import open_pool
from forgeway.settings import RewardSettings
from forgeway.types import Call, Episode, Group
from forgeway.up.imports import FunctionFailed
from tests.support.pool import add_call, commit, open_group


def call(id, excluded=None, **rewards):
    return Call(id=id, new_ids=[], completion_ids=[], logprobs=[], excluded=excluded, rewards=rewards)


def episode(reward, *calls, seconds=0.0):
    calls = [call(one) if isinstance(one, str) else one for one in calls]
    return Episode(id=f"of {calls[0].id}", reward=reward, calls=calls, seconds=seconds)


def advantages_of(*episodes, domain="default", **settings):
    return pytest.approx(advantages(Group(id="g", domain=domain, episodes=episodes), RewardSettings(**settings)))


def test_with_outcomes_alone_every_call_gets_the_reward_less_the_groups_mean():
    assert advantages_of(episode(1, "a1", "a2", "a3"), episode(0, "b")) == {"a1": 0.5, "a2": 0.5, "a3": 0.5, "b": -0.5}


def test_a_process_reward_reaches_its_call_and_those_before_it():
    # G = (1.25, 1.25, 1) and (0): the episodes' means are 7/6 and 0.
    found = advantages_of(episode(1, "a1", call("a2", x=1, y=-0.5), "a3"), episode(0, "b"), process_weight=0.5)
    assert found == {"a1": 1.25 - 7 / 12, "a2": 1.25 - 7 / 12, "a3": 1 - 7 / 12, "b": -7 / 12}


def test_a_discount_weakens_what_comes_later():
    # G = (0.25 − 0.5, 0.5 − 1, 1) and (1): the episodes' means are 1/12 and 1.
    found = advantages_of(episode(1, "a1", call("a2", x=-1), "a3"), episode(1, "b"), discount=0.5)
    assert found == {"a1": -0.25 - 13 / 24, "a2": -0.5 - 13 / 24, "a3": 11 / 24, "b": 11 / 24}


def test_speed_pays_successes_against_their_median_and_giving_up_earns_nothing():
    # The median success takes 30 s, so the speeds are 3/4, 1/2, 1/4 and 0, and G = 1.3, 1.2, 1.1 and 0.5.
    episodes = [episode(1, "a", seconds=10), episode(1, "b", seconds=30), episode(1, "c", seconds=90)]
    found = advantages_of(*episodes, episode(0.5, "quit", seconds=1), speed_weight=0.4)
    assert found == {"a": 0.275, "b": 0.175, "c": 0.075, "quit": -0.525}


def test_a_reply_that_never_arrived_is_no_action_but_one_under_a_grammar_is():
    calls = ["a1", call("lost", "undelivered", x=9), call("json", "grammar", x=1), "a2"]
    # G(a2) = 1, G(json) = 1.5, G(a1) = 0.75. An episode that never called the policy is not in the baseline.
    found = advantages_of(episode(1, *calls), episode(0, "b"), episode(5, call("other", "pinned")), discount=0.5)
    assert found == {"a1": 0.75 - 0.4375, "a2": 1 - 0.4375, "b": -0.4375}


def test_an_episode_with_nothing_to_train_on_is_still_in_the_baseline_and_a_simulated_user_earns_nothing():
    timed_out = episode(0, call("cut", "undelivered"))
    found = advantages_of(episode(1, "a", call("user", "pinned", truncation=-1)), episode(1, "b"), timed_out)
    assert found == {"a": 1 / 3, "b": 1 / 3}


def test_weights_differ_by_domain():
    episodes = episode(0, call("a", truncation=-1, repetition=-1, posted=1)), episode(0, "b")
    settings = {"checks": {"truncation": 0.5}, "domains": {"code": {"process_weight": 2, "checks": {"repetition": 3}}}}
    assert advantages_of(*episodes, **settings) == {"a": 0.25, "b": -0.25}
    assert advantages_of(*episodes, domain="code", **settings) == {"a": -2.5, "b": 2.5}


@given(st.lists(st.floats(-10, 10), min_size=2, max_size=6), st.integers(2, 30))
def test_splitting_an_episode_into_branches_changes_no_other_advantage(rewards, branches):
    others = [episode(reward, f"e{at}") for at, reward in enumerate(rewards[1:])]
    whole = advantages(Group(id="g", episodes=[episode(rewards[0], "one"), *others]), RewardSettings())
    split = episode(rewards[0], *(f"branch{at}" for at in range(branches)))
    expected = {f"branch{at}": whole["one"] for at in range(branches)} | {k: v for k, v in whole.items() if k != "one"}
    assert advantages_of(split, *others) == expected


@pytest.mark.parametrize(
    ("normalize", "expected"),
    [
        ("none", {"a": -1, "b": 1, "b2": 1, "c": -7, "d": 7}),
        ("group", {"a": -1, "b": 1, "b2": 1, "c": -1, "d": 1}),
        # The returns 0, 2, 18 and 32 have the mean 13 and the variance (169 + 121 + 25 + 361) / 4 = 13².
        ("batch", {"a": -1 / 13, "b": 1 / 13, "b2": 1 / 13, "c": -7 / 13, "d": 7 / 13}),
    ],
)
def test_normalizing_divides_by_the_population_deviation_in_which_each_episode_counts_once(normalize, expected):
    groups = [
        Group(id="near", episodes=[episode(0, "a"), episode(2, "b", "b2")]),
        Group(id="far", episodes=[episode(18, "c"), episode(32, "d")]),
    ]
    assert batch_advantages(groups, RewardSettings(normalize=normalize)) == pytest.approx(expected)


def test_equal_episodes_whose_calls_differ_are_not_divided_by_rounding_noise():
    episodes = [episode(0.1 + 0.2, "a"), episode(-0.2, call("b", bonus=1), "b2")]
    found = batch_advantages([Group(id="g", episodes=episodes)], RewardSettings(normalize="group"))
    assert found == pytest.approx({"a": 0, "b": 0.5, "b2": -0.5})


def test_equal_returns_are_no_signal_whatever_their_rounding():
    def reason(*rewards):
        return drop_reason(
            Group(id="g", episodes=[episode(r, f"c{at}") for at, r in enumerate(rewards)]), RewardSettings()
        )

    assert [reason(*[0.7] * 6), reason(0.1 + 0.2, 0.3), reason(0.7), reason(0.7, 0.2)] == ["no_signal"] * 2 + [
        "too_few",
        None,
    ]


@pytest.fixture
def with_rule(monkeypatch):
    def settings(rule):
        monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(rule=rule))
        return RewardSettings(advantage="mine:rule", discount=0.5)

    return settings


PAIR = Group(id="g", episodes=[episode(4, "a", call("skipped", "grammar"), "b"), episode(0, "c")])


def test_ones_own_rule_gives_a_number_for_each_episode_or_for_each_call_in_order(with_rule):
    assert advantages(PAIR, with_rule(lambda group: np.array(group.rewards) - 1)) == {"a": 3, "b": 3, "c": -1}
    assert advantages(PAIR, with_rule(lambda group: group.returns)) == {"a": 2.5, "b": 2.5, "c": 0}
    assert advantages(PAIR, with_rule(lambda group: [[10, 20], group.call_returns[0][0]])) == {"a": 10, "b": 20, "c": 1}


def test_a_group_is_dropped_by_the_advantages_of_ones_own_rule(with_rule):
    equal = Group(id="g", episodes=[episode(1, "a"), episode(1, "b")])
    assert drop_reason(equal, with_rule(lambda group: group.rewards)) is None
    assert drop_reason(PAIR, with_rule(lambda group: [0, 0])) == "no_signal"


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda group: 1 / 0, r"raised ZeroDivisionError: .*test_advantages\.py, line \d+"),
        (lambda group: 1.0, "an entry for each of 2 episodes"),
        (lambda group: [1, 2, 3], "an entry for each of 2 episodes"),
        (lambda group: {0: 1, 1: 2}, "an entry for each of 2 episodes"),
        (lambda group: [[1], [2]], "1 advantages for an episode with 2 calls"),
        (lambda group: [1, math.nan], "nan, not a finite number"),
        (lambda group: [1, "2"], "'2', not a finite number"),
    ],
)
def test_a_faulty_rule_is_named_with_its_fault_and_drops_no_group(with_rule, rule, words):
    with pytest.raises(FunctionFailed, match=f"reward.advantage = 'mine:rule' .*{words}"):
        advantages(PAIR, with_rule(rule))
    assert drop_reason(PAIR, with_rule(rule)) is None


async def test_every_part_is_stored_by_name_and_time_in_the_gateway_is_left_out(new_settings):
    async with open_pool(new_settings({"reward.speed_weight": 1.0})) as pool:
        quick, slow, failed = (one["id"] for one in (await open_group(pool, size=3))["episodes"])
        # Two calls side by side wait 2,000 s together, and take 1,000 s more. The other episode takes 3,000 s.
        first = await add_call(pool, quick, seconds=3000, queued_seconds=2000, rewards={"style": 0.5})
        await add_call(pool, quick, seconds=3000, queued_seconds=2000)
        other = await add_call(pool, slow, seconds=3000)
        await pool.episodes.finish(failed, error="the sandbox did not start")
        for episode_id in (quick, slow):
            await pool.episodes.finish(episode_id, reward=1)
        async with pool.trainer_lock() as lock:
            await commit(pool, lock, await lock.window.take(1))
        parts = {(e, c, name): r for e, c, name, r in await pool._database.fetch("TABLE rewards")}
        stored = dict(await pool._database.fetch("SELECT id, advantage FROM calls"))
    speeds = {(quick, None, "speed"): 2 / 3, (slow, None, "speed"): 2 / 5}
    outcomes = {(quick, None, "outcome"): 1, (slow, None, "outcome"): 1}
    assert parts == pytest.approx(speeds | outcomes | {(quick, first, "style"): 0.5}, abs=0.01)
    assert stored[other] == pytest.approx(1.4 - (1 + 2 / 3 + 0.25 + 1.4) / 2, abs=0.01)
