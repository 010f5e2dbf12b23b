import random
from dataclasses import replace

import numpy as np
import pytest

from forgeway.trainer.tree import Forest
from forgeway.types import Call
from tests.support.forests import random_pairs


def call(id, new_ids, completion_ids, base=None, base_tokens=0, **fields):
    logprobs = [0.0] * len(completion_ids)
    return Call(
        id=id,
        base_id=base,
        base_tokens=base_tokens,
        new_ids=new_ids,
        completion_ids=completion_ids,
        logprobs=logprobs,
        **fields,
    )


def seen_by(forest, token):
    """The ids that the attention rule shows a token."""
    return tuple(forest.ids[: token + 1][forest.shape.ends[: token + 1] > token].tolist())


def predictions(forest):
    """For each key, the context and target of each sampled token."""
    flat = iter(zip((seen_by(forest, source) for source in forest.sources()), forest.targets().tolist(), strict=True))
    return {key: [next(flat) for _ in range(length)] for key, length in zip(forest.keys, forest.lengths, strict=True)}


def expected_predictions(pairs):
    return {
        str(index): [((*prompt, *completion[:at]), target) for at, target in enumerate(completion)]
        for index, (prompt, completion) in pairs
    }


@pytest.mark.parametrize("vocabulary", [2, 128])
def test_a_forest_holds_each_needed_prefix_once_and_predicts_each_token_from_its_own_prompt(vocabulary):
    for seed in range(60):
        pairs = random_pairs(seed, count=1 + seed % 14, longest_piece=4, vocabulary=vocabulary)
        forest = Forest.from_pairs(pairs)
        contexts = [seen_by(forest, token) for token in range(forest.tokens)]
        assert sorted(contexts) == sorted({tuple((p + c)[:n]) for p, c in pairs for n in range(1, len(p + c))})
        assert forest.shape.positions.tolist() == [len(context) - 1 for context in contexts]
        assert predictions(forest) == expected_predictions(enumerate(pairs))
        assert forest.row_tokens == sum(len(p + c) - 1 for p, c in pairs)


def test_stored_calls_give_the_forest_of_their_expanded_prompts():
    for seed in range(100):
        rng = random.Random(seed)
        calls, pairs = [], []
        for index in range(12):
            base = rng.randrange(index) if index and rng.random() < 0.8 else None
            whole = [] if base is None else pairs[base][0] + pairs[base][1]
            kept = rng.choice([len(whole), rng.randint(0, len(whole))])
            new_ids, completion = (rng.choices(range(3), k=rng.randint(least, 3)) for least in (int(not kept), 0))
            excluded = rng.choice([None, None, None, "undelivered"])
            calls.append(
                call(str(index), new_ids, completion, None if base is None else str(base), kept, excluded=excluded)
            )
            pairs.append((whole[:kept] + new_ids, completion))
        trained = [(index, pair) for index, pair in enumerate(pairs) if pair[1] and not calls[index].excluded]
        forest = Forest.from_calls(calls)
        assert predictions(forest) == expected_predictions(trained)
        assert forest.tokens == Forest.from_pairs(pair for _, pair in trained).tokens


def test_a_reply_with_three_children_enters_the_loss_once():
    children = [call(f"child{n}", [20 + n], [30, 31], "reply", 8) for n in range(3)]
    forest = Forest.from_calls([call("reply", [1, 2], [3, 4, 5, 6, 7, 8]), *children])
    assert sum(forest.lengths) == 12


def test_an_excluded_call_is_computed_only_where_a_later_prompt_needs_it():
    first = call("a", [1, 2], [3, 4], excluded="grammar")
    last = call("c", [8] * 50, [9], "b", 7, excluded="undelivered")
    forest = Forest.from_calls([first, call("b", [5], [6, 7], "a", 4), last])
    assert (forest.keys, forest.ids.tolist()) == (("b",), [1, 2, 3, 4, 5, 6])


def test_a_long_episode_is_merged_without_expanding_its_prompts():
    # Expanded, these prompts would be two billion tokens.
    ids = np.arange(50)
    calls = [call(str(n), ids, ids, str(n - 1) if n else None, 100 * n) for n in range(6400)]
    forest = Forest.from_calls(calls)
    assert (forest.tokens, len(forest.sources()), len(forest.shape.segments)) == (639_999, 320_000, 1)
    assert forest.row_tokens > 2e9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_id": "lost"}, "call b extends call lost, which does not come before it"),
        ({"base_tokens": 4}, "call b extends 4 tokens of a base that has 3"),
        ({"id": "a"}, "call a is given twice"),
        ({"temperature": 0.0}, "call b has temperature 0.0"),
        ({"temperature": float("nan")}, "call b has temperature nan"),
        ({"base_tokens": 0, "new_ids": []}, "call b has an empty prompt"),
    ],
)
def test_a_call_that_makes_no_sense_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        Forest.from_calls([call("a", [1, 2], [3]), replace(call("b", [4], [5], "a", 3), **change)])
