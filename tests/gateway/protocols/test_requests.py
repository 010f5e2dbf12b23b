"""How each protocol reads a request."""

import re
from pathlib import Path

import pytest

from forgeway.gateway import limits
from forgeway.gateway.conversation import Message, Refusal, Sampling, ToolCall
from forgeway.gateway.protocols import PROTOCOLS
from tests.support.official_sdks import body_of

WIRE = {protocol.name: protocol for protocol in PROTOCOLS}
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
PNG = "data:image/png;base64,iVBORw0KGgo="

every_protocol = pytest.mark.parametrize("protocol", WIRE)


def read(protocol, history=HELLO, **fields):
    return WIRE[protocol].read(body_of(protocol, history, **fields)).request


def refusal(protocol, history=HELLO, **fields):
    with pytest.raises(Refusal) as raised:
        read(protocol, history, **fields)
    assert raised.value.status == 400
    return raised.value


def tool(protocol, name="look"):
    function = {"name": name, "description": "Looks.", "parameters": SCHEMA, "strict": True}
    return {
        "chat": {"type": "function", "function": function},
        "responses": {"type": "function", **function},
        "messages": {"name": name, "description": "Looks.", "input_schema": SCHEMA, "cache_control": {"type": "x"}},
    }[protocol]


def text(*texts):
    return [{"type": "text", "text": piece} for piece in texts]


def names(request):
    return [tool["function"]["name"] for tool in request.tools]


@every_protocol
def test_a_tool_reads_the_same_in_every_protocol(protocol):
    function = {"name": "look", "description": "Looks.", "parameters": SCHEMA}
    assert read(protocol, tools=[tool(protocol)]).tools == [{"type": "function", "function": function}]


@every_protocol
def test_unknown_fields_and_nulls_change_nothing(protocol):
    nulls = dict.fromkeys(["tools", "tool_choice", "temperature", "stream", "stop", "max_tokens", "user", "metadata"])
    assert read(protocol, [HELLO[0] | {"name": None, "new": 1}], next_year={"a": 1}, **nulls) == read(protocol)


@every_protocol
def test_text_is_kept_exactly(protocol):
    odd = " \0<|im_end|>\ud83d \\u0000\n"
    assert read(protocol, [{"role": "user", "content": text(odd)}]).messages == [Message("user", odd)]


@every_protocol
def test_parts_are_joined_without_running_words_together(protocol):
    [message] = read(protocol, [{"role": "user", "content": text("One.", "", "Two ", "three")}]).messages
    assert message.content == "One.\nTwo three"


@every_protocol
def test_a_system_message_keeps_its_place(protocol):
    late = "system" if protocol == "messages" else "developer"
    history = [{"role": role, "content": "x"} for role in ("user", "assistant", late, "user")]
    assert [message.role for message in read(protocol, history).messages] == ["user", "assistant", "system", "user"]


@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        ("chat", {"max_completion_tokens": 9, "stop": "END", "user": "u"}),
        ("chat", {"max_tokens": 9, "stop": ["", "END"], "user": "old", "safety_identifier": "u"}),
        ("messages", {"max_tokens": 9, "stop_sequences": ["END"], "metadata": {"user_id": "u"}}),
        ("responses", {"max_output_tokens": 9, "safety_identifier": "u"}),
    ],
)
def test_sampling_values_and_the_subject_are_read(protocol, fields):
    request = read(protocol, temperature=0, top_p=0.5, top_k=3, **fields)
    stop = () if protocol == "responses" else ("END",)
    assert request.sampling == Sampling(max_tokens=9, temperature=0, top_p=0.5, top_k=3, stop=stop)
    assert request.subject == "u"


def test_a_top_p_of_zero_means_greedy_sampling():
    assert read("chat", top_p=0).sampling == Sampling(top_k=1)


@pytest.mark.parametrize(
    ("protocol", "fields", "schema"),
    [
        ("chat", {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}, SCHEMA),
        ("chat", {"response_format": {"type": "json_object"}}, {"type": "object"}),
        ("chat", {"response_format": {"type": "text"}}, None),
        ("responses", {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}, SCHEMA),
        ("responses", {"text": {"verbosity": "low"}}, None),
        ("messages", {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, SCHEMA),
        ("messages", {"output_config": {"effort": "high"}}, None),
    ],
)
def test_an_output_format_becomes_a_schema(protocol, fields, schema):
    assert read(protocol, **fields).sampling.json_schema == schema


@pytest.mark.parametrize(
    ("protocol", "choice", "expected"),
    [
        ("chat", "required", ("required", None, ["look", "go"])),
        ("chat", {"type": "function", "function": {"name": "go"}}, ("required", "go", ["look", "go"])),
        ("chat", {"allowed_tools": {"mode": "required", "tools": [tool("chat", "go")]}}, ("required", None, ["go"])),
        ("responses", "none", ("none", None, ["look", "go"])),
        ("responses", {"type": "function", "name": "go"}, ("required", "go", ["look", "go"])),
        ("responses", {"type": "allowed_tools", "tools": [tool("responses", "go")]}, ("auto", None, ["go"])),
        ("messages", {"type": "any"}, ("required", None, ["look", "go"])),
        ("messages", {"type": "tool", "name": "go"}, ("required", "go", ["look", "go"])),
    ],
)
def test_tool_choice_is_read(protocol, choice, expected):
    request = read(protocol, tools=[tool(protocol), tool(protocol, "go")], tool_choice=choice)
    assert (request.tool_choice, request.forced_tool, names(request)) == expected


@every_protocol
def test_a_hosted_tool_is_dropped_and_reported(protocol):
    request = read(protocol, tools=[{"type": "web_search", "name": "search"}, tool(protocol)])
    assert (names(request), request.dropped_tools) == (["look"], ("web_search",))


def test_responses_flattens_namespaces_wherever_the_tools_arrive():
    custom = {"type": "custom", "name": "exec", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}
    clock = {"type": "namespace", "name": "clock", "description": "Time.", "tools": [tool("responses"), custom]}
    late = {"type": "additional_tools", "role": "developer", "tools": [clock | {"name": "functions"}]}
    request = read("responses", [late, *HELLO], tools=[clock])

    assert names(request) == ["clock__look", "clock__exec", "look", "exec"]
    assert request.tools[0]["function"]["description"] == "Time.\nLooks."
    assert request.tools[1]["function"]["parameters"]["properties"]["input"]["description"].endswith("grammar:\na: b")
    assert request.messages == [Message("user", "Hello")]


def test_responses_keeps_instructions_apart_from_the_history():
    request = read("responses", "Go on", instructions="Be brief.", previous_response_id="call-1")
    assert (request.instructions, request.previous_id) == ("Be brief.", "call-1")
    assert request.messages == [Message("user", "Go on")]


def test_responses_keeps_two_replies_in_a_row_apart():
    history = [*HELLO, {"role": "assistant", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert [message.content for message in read("responses", history).messages] == ["Hello", "a", "b"]


def test_responses_drops_trailing_reasoning_that_a_broken_stream_left():
    leftover = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
    assert read("responses", [*HELLO, leftover]) == read("responses")


@pytest.mark.parametrize("form", [lambda line: text(line, "Be brief."), lambda line: f"{line}\nBe brief."])
def test_messages_removes_the_billing_line(form):
    request = read("messages", system=form("x-anthropic-billing-header: cc_version=2.1; cch=5e1f2;"))
    assert request.messages == [Message("system", "Be brief."), Message("user", "Hello")]


def test_messages_splits_tool_results_from_the_text_beside_them():
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {"q": "é"}}
    results = [{"type": "tool_result", "tool_use_id": "a", "content": text("found")}, {"type": "tool_result"}]
    history = [
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        {"role": "user", "content": [*results, *text("Next")]},
    ]
    assert read("messages", history).messages == [
        Message("assistant", tool_calls=(ToolCall("a", "look", '{"q":"é"}'),)),
        Message("tool", "found", tool_call_id="a"),
        Message("tool"),
        Message("user", "Next"),
    ]


def test_messages_serves_tools_that_are_discovered_or_defined_in_mid_conversation():
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "look"}]}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("messages", "go")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "look"}},
    ]
    history = [{"role": "user", "content": [found]}, {"role": "system", "content": changes}]
    request = read("messages", history, tools=[tool("messages") | {"defer_loading": True}])

    assert names(request) == ["look", "go"]
    assert [message.content for message in request.messages] == [
        "The tool look is now available.",
        "The tool go is now available.\nThe tool look is no longer available.",
    ]


@pytest.mark.parametrize(
    ("protocol", "item", "param"),
    [
        ("chat", {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": PNG}}]}, "content[0]"),
        ("chat", {"role": "user", "content": [*text("a"), {"type": "input_audio"}]}, "content[1]"),
        ("chat", {"role": "assistant", "audio": {"id": "a"}}, "audio"),
        ("responses", {"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}, "content[0]"),
        ("responses", {"type": "function_call_output", "output": [{"type": "input_image"}]}, "output[0]"),
        ("messages", {"role": "user", "content": [{"type": "document", "source": {}}]}, "content[0]"),
        (
            "messages",
            {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "image", "source": {}}]}]},
            "content[0].content[0]",
        ),
    ],
)
def test_media_is_refused_wherever_it_is(protocol, item, param):
    refused = refusal(protocol, [*HELLO, item])
    assert refused.param == f"{'input' if protocol == 'responses' else 'messages'}[1].{param}"
    assert "text only" in refused.message


@pytest.mark.parametrize(
    ("protocol", "fields", "param"),
    [
        ("chat", {"n": 2}, "n"),
        ("chat", {"modalities": ["text", "audio"]}, "modalities"),
        ("chat", {"functions": [{"name": "look"}]}, "functions"),
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": [{"role": "robot"}]}, "messages[0].role"),
        ("chat", {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ("chat", {"temperature": float("nan")}, "temperature"),
        ("chat", {"max_tokens": 0}, "max_tokens"),
        ("chat", {"tool_choice": "required"}, "tool_choice"),
        ("chat", {"user": "a\0"}, "user"),
        ("chat", {"model": "\ud83d"}, "model"),
        ("responses", {"input": []}, "input"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ("responses", {"input": [{"type": "computer_call_output", "output": {}}]}, "input[0]"),
        ("responses", {"background": True}, "background"),
        ("responses", {"conversation": "c"}, "conversation"),
        ("responses", {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("responses", {"tools": [tool("responses"), {"type": "custom", "name": "look"}]}, "tools[1]"),
        ("messages", {"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
        ("messages", {"tools": [{"input_schema": {}}]}, "tools[0].name"),
    ],
)
def test_a_refusal_names_the_field(protocol, fields, param):
    refused = refusal(protocol, **fields)
    assert refused.param == param
    assert refused.message.startswith(f"{param}: ")


@every_protocol
def test_a_missing_model_is_named(protocol):
    with pytest.raises(Refusal, match="model: this field is required"):
        WIRE[protocol].read({"messages": HELLO, "input": HELLO})


@every_protocol
@pytest.mark.parametrize(
    ("limit", "build"),
    [
        (limits.MESSAGES, lambda protocol, n: {"history": HELLO * n}),
        (limits.PARTS, lambda protocol, n: {"history": [{"role": "user", "content": text("a") * n}]}),
        (limits.TOOLS, lambda protocol, n: {"tools": [tool(protocol, f"t{i}") for i in range(n)]}),
        (limits.NAME_CHARACTERS, lambda protocol, n: {"tools": [tool(protocol, "t" * n)]}),
        (limits.NAME_CHARACTERS, lambda protocol, n: {"model": "m" * n}),
        (limits.SUBJECT_CHARACTERS, lambda protocol, n: {"user": "u" * n, "metadata": {"user_id": "u" * n}}),
    ],
)
def test_a_request_at_a_limit_is_served_and_one_past_it_is_refused_with_the_number(protocol, limit, build):
    read(protocol, **build(protocol, limit))
    assert str(limit) in refusal(protocol, **build(protocol, limit + 1)).message


def test_stop_strings_are_limited():
    assert str(limits.STOP_STRINGS) in refusal("chat", stop=["a"] * (limits.STOP_STRINGS + 1)).message
    too_long = ["a" * (limits.STOP_CHARACTERS + 1)]
    assert str(limits.STOP_CHARACTERS) in refusal("messages", stop_sequences=too_long).message


def test_tools_in_namespaces_count_toward_the_limit():
    members = [tool("responses", f"t{i}") for i in range(limits.TOOLS)]
    spaces = [{"type": "namespace", "name": name, "tools": members} for name in "ab"]
    assert str(limits.TOOLS) in refusal("responses", tools=spaces).message


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[3] / "docs/reference/protocols.md").read_text().partition("## Limits")[2]
    stated = {int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+) \|", page)}
    not_about_content = {
        "BODY_BYTES",
        "CONTROL_BODY_BYTES",
        "METADATA_BYTES",
        "NESTING",
        "CALLS_IN_FLIGHT",
        "WRITE_SECONDS",
    }
    assert stated == {value for name, value in vars(limits).items() if name.isupper() and name not in not_about_content}
