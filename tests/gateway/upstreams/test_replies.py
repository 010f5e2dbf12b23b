"""Reading the streams of chat providers, which differ in their details."""

import pytest

from forgeway.gateway.conversation import ToolCall
from forgeway.gateway.upstreams.provider import DONE
from forgeway.gateway.upstreams.replies import ChatReader


def read(*deltas):
    reader = ChatReader()
    for event in [{"choices": []}, *({"choices": [{"delta": delta}]} for delta in deltas), DONE]:
        reader.feed(event)
    return reader.read(reader.body())


def piece(arguments, call_id=None, **index):
    function = {"name": call_id and f"tool-{call_id}", "arguments": arguments}
    return {"tool_calls": [{"id": call_id, "function": function, **index}]}


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("{", "a", index=0), piece("[", "b", index=1), piece("}", index=0), piece("]", index=1)],
        [piece("{", "a", index=0), piece("}", "a", index=0), piece("[]", "b", index=0)],
        [piece("{", "a"), piece("}"), piece("[]", "b")],
    ],
    ids=["interleaved", "one index", "no index"],
)
def test_parallel_calls_are_told_apart_however_they_are_numbered(pieces):
    answer = read(*pieces)
    assert answer.message.tool_calls == (ToolCall("a", "tool-a", "{}"), ToolCall("b", "tool-b", "[]"))
    assert answer.finish_reason == "tool_calls"


def test_reasoning_under_both_names_is_read_once_and_a_refusal_is_text():
    message = read({"reasoning": "Hm", "reasoning_content": "Hm"}, {"reasoning": "."}, {"refusal": "No."}).message
    assert (message.reasoning, message.content) == ("Hm.", "No.")
