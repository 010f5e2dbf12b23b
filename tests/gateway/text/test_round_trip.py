"""A call that a family's own template renders reaches the tool with the same values, whatever its schema."""

import json
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from forgeway.gateway.conversation import Message
from tests.support.model_families import FAMILIES, TOOLS, call, codec_of, ids_of, parse, prompt_of, sampled, tool

TAGS = {
    "Qwen XML": "<tool_call> </tool_call> <function=f> </function> <parameter=k> </parameter>",
    "GLM": "<tool_call> </tool_call> <arg_key>k</arg_key><arg_value> <arg_key> <arg_value> </arg_value>",
    "MiniMax": '<minimax:tool_call> </minimax:tool_call> <invoke name="f"> </invoke> <parameter name="k"> </parameter>',
    "DeepSeek DSML": '<｜DSML｜ calls> </｜DSML｜ calls> <｜DSML｜ invoke name="f"> </｜DSML｜ invoke> '
    "</｜DSML｜ parameter>",
}
# The strings that look like another type. None is exactly the spelling of a number, which is how a union tells.
NEAR_NUMBERS = ["02134", "007", "+1", "1_000", "1.", " 12", "1,5", "0x1F", "NaN", "١٢"]
LOOKALIKES = [*NEAR_NUMBERS, "12", "1.50", "true", "None", "null", "[1]", '{"a": 1}', '"quoted"', "", "\n", "\na\n"]
NUMBERS = [0, -3, 1311223344556677889, 10**30 + 1, -(2**63) - 1]


class Case(NamedTuple):
    schema: dict
    value: object


def tags_of(family):
    return TAGS.get(family.format, "").replace("> <", ">\n<").splitlines()


def texts(family):
    """Text with the format's own tags. Words keep them apart, since some runs of tags are a call's real structure."""
    tags = tags_of(family)
    # A stop token ends the reply, and Gemma's quote token ends the string: see the manual's page on models.
    tags += [token for token in family.control_tokens if token not in [*family.stops.split(), '<|"|>']]
    pieces = st.sampled_from(tags) | st.sampled_from(["```", '"', "\\", "}", "]", "\n", "é🙂", "a, b: c"])
    return st.sampled_from(LOOKALIKES) | st.lists(pieces, min_size=1, max_size=4).map(" and ".join)


def cases(family):
    scalars = st.one_of(
        texts(family).map(lambda text: Case({"type": "string"}, text)),
        st.builds(Case, st.sampled_from([{"type": "integer"}, {"type": "number"}]), st.sampled_from(NUMBERS)),
        st.builds(Case, st.just({"type": "number"}), st.sampled_from([0.1, -2.5e-7, 1e22, 3.0])),
        st.builds(Case, st.just({"type": "boolean"}), st.booleans()),
        st.builds(Case, st.just({"enum": [2, "3", "auto", False]}), st.sampled_from([2, "3", "auto", False])),
        st.builds(Case, st.just({"type": ["string", "integer"]}), st.sampled_from([*NEAR_NUMBERS, "1.50", *NUMBERS])),
        st.builds(Case, st.just({"anyOf": [{"type": "string"}, {"type": "null"}]}), st.sampled_from([None, "12"])),
    )

    def containers(inner):
        def as_list(items):
            return Case(
                {"type": "array", "items": {"anyOf": [one.schema for one in items]}}, [one.value for one in items]
            )

        def as_object(members):
            properties = {key: one.schema for key, one in members.items()}
            return Case({"type": "object", "properties": properties}, {key: one.value for key, one in members.items()})

        members = st.dictionaries(st.sampled_from(["a", "b c", "name"]), inner, max_size=2)
        return st.lists(inner, min_size=1, max_size=2).map(as_list) | members.map(as_object)

    return st.recursive(scalars, containers, max_leaves=3)


def hidden(schema, ways, definitions):
    """The same schema behind references and combinations."""
    for way in ways:
        if way == "$ref":
            name = f"Type{len(definitions)}"
            definitions[name], schema = schema, {"$ref": f"#/$defs/{name}"}
        elif way == "allOf":
            schema = {"allOf": [{"description": "A value."}, schema]}
        else:
            schema = {way: [{"const": "never drawn"}, schema]}
    return schema


def exactly(value):
    """As text, 1 differs from 1.0 and from true."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
@pytest.mark.parametrize("examples", [20, pytest.param(300, marks=pytest.mark.slow)])
def test_any_arguments_come_back_the_same_streamed_and_whole(family, examples):
    ways = st.lists(st.sampled_from(["$ref", "allOf", "anyOf", "oneOf"]), max_size=2)
    arguments = st.dictionaries(st.sampled_from(["x", "y", "arguments"]), st.tuples(cases(family), ways), min_size=1)

    @settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(arguments, st.booleans())
    def check(drawn, twice):
        definitions = {}
        offered = tool("f", "", **{key: hidden(case.schema, ways, definitions) for key, (case, ways) in drawn.items()})
        offered["function"]["parameters"]["$defs"] = definitions
        values = {key: case.value for key, (case, _) in drawn.items()}
        calls = [call("f", f"call0000{number}", **values) for number in range(1 + (twice and family.parallel_calls))]
        ids = sampled(family, Message("assistant", "", "Hm." * family.reasons, tuple(calls)))
        for chunk in (1, None):
            message, parser = parse(codec_of(family), ids, prompt=prompt_of(family), tools=[offered], chunk=chunk)
            assert [exactly(json.loads(one.arguments)) for one in message.tool_calls] == [exactly(values)] * len(calls)
            assert (message.content, parser.malformed_calls) == ("", 0)

    check()


@pytest.mark.parametrize("family", [one for one in FAMILIES if one.format in TAGS], ids=lambda family: family.name)
@pytest.mark.parametrize("examples", [20, pytest.param(300, marks=pytest.mark.slow)])
def test_any_tags_in_prose_between_and_after_calls_stay_prose(family, examples):
    # The first tag opens a block, and at the end of a line that is a broken call.
    opening, *tags = tags_of(family)
    mentions = st.sampled_from([*tags, *(f"`{tag}`" for tag in tags)])
    prose = st.lists(mentions, max_size=3).map(lambda drawn: " and ".join(["Words", *drawn]))
    codec = codec_of(family)

    @settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.lists(st.tuples(texts(family), prose), min_size=1, max_size=3))
    def check(drawn):
        calls, reply = [], ""
        for text, words in drawn:
            calls.append(call("write", "call00001", path="a", text=text))
            *ids, stop = sampled(family, Message("assistant", "", "Hm." * family.reasons, (calls[-1],)))
            written = codec.decode(ids)
            reply += f"{written[written.index(opening) :] if reply else written}\n{words}\n"
        ids = [*ids_of(family, reply.rstrip()), stop]
        for chunk in (1, None):
            message, parser = parse(codec, ids, prompt=prompt_of(family), tools=TOOLS, chunk=chunk)
            assert [json.loads(one.arguments) for one in message.tool_calls] == [
                json.loads(one.arguments) for one in calls
            ]
            assert (message.content, parser.malformed_calls) == ("\n".join(words for _, words in drawn), 0)

    check()


@pytest.mark.parametrize("family", [one for one in FAMILIES if one.format != "Gemma"], ids=lambda family: family.name)
def test_a_file_that_shows_whole_calls_in_the_familys_own_format_is_one_value(family):
    codec = codec_of(family)
    example = Message("assistant", "", "Hm." * family.reasons, (call("write", "call00001", path="b.txt", mode=1),))
    shown = codec.decode(sampled(family, example)[:-1])
    written = call("write", "call00001", text=f"Like this:\n{shown}\n{shown}\nThat is all.", path="a.md")
    ids = sampled(family, Message("assistant", "", "Hm." * family.reasons, (written,)))
    message, parser = parse(codec, ids, prompt=prompt_of(family), tools=TOOLS, chunk=1)
    assert [json.loads(one.arguments) for one in message.tool_calls] == [json.loads(written.arguments)]
    assert (message.content, parser.malformed_calls) == ("", 0)
