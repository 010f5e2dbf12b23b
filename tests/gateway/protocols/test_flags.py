"""A field of a request is honoured, refused or recorded as overridden. None is ignored."""

import uuid

import pytest

from forgeway.gateway.call.generate import _feed_until_stop
from forgeway.gateway.conversation import Message, Refusal
from forgeway.gateway.engines import Chunk
from forgeway.gateway.protocols.flags import refuse_unsupported
from tests.gateway.protocols.test_requests import read, refusal
from tests.gateway.protocols.test_through_the_gateway import HELLO, every_protocol, result, tool
from tests.support.model_families import PLAIN, codec_of
from tests.support.official_sdks import Sdks, body_of
from tests.support.written_replies import written

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def episode():
    return uuid.uuid4().hex


@pytest.fixture
def sdks(gateway, episode):
    return Sdks(f"{gateway.url}/e/{episode}")


def one_call_only(protocol):
    if protocol == "messages":
        return {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    return {"parallel_tool_calls": False}


@every_protocol
@streamed_or_not
def test_a_client_that_allows_one_call_gets_one_and_all_sampled_tokens_are_stored(
    gateway, sdks, episode, protocol, stream
):
    reply = written("Hm.", "", [("look", '{"q": "first"}'), ("look", '{"q": "second"}')])
    fields = {"tools": [tool(protocol)], "stream": stream, **one_call_only(protocol)}
    gateway.engine.say(reply)
    seen = sdks.send(protocol, body_of(protocol, HELLO, **fields))
    [(call_id, _, arguments)] = seen.calls
    sdks.send(protocol, body_of(protocol, [*HELLO, *seen.echo, result(protocol, call_id)], **fields))

    first, second = gateway.calls(episode)
    assert arguments == '{"q": "first"}'
    assert first["completion_ids"] == [*gateway.engine.encode(reply), gateway.engine.eos]
    assert (first["reply"]["withheld_calls"], first["excluded"]) == (1, None)
    prompt = gateway.engine.tokenizer.decode(second["prompt"])
    assert "first" in prompt and "second" not in prompt
    assert (second["fork_reason"], second["prompt"]) == ("calls_withheld", gateway.engine.requests[1]["prompt"])


def test_a_reply_that_keeps_to_one_call_stays_in_the_chain(gateway, sdks, episode):
    fields = {"tools": [tool("chat")], "parallel_tool_calls": False}
    gateway.engine.say(written("Hm.", "", [("look", "{}")]))
    seen = sdks.chat(body_of("chat", HELLO, **fields))
    sdks.chat(body_of("chat", [*HELLO, *seen.echo, result("chat", seen.calls[0][0])], **fields))
    assert [call["parent_id"] for call in gateway.calls(episode)] == [None, seen.id]


def chat_logprobs(client, stream, **fields):
    answer = client.chat.completions.create(model="policy", messages=HELLO, logprobs=True, stream=stream, **fields)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    return [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]


def responses_logprobs(client, stream, **fields):
    answer = client.responses.create(
        model="policy", input="Hi", include=["message.output_text.logprobs"], stream=stream, **fields
    )
    return (list(answer)[-1].response if stream else answer).output[0].content[0].logprobs


@pytest.mark.parametrize("ask", [chat_logprobs, responses_logprobs])
@streamed_or_not
def test_the_logprobs_that_a_client_gets_are_the_stored_ones(gateway, sdks, episode, ask, stream):
    gateway.engine.say("Crabs 🦀 walk")
    entries = ask(sdks.openai, stream)
    [call] = gateway.calls(episode)
    assert [entry.logprob for entry in entries] == call["logprobs"]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Crabs 🦀 walk<|im_end|>"


@pytest.mark.parametrize(("ask", "top"), [(chat_logprobs, 1), (responses_logprobs, 2)])
@streamed_or_not
def test_each_token_comes_with_as_many_of_the_likeliest_as_were_asked_for(gateway, sdks, episode, ask, top, stream):
    gateway.engine.say("Crabs walk")
    entries = ask(sdks.openai, stream, top_logprobs=top)
    [call] = gateway.calls(episode)
    likeliest = [("<|im_start|>", -0.313), ("<|im_end|>", -1.313)][:top]
    assert [entry.logprob for entry in entries] == call["logprobs"]
    assert all([(one.token, round(one.logprob, 3)) for one in entry.top_logprobs] == likeliest for entry in entries)
    assert (gateway.engine.requests[0]["logprobs"], call["excluded"]) == (top, None)


@streamed_or_not
def test_the_token_ids_that_a_client_gets_are_the_stored_ones(gateway, sdks, episode, stream):
    asked = {"model": "policy", "messages": HELLO, "stream": stream, "extra_body": {"return_token_ids": True}}
    answer = sdks.openai.chat.completions.create(**asked)
    chunks = list(answer) if stream else [answer]
    [call] = gateway.calls(episode)
    assert chunks[0].prompt_token_ids == call["prompt"]
    assert [id_ for chunk in chunks for id_ in getattr(chunk.choices[0], "token_ids", ())] == call["completion_ids"]


@streamed_or_not
def test_a_reply_that_includes_its_stop_string_stays_in_the_chain(gateway, sdks, episode, stream):
    fields = {"stop": ["</search>"], "include_stop_str_in_output": True, "stream": stream}
    gateway.engine.say("<search>crabs</search> and more")
    seen = sdks.chat(body_of("chat", HELLO, **fields))
    sdks.chat(body_of("chat", [*HELLO, *seen.echo, *HELLO], **fields))
    _, second = gateway.calls(episode)
    assert (seen.text, second["parent_id"]) == ("<search>crabs</search>", seen.id)
    assert gateway.engine.tokenizer.decode(second["prompt"]).count("</search>") == 1


@every_protocol
def test_vllms_own_fields_for_a_json_schema_are_followed(protocol):
    schema = {"type": "array"}
    for fields in (
        {"guided_json": schema},
        {"guided_json": '{"type": "array"}'},
        {"structured_outputs": {"json": schema}},
    ):
        assert read(protocol, **fields).sampling.json_schema == schema
    assert refusal(protocol, guided_json="[").param == "guided_json"
    assert refusal(protocol, guided_json=schema, structured_outputs={"json_object": True}).status == 400
    with pytest.raises(Refusal, match=r"structured_outputs\.regex"):
        refuse_unsupported(read(protocol, structured_outputs={"regex": "a+"}))


@pytest.mark.parametrize("stop", ["STOP0", "STOP63"], ids=["the engine's", "the gateway's"])
@streamed_or_not
def test_any_of_64_stop_strings_ends_the_reply_at_its_last_token(gateway, sdks, episode, stop, stream):
    stops = [f"STOP{number};" for number in range(64)]
    gateway.engine.say(f"One two {stop}; three four five")
    seen = sdks.messages(body_of("messages", HELLO, stop_sequences=stops, stream=stream))
    sdks.messages(body_of("messages", [*HELLO, *seen.echo, *HELLO], stop_sequences=stops))

    first, second = gateway.calls(episode)
    assert (seen.text, seen.finish) == ("One two ", "stop_sequence")
    assert first["completion_ids"] == gateway.engine.encode(f"One two {stop};")
    assert (len(first["logprobs"]), first["excluded"]) == (len(first["completion_ids"]), None)
    assert (second["parent_id"], second["finish_reason"]) == (first["id"], "stop")


def test_tokens_that_arrive_together_with_a_stop_string_are_cut_after_it():
    codec = codec_of(PLAIN)
    parser = codec.parser(codec.encode([Message("user", "Hi")], []), [], [], ["END"])
    ids = codec.encode_text("One END two three")
    chunk, _ = _feed_until_stop(parser, Chunk(ids, [-1.0] * len(ids), None))
    assert (codec.decode(chunk.ids), len(chunk.logprobs), chunk.finish_reason) == ("One END", len(chunk.ids), "stop")


@every_protocol
@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [
        ("prompt_logprobs", 2, 0),
        ("stop_token_ids", [5], []),
        ("guided_choice", ["a"], None),
        ("ignore_eos", True, False),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused_unless_it_asks_for_nothing(protocol, name, value, neutral):
    with pytest.raises(Refusal, match=f"^{name}: "):
        refuse_unsupported(read(protocol, **{name: value}))
    assert read(protocol, **{name: neutral}) == read(protocol)


def test_a_deprecated_function_call_in_the_history_is_not_lost_in_silence():
    history = [*HELLO, {"role": "assistant", "function_call": {"name": "look", "arguments": "{}"}}]
    assert refusal("chat", history).param == "messages[1].function_call"


@pytest.mark.parametrize(
    ("protocol", "fields", "asked"),
    [
        ("chat", {"logit_bias": {"5": 100}}, {"logit_bias": True}),
        ("chat", {"reasoning_effort": "low", "min_p": 0, "store": True}, {"reasoning_effort": "low"}),
        ("chat", {"messages": [HELLO[0] | {"name": "critic"}]}, {"messages.name": True}),
        ("responses", {"reasoning": {"effort": "high"}, "store": False}, {"reasoning.effort": "high", "store": False}),
        ("responses", {"tools": [tool("responses") | {"strict": True}]}, {"tools.strict": True}),
        ("messages", {"thinking": {"type": "adaptive"}}, {"thinking.type": "adaptive"}),
    ],
)
def test_a_field_that_clients_always_send_is_served_and_recorded(gateway, sdks, episode, protocol, fields, asked):
    sdks.send(protocol, body_of(protocol, HELLO, **fields))
    [call] = gateway.calls(episode)
    assert call["sampling"]["asked"] == asked
    assert all(f"an agent sets {name}," in gateway.log for name in asked)


@pytest.mark.parametrize(("text", "shown"), [("No such file", "Error: No such file"), ("OSError: 2", "OSError: 2")])
def test_the_model_is_told_that_a_result_is_an_error(text, shown):
    failed = {"type": "tool_result", "tool_use_id": "a", "content": text, "is_error": True}
    assert read("messages", [{"role": "user", "content": [failed]}]).messages[0].content == shown


def test_a_hosted_tool_that_a_field_turns_on_is_reported_like_any_other():
    assert read("chat", web_search_options={}).dropped_tools == ("web_search",)
    assert read("messages", mcp_servers=[{"name": "a"}]).dropped_tools == ("mcp_servers",)
