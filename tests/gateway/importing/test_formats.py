"""One conversation, as each tool logs it and in each container, gives the same calls. What differs is said."""

import contextlib
import copy
import json

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from forgeway.errors import ForgewayError
from forgeway.gateway.importing.command import read_episodes
from forgeway.gateway.importing.files import BadRecord
from forgeway.gateway.importing.replies import ImportCodec
from forgeway.gateway.importing.trajectories import read_trajectory
from tests.support.model_families import PLAIN, QWEN3

SYSTEM, QUESTION, THOUGHT, REMARK, ANSWER = "Be brief.", "How many bolts?", "Look it up.", "One moment.", "41."
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
FUNCTION = {"name": "stock", "description": "Counts an item.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"item": "bolt"}
CALL = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": json.dumps(ARGUMENTS)}}
OPENING = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
CALLING = {"role": "assistant", "content": REMARK, "tool_calls": [CALL]}
ENDING = [{"role": "tool", "content": "41", "tool_call_id": "c1"}, {"role": "assistant", "content": ANSWER}]
CHAT = {"tools": TOOLS, "messages": [*OPENING, CALLING | {"reasoning_content": THOUGHT}, *ENDING]}
NAMED_CALL = {"name": "stock", "arguments": ARGUMENTS}
THINKING = {"type": "thinking", "thinking": THOUGHT, "signature": "abc"}
EXIT = {"role": "exit", "content": "a patch", "extra": {"exit_status": "Submitted"}}


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


LOGS = {
    "thinking": {"tools": TOOLS, "messages": [*OPENING, CALLING | {"thinking": THOUGHT}, *ENDING]},
    "completion": {"tools": TOOLS, "prompt": OPENING, "completion": CHAT["messages"][2:]},
    "anthropic": {
        "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "stock", "description": FUNCTION["description"], "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
            {
                "role": "assistant",
                "content": [
                    THINKING,
                    {"type": "text", "text": REMARK},
                    {"type": "tool_use", "id": "toolu_1", "name": "stock", "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "41"}]},
            {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
        ],
    },
    "swe-agent": {
        "environment": "shop",
        "trajectory": [{"action": "stock bolt", "observation": "41", "response": REMARK, "thought": REMARK}],
        "history": [
            *(message | {"agent": "main", "message_type": "observation"} for message in OPENING),
            CALLING | {"agent": "main", "thought": REMARK, "action": "stock bolt", "thinking_blocks": [THINKING]},
            {"role": "tool", "content": "41", "agent": "main", "tool_call_ids": ["c1"]},
            {"role": "assistant", "content": "A summary.", "agent": "summarizer"},
            ENDING[1] | {"agent": "main"},
        ],
        "info": {"exit_status": "submitted"},
        "replay_config": json.dumps({"problem_statement": {"id": "shop-7"}}),
    },
    "mini-swe-agent": {
        "trajectory_format": "mini-swe-agent-1.1",
        "instance_id": "shop-7",
        "info": {"exit_status": "Submitted"},
        "messages": [*OPENING, CALLING | {"reasoning_content": THOUGHT, "extra": {"cost": 0.5}}, *ENDING, EXIT],
    },
    "mini-swe-agent on responses": {
        "trajectory_format": "mini-swe-agent-1.1",
        "messages": [
            *OPENING,
            {
                "object": "response",
                "output": [
                    {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
                    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": REMARK}]},
                    {"type": "function_call", "call_id": "c1", **CALL["function"]},
                ],
            },
            {"type": "function_call_output", "call_id": "c1", "output": "41"},
            {"object": "response", "output": [{"type": "message", "role": "assistant", "content": ANSWER}]},
            EXIT,
        ],
    },
    "sharegpt": {
        "system": SYSTEM,
        "tools": json.dumps([FUNCTION]),
        "conversations": sharegpt(
            ("human", QUESTION),
            ("gpt", REMARK),
            ("function_call", f"<think>\n{THOUGHT}\n</think>\n\n{json.dumps(NAMED_CALL)}"),
            ("observation", "41"),
            ("gpt", ANSWER),
        ),
    },
    "hermes": {
        "conversations": sharegpt(
            (" System ", SYSTEM),
            ("human", QUESTION),
            ("gpt", f"<think>{THOUGHT}</think>{REMARK}\n<tool_call>\n{json.dumps(NAMED_CALL)}\n</tool_call>"),
            ("tool", "<tool_response>\n41\n</tool_response>"),
            ("gpt", ANSWER),
        )
    },
    "atif": {
        "schema_version": "ATIF-v1.6",
        "session_id": "s1",
        "agent": {"name": "clerk", "version": "1", "tool_definitions": TOOLS},
        "steps": [
            {"step_id": 1, "source": "system", "message": SYSTEM},
            {"step_id": 2, "source": "user", "message": QUESTION},
            {
                "step_id": 3,
                "source": "agent",
                "message": REMARK,
                "reasoning_content": THOUGHT,
                "tool_calls": [{"tool_call_id": "c1", "function_name": "stock", "arguments": ARGUMENTS}],
                "observation": {"results": [{"source_call_id": "c1", "content": "41"}]},
            },
            {"step_id": 4, "source": "agent", "message": ANSWER},
        ],
    },
}
WITHOUT_TOOLS = ("swe-agent", "mini-swe-agent", "mini-swe-agent on responses", "hermes")


@pytest.fixture(scope="module")
def codec():
    return ImportCodec(QWEN3.tokenizer(), eos_ids=[], template_kwargs={}, keep_reasoning=True)


@pytest.fixture
def read(codec, tmp_path):
    def read(*records, container="jsonl", tools=None, reward=None, reward_field=None, codec=codec):
        path = tmp_path / f"shop.{container}"
        if container == "parquet":
            parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path)
        else:
            indent = 2 if container == "traj" else None
            path.write_text("".join(json.dumps(record, indent=indent) + "\n" for record in records))
        return list(read_episodes([path], codec, tools, reward, None, reward_field))

    return read


def tokens(episode):
    return [(call.base_tokens, call.new_ids, call.completion_ids) for call in episode.calls]


def messages_of(record):
    return [message.to_chat() for message in read_trajectory(record, None).messages]


@pytest.mark.parametrize("container", ["jsonl", "traj"])
@pytest.mark.parametrize("name", LOGS)
def test_every_format_gives_the_tokens_of_the_chat_format(read, codec, name, container):
    (episode,) = read(LOGS[name], container=container, tools=TOOLS if name in WITHOUT_TOOLS else None)
    assert tokens(episode) == tokens(read(CHAT)[0])
    reply = codec.decode(episode.calls[0].completion_ids)
    assert all(part in reply for part in (THOUGHT, REMARK, '"item": "bolt"'))
    assert episode.calls[1].new_messages[-1]["tool_call_id"] == episode.calls[0].reply["tool_calls"][0]["id"]


@pytest.mark.parametrize("name", [name for name in LOGS if name != "mini-swe-agent on responses"])
def test_every_format_reads_the_same_from_parquet(read, name):
    assert read(LOGS[name], container="parquet")[0].id == read(LOGS[name])[0].id


def using(name, arguments):
    properties = {key: {"type": "string" if isinstance(value, str) else "number"} for key, value in arguments.items()}
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "tools": [{"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}],
        "messages": [OPENING[1], {"role": "assistant", "content": None, "tool_calls": [call]}, *ENDING],
    }


def test_parquet_rows_with_different_tools_do_not_gain_each_others_fields_or_types(read, caplog):
    records = [
        using("order", {"item": "bolt", "amount": 2}),
        using("pay", {"amount": 2.5, "fee": 1.0}),
        using("wait", {}),
    ]
    from_parquet = read(*records, container="parquet")
    assert sum("nulls were left out" in message for message in caplog.messages) == 1
    assert [(one.id, tokens(one)) for one in from_parquet] == [(one.id, tokens(one)) for one in read(*records)]


def test_parquets_json_and_map_columns_are_read_and_pandas_row_numbers_are_not(read, codec, tmp_path):
    record = using("order", {"item": None}) | {"metadata": {"shift": "late"}}
    columns = {
        "messages": pyarrow.array([[json.dumps(one) for one in record["messages"]]], pyarrow.list_(pyarrow.string())),
        "tools": pyarrow.array([json.dumps(record["tools"])], pyarrow.json_()),
        "metadata": pyarrow.array([[("shift", "late")]], pyarrow.map_(pyarrow.string(), pyarrow.string())),
        "__index_level_0__": [7],
    }
    parquet.write_table(pyarrow.table(columns), path := tmp_path / "typed.parquet")
    assert [episode.id for episode in read_episodes([path], codec, None, None, None)] == [read(record)[0].id]


def test_a_chat_record_keeps_the_id_that_release_0_1_0_gave_it(read):
    assert read(CHAT | {"resolved": False})[0].id == "imported_e0f746527a0c9aa55993cd2a527554ac"


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("field", "values"),
    [("resolved", [False, True]), ("label", [False, True]), ("resolved", [0, 1]), ("label", ["False", "true"])],
)
def test_an_outcome_is_the_reward_and_a_line_says_so(read, caplog, container, field, values):
    episodes = read(*(CHAT | {field: value} for value in values), container=container)
    assert [episode.reward for episode in episodes] == [0, 1]
    assert f"and 1 more: the reward is 1 where `{field}` is true and 0 where it is false" in caplog.text


def test_an_assumed_reward_is_said_with_how_to_name_its_field(read, caplog):
    record = CHAT | {"label": "billing", "eval": {"score": 0.25}}
    assert read(record)[0].reward == 1
    assert (
        "line 1: there is no reward, so 1 is assumed; name the field that holds it with --reward-field" in caplog.text
    )
    assert read(record, reward_field="eval.score")[0].reward == 0.25
    with pytest.raises(ForgewayError, match="it has no 'scor', which --reward-field names"):
        read(record, reward_field="scor")
    with pytest.raises(ForgewayError, match="its label is 'billing'"):
        read(record, reward_field="label")


def test_a_reward_field_or_flag_comes_before_an_outcome(read, caplog):
    assert read(CHAT | {"reward": 0.5, "resolved": False})[0].reward == 0.5
    assert not caplog.messages
    assert read(CHAT | {"label": 0}, reward=1.0)[0].reward == 1
    assert "whatever `label` says" in caplog.text


@pytest.mark.parametrize(
    ("record", "lines"),
    [
        (LOGS["mini-swe-agent"], ["the `exit` message is left out", "list them with --tools", "'messages[].extra'"]),
        (LOGS["swe-agent"], ["sub-agents are left out", "not stored: 'info', 'trajectory'"]),
        (CHAT | {"tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]}, ["the provider hosts"]),
        ({"messages": [*CHAT["messages"], OPENING[1]]}, ["after the last reply are not stored"]),
        (
            [
                OPENING[1],
                {"role": "assistant", "content": [{"type": "redacted_thinking"}, {"type": "text", "text": "a"}]},
            ],
            ["encrypted thinking"],
        ),
        (sharegpt(("human", QUESTION), ("gpt", "<tool_call>stock(bolt)</tool_call>")), ["is kept as text"]),
    ],
    ids=range(6),
)
def test_what_is_left_out_is_said(read, caplog, record, lines):
    read(record)
    assert [line for line in lines if line not in caplog.text] == []


def test_reasoning_that_the_template_cannot_write_is_said(read, caplog):
    read(CHAT, codec=ImportCodec(PLAIN.tokenizer(), eos_ids=[], template_kwargs={}, keep_reasoning=True))
    assert "the model's chat template leaves reasoning out" in caplog.text


def test_swe_agents_task_and_exit_status_are_kept(read):
    episodes = read(LOGS["swe-agent"], LOGS["mini-swe-agent"])
    assert [(one.task, one.metadata["exit_status"].lower()) for one in episodes] == [("shop-7", "submitted")] * 2


def test_swe_agents_demonstration_is_not_learned_and_does_not_name_the_task(read):
    shown = [{"role": role, "content": "Shown.", "is_demo": True} for role in ("user", "assistant")]
    histories = [[OPENING[0], *shown, {"role": "user", "content": text}, ENDING[1]] for text in ("Bolts?", "Nuts?")]
    first, second = read(*({"history": history} for history in histories))
    assert [call.reply["content"] for call in first.calls] == [ANSWER]
    assert first.task != second.task


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss": False}, {"train": False}, {"training": False}])
def test_a_reply_that_is_marked_as_context_is_not_learned_or_a_line_says_that_it_is(read, caplog, mask):
    question, wrong = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Wrong."} | mask
    chat = [question, wrong, question, {"role": "assistant", "content": ANSWER, "loss": True}]
    sharegpt = [{"from": "human", "value": "Nuts?"}, {"from": "gpt", "value": "Wrong."} | mask, *chat[2:]]
    episodes = read({"messages": chat}, {"conversations": sharegpt})
    assert [[call.reply["content"] for call in one.calls] for one in episodes] == [[ANSWER], [ANSWER]]
    read({"messages": [*chat[:3], {"type": "reasoning", "summary": []}, chat[3]]})
    assert "even if it is marked as context only" in caplog.text


def test_atifs_copied_steps_are_not_learned_and_results_without_ids_find_their_place(read):
    record = copy.deepcopy(LOGS["atif"])
    record["steps"][2] |= {
        "is_copied_context": True,
        "observation": {"results": [{"content": "41"}, {"content": "Go."}]},
    }
    assert messages_of(record)[3:5] == [ENDING[0], {"role": "user", "content": "Go."}]
    assert [call.reply["content"] for call in read(record)[0].calls] == [ANSWER]


@pytest.mark.parametrize(
    "results", ['["41", "7"]', "<tool_response>41</tool_response>\n<tool_response>\n7\n</tool_response>\n"]
)
def test_sharegpts_parallel_calls_get_their_results_in_order(results):
    items = ["bolt", "</tool_call><tool_call>"]
    tags = "".join(f"<tool_call>{json.dumps(NAMED_CALL | {'arguments': {'item': item}})}</tool_call>" for item in items)
    _, reply, *answers = messages_of(sharegpt(("human", QUESTION), ("gpt", tags), ("observation", results)))
    assert [json.loads(call["function"]["arguments"])["item"] for call in reply["tool_calls"]] == items
    ids = [call["id"] for call in reply["tool_calls"]]
    assert [(one["tool_call_id"], one["content"]) for one in answers] == list(zip(ids, ["41", "7"], strict=True))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (sharegpt(("narrator", "a")), "turn 0 is from 'narrator'"),
        (sharegpt(("human", "a"), ("function_call", "stock(bolt)")), "turn 1 is a function_call; write its value as"),
        (LOGS["atif"] | {"steps": [{"source": "tool", "message": "a"}]}, r"steps\[0\].source"),
        ([OPENING[1], {"role": "assistant", "content": [{"type": "tool_use"}]}], r"messages\[1\].content\[0\].name"),
    ],
    ids=range(4),
)
def test_a_bad_record_is_named_in_its_own_formats_terms(read, record, message):
    with pytest.raises(ForgewayError, match=message):
        read(record)


def slots(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from slots(item)


@settings(max_examples=300)
@given(
    name=st.sampled_from(sorted(LOGS)),
    at=st.integers(0, 200),
    junk=st.sampled_from([None, True, 7, "", "exit", "[1]", [], [1], [[]], [{}], {}, {"a": 1}]),
)
def test_a_damaged_record_gives_a_trajectory_or_a_message(name, at, junk):
    record = json.loads(json.dumps(LOGS[name]))
    places = list(slots(record))
    parent, key = places[at % len(places)]
    parent[key] = junk
    with contextlib.suppress(BadRecord):
        assert read_trajectory(record, None).messages
