"""The demonstrations that two studies fine-tune on, which are recorded from the real built-in agent."""

from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/experiments")
    return import_module


def learned(record):
    """Each reply that is trained on, as the names of its calls or as its text."""
    replies = [each for each in record["messages"] if each["role"] == "assistant" and each.get("weight", 1)]
    return [reply["content"] or [call["function"]["name"] for call in reply["tool_calls"]] for reply in replies]


def test_a_long_book_is_read_to_its_end_only_with_the_context_action(script, monkeypatch):
    study = script("context")
    monkeypatch.setattr(study, "DEMONSTRATIONS", 3)
    before_the_action, after_it, short_book, overflowing = study.demonstrations()

    assert learned(before_the_action) == [["read"], ["read"], ["drop_results"]]
    assert "[dropped]" in [message["content"] for message in after_it["messages"]]
    for record in (after_it, short_book):
        call, answer = learned(record)
        assert call == ["read"] and f"There are {answer} " in record["messages"][-2]["content"]
    assert learned(overflowing) == [["read"]] * 3


def test_a_third_of_the_demonstrations_call_in_parallel(script, monkeypatch):
    study = script("parallel")
    monkeypatch.setattr(study, "DEMONSTRATIONS", 3)
    one_by_one = [["order"], ["order"], "Done."]
    assert list(map(learned, study.demonstrations())) == [[["order", "order"], "Done."], one_by_one, one_by_one]
