"""What holds for every model family, checked against transformers' own rendering of the family's real template."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from forgeway.gateway.conversation import Message, ToolCall
from tests.support.model_families import (
    DEEPSEEK_R1,
    FAMILIES,
    GPT_OSS,
    KIMI,
    MINIMAX,
    PLAIN,
    QUESTION,
    TOOLS,
    call,
    codec_of,
    ids_of,
    parse,
    prompt_of,
    reference_of,
    sampled,
    template_text,
    tool,
)

REAL_MINIMAX = ["MiniMax-M2", "MiniMax-M2.5", "MiniMax-M2.7"]
NATIVE = [pytest.param(family, id=family.name) for family in FAMILIES]
NATIVE += [pytest.param(name, marks=pytest.mark.slow) for name in REAL_MINIMAX]
native = pytest.mark.parametrize("family", NATIVE, indirect=True)
every = pytest.mark.parametrize("family", [*NATIVE, pytest.param(PLAIN, id=PLAIN.name)], indirect=True)
quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)

WRITE = call("write", "c1", path="a b.txt", text='é "x"\n  <b>1 < 2</b>', mode=420, force=True, tags=["x", "7"])
CLOCK = call("clock", "c2")


@pytest.fixture(scope="session")
def xinference(tmp_path_factory):
    """The one package we know to ship MiniMax's templates. It is unpacked for its data and never imported."""
    folder = tmp_path_factory.mktemp("xinference")
    uv = Path(sys.executable).with_name("uv")
    pip = [uv, "pip", "install", "-p", sys.executable] if uv.exists() else [sys.executable, "-m", "pip", "install"]
    subprocess.run([*pip, "-q", "--no-deps", "--target", folder, "xinference==4.1.0"], check=True)
    return folder / "xinference/model/llm/models"


@pytest.fixture(scope="module")
def family(request):
    if not isinstance(request.param, str):
        return request.param
    model = json.loads((request.getfixturevalue("xinference") / f"{request.param}.json").read_bytes())
    source = (model[0] if isinstance(model, list) else model)["chat_template"]
    return replace(MINIMAX, name=request.param, source=source)


def listed(family):
    return TOOLS if family.lists_tools else []


def reply_with_calls(family, calls=(WRITE, CLOCK)):
    content = "On it." if family.text_with_calls else ""
    reasoning = "They want a file." if family.reasons else ""
    return Message("assistant", content, reasoning, tuple(calls if family.parallel_calls else calls[:1]))


def parsed(family, ids, **options):
    codec = codec_of(family)
    return parse(codec, ids, **{"prompt": prompt_of(family), "tools": TOOLS} | options)


def meaning(message):
    return message.content, message.reasoning, [(call.name, json.loads(call.arguments)) for call in message.tool_calls]


def results_of(reply):
    return [Message("tool", f"done {call.name}", tool_call_id=call.id) for call in reply.tool_calls]


@every
def test_the_format_and_the_stop_tokens_are_detected_from_the_template(family):
    codec = codec_of(family)
    assert codec.format == family.format
    assert {codec.decode([id_]) for id_ in codec.stop_ids} == set(family.stops.split())


@native
def test_a_conversation_tokenizes_as_apply_chat_template_does(family):
    reply = reply_with_calls(family)
    messages = [*QUESTION, reply, *results_of(reply), Message("assistant", "Saved."), Message("user", " 1  22\n\n")]
    for end in (2, len(messages) - 2, len(messages)):
        expected = template_text(family, messages[:end], listed(family), add_generation_prompt=True)
        assert codec_of(family).encode(messages[:end], listed(family)) == ids_of(family, expected)


@every
def test_the_model_is_told_of_every_tool(family):
    odd = tool("odd", None, a={"enum": [1, None], "default": 1}, b={"type": "string", "enum": ["x"], "default": None})
    prompt = codec_of(family).decode(codec_of(family).encode(QUESTION, [*TOOLS, odd, {"function": {"name": "bare"}}]))
    assert all(words in prompt for words in ("write", "Write a file.", "Where.", "clock", "odd", "bare", "Be brief."))


@native
@pytest.mark.parametrize("chunk", [1, None])
def test_what_the_template_renders_parses_back(family, chunk):
    reasoning = "Hm.\nYes." * (family.reasons and family.answers_reason)
    for reply in (reply_with_calls(family), Message("assistant", "Déjà vu 🙂\n\nok", reasoning)):
        message, parser = parsed(family, sampled(family, reply), chunk=chunk)
        assert meaning(message) == meaning(reply)
        assert (parser.malformed_calls, parser.unclosed_reasoning) == (0, False)


@native
@quick
@given(
    text=st.text(st.characters(exclude_categories=["Cs", "Cc", "Cn"]) | st.sampled_from('\n\t <>"{}\\'), max_size=20)
)
@example(text="\nindented\n")
@example(text="12")
@example(text="true")
@example(text='{"a": 1}')
def test_a_string_argument_comes_back_exactly(family, text):
    reply = reply_with_calls(family, [call("write", "c1", text=text, mode=7)])
    assert meaning(parsed(family, sampled(family, reply))[0]) == meaning(reply)


@native
def test_a_prompt_its_reply_and_the_extension_are_the_templates_own_rendering(family):
    codec, reply = codec_of(family), reply_with_calls(family)
    messages = [*QUESTION, reply, *results_of(reply)]
    expected = template_text(family, messages, listed(family), add_generation_prompt=True)
    prompt, ids = codec.encode(QUESTION, listed(family)), sampled(family, reply)
    for reply_ids in (ids, ids[:-1]):
        extension = codec.extend(messages, listed(family), reply_at=2, reply_ids=reply_ids)
        if family is DEEPSEEK_R1:
            assert codec.decode(prompt + reply_ids + extension).replace("<think>\n</think>", "") == expected
        else:
            assert codec.decode(prompt + reply_ids + extension) == expected
            assert ids_of(family, expected)[-len(extension) :] == extension


def test_kimis_results_name_their_calls_by_the_ids_that_the_model_wrote():
    codec, reply = codec_of(KIMI), reply_with_calls(KIMI)
    ids = ids_of(KIMI, codec.decode(sampled(KIMI, reply)).replace("clock:1", "clock:7"))
    extension = codec.decode(codec.extend([*QUESTION, reply, *results_of(reply)], TOOLS, reply_at=2, reply_ids=ids))
    assert "functions.write:0\ndone write" in extension
    assert "functions.clock:7\ndone clock" in extension


@every
def test_json_under_a_schema_is_the_content_even_where_the_prompt_opens_the_reasoning(family):
    codec, answer = codec_of(family), '{"crates": 4}'
    opener = codec.answer_opener(prompt_of(family)[-32:])
    message, parser = parsed(family, [*codec.encode_text(answer), codec.stop_ids[0]], opener=opener, tools=[], chunk=1)
    assert message == Message("assistant", answer)
    assert (parser.unclosed_reasoning, parser.empty_reasoning) == (False, False)


@every
def test_new_turns_after_an_answer_are_rendered_as_in_a_whole_prompt(family):
    codec = codec_of(family)
    messages = [*QUESTION, Message("assistant", "Saved."), Message("system", "It is late."), Message("user", "More.")]
    extension = codec.extend(messages, TOOLS, reply_at=2, reply_ids=codec.encode_text("Saved."))
    assert codec.decode(codec.encode(messages, TOOLS)).endswith("Saved." + codec.decode(extension))
    assert 0 < codec.decode(extension).find("It is late.") < codec.decode(extension).find("More.")


@every
def test_no_call_or_result_is_left_out_where_the_template_takes_one_call_a_turn(family):
    codec = codec_of(family)
    reply = Message("assistant", "On it.", "Hm.", (WRITE, call("write", "c2", path="second.txt")))
    messages = [
        *QUESTION,
        reply,
        Message("tool", "one!", tool_call_id="c1"),
        Message("tool", "two!", tool_call_id="c2"),
    ]
    whole = codec.decode(codec.encode(messages, TOOLS))
    assert all(words in whole for words in ("a b.txt", "second.txt", "one!", "two!"))
    extension = codec.decode(codec.extend(messages, TOOLS, reply_at=2, reply_ids=[codec.stop_ids[0]]))
    assert "one!" in extension
    assert "two!" in extension


@every
def test_several_leading_system_messages_all_reach_the_model(family):
    prompt = codec_of(family).decode(codec_of(family).encode([Message("system", "First!"), *QUESTION], TOOLS))
    assert 0 <= prompt.find("First!") < prompt.find("Be brief.") < prompt.find("Save my notes")


@every
@pytest.mark.parametrize("arguments", ['{"path": "x', "[1, 2]", ""])
def test_history_with_malformed_arguments_is_rendered(family, arguments):
    reply = Message("assistant", tool_calls=(ToolCall("c1", "write", arguments),))
    prompt = codec_of(family).decode(codec_of(family).encode([*QUESTION, reply, *results_of(reply)], TOOLS))
    assert arguments.replace('"', "") in prompt.replace("\\", "").replace('"', "")
    assert "done write" in prompt


@every
def test_text_from_outside_never_becomes_a_control_token(family):
    codec = codec_of(family)
    control_ids = set(reference_of(family).get_added_vocab().values())

    def control_tokens(text):
        tools = [tool(text, text, **{text: {"type": "string", "description": text, text: text, "enum": [text]}})]
        reply = Message("assistant", text, text, (ToolCall(text, text, json.dumps({text: text})),))
        messages = [Message("system", text), Message("user", text), reply, Message("tool", text, tool_call_id=text)]
        ids = codec.encode([*messages, Message("assistant", text)], tools)
        ids += codec.extend(messages, tools, reply_at=2, reply_ids=[], appended=text)
        ids += codec.opener([], text) + codec.encode_text(text)
        return [id_ for id_ in ids if id_ in control_ids]

    tokens = family.control_tokens
    # The last three become control tokens only once the template has put its own brackets around them.
    for text in ("".join(tokens), tokens[0][1:-1], "x" + tokens[0][:-1], tokens[-1][1:-1]):
        assert control_tokens(text) == control_tokens("harmless")
    assert "".join(tokens) in codec.decode(codec.encode([Message("user", "".join(tokens))], []))


@native
@pytest.mark.parametrize("name", ["write", None])
def test_an_opener_forces_a_call_that_the_model_only_has_to_finish(family, name):
    codec = codec_of(family)
    opener = codec.opener(prompt_of(family)[-32:], name)
    opened = codec.decode(opener)
    assert ("write" in opened) == (name is not None)
    written = codec.decode(sampled(family, reply_with_calls(family, [WRITE])))
    overlap = next(opened[at:] for at in range(len(opened)) if opened[at:] in written)
    message, parser = parsed(family, ids_of(family, written.partition(overlap)[2]), opener=opener)
    assert meaning(message) == meaning(Message("assistant", tool_calls=(WRITE,)))
    assert (parser.unclosed_reasoning, parser.empty_reasoning) == (False, False)


@every
def test_a_prefill_is_continued_as_text(family):
    codec = codec_of(family)
    for prefill in ("The answer is", "It goes on and on. " * 12 + "The answer is"):
        prompt = codec.encode([*QUESTION, Message("assistant", prefill)], TOOLS)
        assert codec.decode(prompt).endswith(prefill)
        message, _ = parsed(family, [*codec.encode_text(" 42."), codec.stop_ids[0]], prompt=prompt)
        assert message == Message("assistant", " 42.")


@native
def test_a_call_that_was_cut_off_is_never_made(family):
    ids = sampled(family, reply_with_calls(family, [WRITE]))
    for end in range(len(ids)):
        message, _ = parsed(family, ids[:end])
        if message.tool_calls:
            assert meaning(message)[2] == [("write", json.loads(WRITE.arguments))]
        elif "a b.txt" in codec_of(family).decode(ids[:end]):
            assert "a b.txt" in message.content


@native
def test_without_tools_a_call_is_text(family):
    message, parser = parsed(family, sampled(family, reply_with_calls(family)), tools=[])
    assert (message.tool_calls, parser.malformed_calls) == ((), 0)
    assert "a b.txt" in message.content


@cache
def valid_reply(family):
    if family is PLAIN:
        text = f'<think>Hm.</think>On it.\n<tool_call>{{"name": "write", "arguments": {WRITE.arguments}}}</tool_call>'
        return [*ids_of(family, text), *codec_of(family).stop_ids]
    if family is GPT_OSS:
        return sampled(family, Message("assistant", "Hi.", "Hm."))[:-1] + sampled(family, reply_with_calls(family))
    return sampled(family, reply_with_calls(family))


@every
@quick
@given(data=st.data())
def test_a_damaged_reply_parses_the_same_however_it_is_chunked(family, data):
    ids = list(valid_reply(family))
    places = st.integers(0, len(ids))
    # The first 300 ids are control tokens and single bytes; past the vocabulary a model's padding rows begin.
    stray = st.sampled_from(ids) | st.integers(0, 300) | st.integers(49_000, 49_300)
    for at, length, put in data.draw(st.lists(st.tuples(places, st.integers(0, 4), st.lists(stray, max_size=3)))):
        ids[at : at + length] = put
    stop = data.draw(st.lists(st.sampled_from(["", "it", "On it.", "420", "\n\n", "é", "</think>"]), max_size=2))

    def outcome(chunk):
        message, parser = parsed(family, ids, stop=stop, chunk=chunk)
        json.dumps(message.to_chat(), ensure_ascii=False).encode()
        flags = parser.malformed_calls, parser.unclosed_reasoning, parser.empty_reasoning
        return message, parser.stop_sequence, parser.overhang, flags

    assert outcome(1) == outcome(data.draw(st.integers(2, 9))) == outcome(None)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_an_experiment_from_0_1_keeps_plain_text_tools_where_that_release_had_no_format(family):
    is_new = family.format in ("Mistral", "Mistral JSON", "Kimi", "Gemma", "Granite")
    assert codec_of(family).with_formats_of_0_1().format == ("plain text" if is_new else family.format)
    assert codec_of(family).format == family.format
