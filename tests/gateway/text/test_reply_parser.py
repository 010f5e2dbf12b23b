"""Reading replies, above all the ones that an untrained model writes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forgeway.gateway.conversation import Delta, Message, ToolCall
from tests.support.model_families import (
    DEEPSEEK_V4,
    GLM,
    GPT_OSS,
    LLAMA,
    MINIMAX,
    MISTRAL,
    PLAIN,
    QUESTION,
    QWEN3,
    QWEN3_5,
    QWEN3_CODER,
    TOOLS,
    call,
    codec_of,
    ids_of,
    parse,
    tool,
)
from tests.support.odd_replies import ARGUMENTS, ODD_REPLIES


def read(text, family=PLAIN, *, ended=True, tools=TOOLS, stop=(), **template_kwargs):
    """Parsed token by token and at once, which must agree."""
    codec = codec_of(family, **template_kwargs)
    ids = ids_of(family, text) + ([codec.stop_ids[0]] if ended else [])
    options = {"prompt": codec.encode(QUESTION, TOOLS), "tools": tools, "stop": stop}
    message, parser = parse(codec, ids, chunk=1, **options)
    assert parse(codec, ids, **options)[0] == message
    return message, parser


def tagged(body):
    return f"<tool_call>{body}</tool_call>"


@pytest.mark.parametrize("text", ["", "  padded \n", "a < b </think> <tool_cal", "नमस्ते 🙂\0", "x <|im_start|> y"])
def test_text_without_markers_comes_back_exactly(text):
    assert read(text)[0] == Message("assistant", text)


def test_text_goes_out_as_it_is_sampled_but_never_half_a_character_or_marker():
    codec = codec_of(PLAIN)
    parser = codec.parser([], [], TOOLS, ["STOP"])
    assert parser.feed(codec.encode_text("Hello")) == [Delta("text", "Hello")]
    *halves, last = codec.encode_text("𓀀")
    assert (parser.feed(halves), parser.feed([last])) == ([], [Delta("text", "𓀀")])
    assert parser.feed(codec.encode_text("ST")) == []
    assert parser.feed(codec.encode_text("AY<tool_")) == [Delta("text", "STAY")]
    assert parser.finish()[0] == [Delta("text", "<tool_")]


def test_white_space_around_markers_is_dropped():
    clock = tagged('{"name": "clock"}')
    message, _ = read(f"\n<think>\n Hm.\n\nYes. \n</think>\n\nOn it. \n{clock}\n{clock}\nDone.")
    assert message == Message("assistant", "On it. \nDone.", "Hm.\n\nYes.", (call("clock"), call("clock")))


def test_arguments_keep_the_models_own_spelling():
    arguments = r'{"z":false,  "mode": 1.50, "big": 1e999, "path": "\u00e9\ud83d"}'
    message, parser = read(tagged(f'\n{{"arguments": {arguments}, "name": "write"}}\n'))
    assert (message.tool_calls, parser.malformed_calls) == ((ToolCall("", "write", arguments),), 0)


@pytest.mark.parametrize(
    ("body", "calls"),
    [
        ('{"name": "write", "parameters": {"path": "a"}}', [call("write", path="a")]),
        (r'{"name": "write", "arguments": "{\"path\": \"a\"}"}', [call("write", path="a")]),
        ('{"name": "clock", "arguments": null}', [call("clock")]),
        ('{"name": "unknown", "arguments": {}}', [call("unknown")]),
        ('{"name": "clock"}\n{"name": "clock"}', [call("clock"), call("clock")]),
    ],
)
def test_other_spellings_of_a_call_are_calls(body, calls):
    message, parser = read(tagged(body))
    assert (message, parser.malformed_calls) == (Message("assistant", tool_calls=tuple(calls)), 0)


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "write", "arguments": {"path": a}}', '{"path": a}'),
        ('{"name": "write", "arguments": {"path": "a"}', '{"path": "a"}'),
        ('{"name": "write", "arguments": {"mode": NaN}}', '{"mode": NaN}'),
        ('{"name": "write", "arguments": [1]}', "[1]"),
    ],
)
def test_a_malformed_call_with_a_clear_name_keeps_its_raw_arguments(body, arguments):
    message, parser = read(tagged(body))
    assert (message.tool_calls, parser.malformed_calls) == ((ToolCall("", "write", arguments),), 1)


@pytest.mark.parametrize(
    "body",
    [
        "",
        "write(a)",
        "[]",
        '{"name": 3}',
        '{"name": "write", "path": "a"}',
        '{"name": "no", "arguments": {',
        "[" * 3000,
    ],
    ids=lambda body: body[:30],
)
def test_any_other_malformed_call_comes_back_as_text(body):
    message, parser = read(f"So: {tagged(body)} there")
    assert (message, parser.malformed_calls) == (Message("assistant", f"So: {tagged(body)} there"), 1)


def test_what_follows_a_call_inside_its_block_is_not_lost():
    message, parser = read(tagged('{"name": "clock"} and then?'))
    assert (message.content, message.tool_calls, parser.malformed_calls) == ("and then?", (call("clock"),), 1)


@pytest.mark.parametrize("ended", [True, False])
def test_complete_json_needs_no_closing_tag(ended):
    assert read('<tool_call>{"name": "clock", "arguments": {}}', ended=ended)[0].tool_calls == (call("clock"),)


def test_reasoning_that_is_cut_off_or_empty_is_flagged():
    message, parser = read("<think>Well, <tool_call>", ended=False)
    assert (message.reasoning, parser.unclosed_reasoning, parser.empty_reasoning) == ("Well, <tool_call>", True, False)
    message, parser = read("\n</think>\n\nHi", QWEN3_5)
    assert (message.content, parser.unclosed_reasoning, parser.empty_reasoning) == ("Hi", False, True)
    assert read("", QWEN3_5, ended=False)[1].unclosed_reasoning


@pytest.mark.parametrize("family", [QWEN3, GLM], ids=lambda family: family.name)
def test_empty_reasoning_in_the_prompt_is_not_flagged_as_the_models(family):
    message, parser = read("\nHi", family, enable_thinking=False)
    assert (message, parser.empty_reasoning) == (Message("assistant", "Hi"), False)


def test_a_stop_string_cuts_the_text_and_the_rest_of_its_token_is_the_overhang():
    message, parser = read("print(1)</code>\n", ended=False, stop=["never", "</co"])
    assert (message.content, parser.stop_sequence, parser.overhang) == ("print(1)", "</co", "</code>\n")
    assert read("print(1)</c", stop=["</co"])[1].stop_sequence is None


def test_the_stop_string_that_is_complete_first_wins():
    message, parser = read("a b c d", stop=["a b c d", "c"])
    assert (message.content, parser.stop_sequence) == ("a b ", "c")


def test_a_marker_that_is_spelled_with_ordinary_tokens_is_text():
    codec = codec_of(QWEN3)
    arguments = {"text": "</tool_call><|im_end|>"}
    ids = codec.encode_text("Use <think>. ") + ids_of(QWEN3, "<tool_call>")
    ids += codec.encode_text(json.dumps({"name": "write", "arguments": arguments})) + ids_of(QWEN3, "</tool_call>")
    message, _ = parse(codec, ids, prompt=[], tools=TOOLS, chunk=1)
    assert message == Message("assistant", "Use <think>.", tool_calls=(call("write", **arguments),))
    message, parser = parse(codec, ids, prompt=[], tools=TOOLS, chunk=1, stop=["<think>"])
    assert (message.content, parser.overhang[:9]) == ("Use ", "<think>. ")


def test_tagged_arguments_get_the_types_of_their_schema():
    tools = [tool("f", "", n={"type": "integer"}, s={"type": "string"}, o={"anyOf": [{"$ref": "#/$defs/O"}]})]
    values = {"n": "3", "s": "a </parameter> b", "o": '{"k": [1]}', "other": "4"}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    message, _ = read(tagged(f"\n<function=f>\n{tags}</function>\n"), QWEN3_CODER, tools=tools)
    assert message.tool_calls == (call("f", n=3, s="a </parameter> b", o={"k": [1]}, other="4"),)


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        (QWEN3_CODER, tagged("<function=write>\n<parameter=path>\nx\n</function>"), "<parameter=path>\nx"),
        (GLM, tagged("write\n<arg_key>path</arg_key>x"), "<arg_key>path</arg_key>x"),
        (MINIMAX, '</think><minimax:tool_call><invoke name="write">x</invoke></minimax:tool_call>', "x"),
    ],
    ids=["qwen", "glm", "minimax"],
)
def test_a_broken_argument_tag_is_not_silently_left_out(family, text, arguments):
    message, parser = read(text, family)
    assert (message.tool_calls, parser.malformed_calls) == ((ToolCall("", "write", arguments),), 1)


def test_llamas_bare_json_stays_text_unless_it_is_a_valid_call():
    written = '{"name": "write", "parameters": {"path": "a"}}'
    assert read(f"<|python_tag|>{written}; {written}", LLAMA)[0].tool_calls == (call("write", path="a"),) * 2
    for text in ('{"name": "Ada", "age": 36}', f"For example {written}"):
        message, parser = read(text, LLAMA)
        assert (message, parser.malformed_calls) == (Message("assistant", text), 0)


def test_harmony_as_the_model_writes_it_has_the_recipient_after_the_channel():
    message, _ = read(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>On it.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"path": "a"}<|call|>',
        GPT_OSS,
        ended=False,
    )
    assert message == Message("assistant", "On it.", "Hm.", (call("write", path="a"),))


BLOCKS = {
    PLAIN: ('<tool_call>{"name": "write", "arguments": ', "}</tool_call>"),
    QWEN3_CODER: ("<tool_call><function=write><parameter=mode>", "</parameter></function></tool_call>"),
    GLM: ("<tool_call>write<arg_key>mode</arg_key><arg_value>", "</arg_value></tool_call>"),
    LLAMA: ('{"name": "write", "parameters": ', "}"),
    GPT_OSS: (" to=functions.write<|channel|>commentary json<|message|>", ""),
    DEEPSEEK_V4: (
        '</think><｜DSML｜ calls><｜DSML｜ invoke name="write"><｜DSML｜ parameter name="mode" string="false">',
        "</｜DSML｜ parameter></｜DSML｜ invoke></｜DSML｜ calls>",
    ),
}
fragments = st.sampled_from(
    [
        *'{}[]",:\\\n <>\0',
        '{"a": ',
        '"name"',
        '"arguments":',
        r'"\ud83d"',
        "null",
        "NaN",
        "1e999",
        "9" * 5000,
        "[" * 2000,
    ]
)
types = st.sampled_from(["integer", "number", "array", "object", ["null", 3], None, {}])
schemas = st.dictionaries(st.sampled_from(["type", "anyOf", "$ref"]), types) | types


@pytest.mark.parametrize("family", BLOCKS, ids=lambda family: family.name)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(parts=st.lists(fragments, max_size=6), schema=schemas)
def test_the_parser_never_raises_or_loses_the_call_whatever_the_arguments_and_schema(family, parts, schema):
    codec = codec_of(family)
    ids = [*ids_of(family, "".join(parts).join(BLOCKS[family])), codec.stop_ids[0]]
    message, _ = parse(codec, ids, prompt=[], tools=[tool("write", "", mode=schema)])
    assert "write" in json.dumps(message.to_chat(), ensure_ascii=False).encode().decode()


@pytest.mark.parametrize("odd", ODD_REPLIES, ids=lambda odd: odd.id)
def test_a_call_that_vllm_recovers_is_made_and_counts_as_malformed(odd):
    message, parser = read(odd.text, odd.family)
    assert message.tool_calls == (call("write", **ARGUMENTS),) * odd.calls
    assert parser.malformed_calls > 0


def xml_call(name="write", **values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function={name}>\n{tags}</function>"


@pytest.mark.parametrize(
    ("schema", "written", "argument"),
    [
        ({"type": "number"}, "1311223344556677889", "1311223344556677889"),
        ({"type": "number"}, "0.12345678901234567890", "0.12345678901234567890"),
        ({"type": "array"}, "[1.50, 1e999]", "[1.50, 1e999]"),
        ({"type": ["string", "integer"]}, "02134", '"02134"'),
        ({"type": ["string", "integer"]}, "2134", "2134"),
        ({"anyOf": [{"type": "integer", "maximum": 9}, {"type": "string"}]}, "10", '"10"'),
        ({"type": "integer"}, "007", "7"),
        ({"type": "integer"}, "3.0", "3"),
        ({"type": "integer"}, "many", '"many"'),
        ({"type": "boolean"}, "True", "true"),
        ({"$ref": "#/$defs/Count"}, "2", "2"),
        ({"$ref": "#/$defs/Text"}, "[2]", '"[2]"'),
        ({"$ref": "#/$defs/Loop"}, "2", "2"),
        ({"allOf": [{"type": "integer"}]}, "2", "2"),
        ({"enum": [1, 2]}, "2", "2"),
        ({"enum": [1, 2]}, "3", "3"),
        ({"enum": [1, "2"]}, "2", '"2"'),
        ({"description": "Anything."}, "2", '"2"'),
    ],
    ids=str,
)
def test_a_tags_text_keeps_its_digits_and_gets_the_type_of_its_schema(schema, written, argument):
    loop = {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]}
    offered = tool("f", "", x=schema)
    offered["function"]["parameters"]["$defs"] = {
        "Count": {"type": "integer"},
        "Text": {"type": "string"},
        "Loop": loop,
    }
    message, parser = read(tagged(xml_call("f", x=written)), QWEN3_CODER, tools=[offered])
    assert (message.tool_calls, parser.malformed_calls) == ((ToolCall("", "f", f'{{"x": {argument}}}'),), 0)


@pytest.mark.parametrize(
    "text", ["</function>", "a\n</tool_call>\nb", "</parameter>\n</function>\n</tool_call>\nb", "<parameter=path>\nb"]
)
def test_a_value_may_hold_the_formats_own_tags(text):
    message, parser = read(tagged(xml_call(text=text, path="a")) + tagged(xml_call("clock")), QWEN3_CODER)
    assert message == Message("assistant", tool_calls=(call("write", text=text, path="a"), call("clock")))
    assert parser.malformed_calls == 0


@pytest.mark.parametrize(
    "text",
    [
        "Start a call with <function=write> and end it with </function>.",
        f"You could write {xml_call('clock')} to get the time.",
        f"Like this:\n```\n{xml_call(path='a')}\n```",
        xml_call("not_offered", path="a"),
    ],
)
def test_prose_about_the_format_stays_prose(text):
    message, parser = read(text, QWEN3_CODER)
    assert (message, parser.malformed_calls) == (Message("assistant", text), 0)


@pytest.mark.parametrize("family", [QWEN3, QWEN3_CODER], ids=lambda family: family.name)
@pytest.mark.parametrize(
    ("text", "malformed"),
    [
        ("Wrap each call in <tool_call> tags.", 0),
        ("<tool_call> is the token that opens a call.", 0),
        ("A call starts with `<tool_call>`", 0),
        ("Write `<tool_call>{...}</tool_call>`", 0),
        ('It starts with "<tool_call>", and then JSON.', 0),
        ("Calls go between <tool_call> and </tool_call>.", 0),
        ("Use <tool_call>...</tool_call> for that.", 0),
        ("请使用<tool_call>标签。", 0),
        ("<tool_call> list the files </tool_call>", 1),
        ("Now <tool_call> write path a", 1),
        ("Now <tool_call> search(crabs)", 1),
        ('Now <tool_call>"name": "clock"}', 1),
        ("Let me see.\n<tool_call>\nls", 1),
        ("Let me see. <tool_call>", 1),
    ],
)
def test_an_opening_marker_is_a_broken_call_unless_a_sentence_only_mentions_it(family, text, malformed):
    message, parser = read(text, family)
    assert (message, parser.malformed_calls) == (Message("assistant", text), malformed)


def glm_call(**values):
    tags = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in values.items())
    return tagged(f"write\n{tags}")


def qwen_call(**values):
    return tagged(f"\n{xml_call(**values)}\n")


@pytest.mark.parametrize(
    ("family", "prose"),
    [
        (QWEN3_CODER, "Now the second, again with `<parameter=path>` first."),
        (QWEN3_CODER, "I used `<parameter=path>` above, closed by `</function>`."),
        (QWEN3_CODER, "I used <parameter=path> above, closed by </function>."),
        (QWEN3_CODER, "That was a `</tool_call>` token."),
        (QWEN3_CODER, "It starts with `<function=write><parameter=path>`."),
        (QWEN3_CODER, "It ends with </parameter></function>"),
        (QWEN3_CODER, "It ends with `</parameter></function></tool_call>`"),
        (QWEN3_CODER, "Like this:\n```\n</parameter>\n</function>\n</tool_call>\n```"),
        (GLM, "Next, another `</arg_value>` is needed."),
        (GLM, "It ends with </arg_value></tool_call>, as ever."),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.parametrize("count", [1, 2])
def test_tags_in_the_prose_after_a_call_do_not_move_its_end(family, prose, count):
    write = glm_call if family is GLM else qwen_call
    values = [{"path": "a", "text": "one"}, {"path": "b", "text": "two"}][:count]
    message, parser = read("\n".join([write(**values[0]), prose, *(write(**one) for one in values[1:])]), family)
    assert message == Message("assistant", prose, tool_calls=tuple(call("write", **one) for one in values))
    assert parser.malformed_calls == 0


@pytest.mark.parametrize(
    "text",
    [
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "<function=f>\n<parameter=k>\nb",
        f"End with `</parameter></function></tool_call>`, not `</function>`:\n{qwen_call(path='c')}\nSee?",
        f"End with </parameter></function>, not just </function>:\n{qwen_call(path='c')}\nSee?",
    ],
)
def test_a_value_and_the_prose_after_it_may_both_hold_tags(text):
    prose = "Again with `<parameter=path>` first."
    message, parser = read(f"{qwen_call(path='a', text=text)}\n{prose}\n{qwen_call(path='b')}", QWEN3_CODER)
    calls = (call("write", path="a", text=text), call("write", path="b"))
    assert (message, parser.malformed_calls) == (Message("assistant", prose, tool_calls=calls), 0)


def test_a_call_that_lacks_its_closing_marker_does_not_take_in_the_prose_after_it():
    prose = "Again with `<parameter=path>` first."
    message, parser = read(f"<tool_call>{xml_call(path='a')}\n{prose}\n{qwen_call(path='b')}", QWEN3_CODER)
    calls = (call("write", path="a"), call("write", path="b"))
    assert (message, parser.malformed_calls) == (Message("assistant", prose, tool_calls=calls), 1)


def test_a_draft_of_a_call_in_the_reasoning_is_not_made():
    draft = f"Perhaps {tagged(xml_call(path='draft'))} would do."
    message, parser = read(f"{draft}\n</think>\n\nNo.", QWEN3_5)
    assert (message, parser.malformed_calls) == (Message("assistant", "No.", draft), 0)
    assert read(draft, QWEN3_5, ended=False)[0] == Message("assistant", "", draft)
    message, parser = read(f"{draft}\n{tagged(xml_call(path='a'))}", QWEN3_5)
    assert (message, parser.unclosed_reasoning) == (Message("assistant", "", draft, (call("write", path="a"),)), True)


@pytest.mark.parametrize(
    ("family", "reasoning", "answer"),
    [
        (QWEN3_5, "Hm.\n</think>\n\n", "The <think> tag opens it, and </think> ends it."),
        (QWEN3, "<think>Hm.</think>", "<think> is the tag."),
        (QWEN3_CODER, "", "Use <think> for that."),
        (MISTRAL, "[THINK]Hm.[/THINK]", "Use [THINK] for that."),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_reasoning_marker_in_the_answer_is_text(family, reasoning, answer):
    message, parser = read(reasoning + answer, family)
    assert (message, parser.unclosed_reasoning) == (Message("assistant", answer, "Hm." * bool(reasoning)), False)


def test_a_stop_string_that_takes_the_closing_marker_is_not_the_models_fault():
    message, parser = read(tagged(xml_call(path="a")), QWEN3_CODER, stop=["</tool_call>"])
    assert (message.tool_calls, parser.malformed_calls) == ((call("write", path="a"),), 0)


@pytest.mark.parametrize(
    "header",
    [
        "<|start|>assistant<|channel|>commentary  to=functions.write<|message|>",
        "<|start|>assistant<|channel|>commentary<|constrain|>json to=functions.write<|message|>",
        "<|start|>assistant<|channel|>commentary to=functions.write<|channel|>commentary json<|message|>",
        "<|start|>assistant <|channel|>commentaryto=functions.write <|constrain|> json<|message|>",
        "<|start|>assistant<|start|>assistant to=functions.write<|message|>",
        "<|start|>assistant<|channel|>functions.write<|message|>",
        "<|channel|>commentary to=functions.write <|constrain|>json",
    ],
)
def test_an_odd_harmony_header_still_makes_its_call_and_never_reaches_the_content(header):
    message, parser = read(f'<|channel|>analysis<|message|>Hm.<|end|>{header}{{"path": "a"}}', GPT_OSS)
    assert (message, parser.malformed_calls) == (Message("assistant", "", "Hm.", (call("write", path="a"),)), 1)


@pytest.mark.parametrize(
    "text",
    [
        "<|channel|>final json<|message|>Hi.",
        "<|channel|>comment?<|message|>Hi.<|end|><|start|>assistant",
        "<|channel|>final<|channel|>final<|message|>Hi.",
        "<|channel|>finalHi.",
        "<|message|>Hi.",
    ],
)
def test_an_odd_harmony_header_of_an_answer_never_reaches_the_content(text):
    assert read(text, GPT_OSS)[0] == Message("assistant", "Hi.")
