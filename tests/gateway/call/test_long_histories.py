"""A long history is read and hashed only from where it is new, with the same result as if it were all read."""

import random
import uuid

import pytest

from forgeway.gateway.call import echo
from forgeway.gateway.call.history import Histories
from forgeway.gateway.conversation import Message, Refusal, Request, ToolCall, in_call_order
from forgeway.gateway.protocols import PROTOCOLS
from forgeway.gateway.protocols.bodies import BodyReader
from forgeway.jsontext import dumps, loads
from tests.support.official_sdks import body_of

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.name)


def user(text):
    return {"role": "user", "content": text}


def random_item(protocol, rng):
    """Any kind of item that the reader treats in a way of its own."""
    name = f"n{rng.randrange(10**6)}"
    items = [user(f"{name} é\n"), {"role": "assistant", "content": name}, {"role": "system", "content": name}]
    if protocol.name == "chat":
        call = {"id": name, "function": {"name": "look", "arguments": {"at": name}}}
        items += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": name, "content": name}]
        rare = [user(name) | {"name": name}]
    elif protocol.name == "messages":
        results = [{"type": "tool_result", "tool_use_id": name, "content": name}, {"type": "text", "text": name}]
        items += [user(results), {"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": "look"}]}]
        rare = [user([{"type": "tool_addition", "tool": {"definition": {"name": name}}}])]
    else:
        items += [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": name}]},
            {"type": "function_call", "call_id": name, "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": name, "output": name},
            {"type": "item_reference", "id": f"msg_call_{rng.randrange(3):027x}_0"},
        ]
        rare = [{"type": "additional_tools", "tools": [{"name": name}]}, {"type": "web_search_call"}]
    return rng.choice(rare if rng.random() < 0.03 else items)


def read_both_ways(reader, protocol, history):
    raw = dumps(body_of(protocol.name, history, system="Be brief.", temperature=0.5))
    return reader.read(protocol, raw, "scope").request, protocol.read(loads(raw)).request


@every_protocol
def test_a_history_that_grows_or_is_edited_anywhere_reads_as_it_does_whole(protocol):
    rng, reader = random.Random(0), BodyReader("refuse")
    history = [random_item(protocol, rng) for _ in range(1100)]
    for step in range(150):
        chance = rng.random()
        if chance < 0.2:
            history[rng.randrange(len(history))] = random_item(protocol, rng)
        elif chance < 0.3 or step == 3:
            del history[rng.randrange(20, 120) :]
        history += [random_item(protocol, rng) for _ in range(rng.randrange(1, 6))]
        incremental, whole = read_both_ways(reader, protocol, history)
        assert incremental == whole


@every_protocol
def test_the_messages_of_an_earlier_request_are_not_made_again(protocol):
    reader, history = BodyReader("refuse"), [user(f"Turn {at}") for at in range(60)]
    first, _ = read_both_ways(reader, protocol, history)
    second, _ = read_both_ways(reader, protocol, [*history, user("More")])
    assert all(one is other for one, other in zip(first.messages[1:50], second.messages[1:50], strict=True))


@every_protocol
def test_a_long_history_keeps_its_lone_surrogates_and_its_errors_name_their_place(protocol):
    reader, history = BodyReader("refuse"), [user(f"Turn {at}") for at in range(60)]
    read_both_ways(reader, protocol, history)
    assert read_both_ways(reader, protocol, [*history, user("\ud83d")])[0].messages[-1].content == "\ud83d"
    with pytest.raises(Refusal) as raised:
        read_both_ways(reader, protocol, [*history, user(5), *history])
    assert raised.value.param == f"{protocol.history_field}[60].content"


async def test_the_digests_of_a_history_that_grows_or_is_edited_anywhere_are_those_of_all_of_it():
    def random_message():
        calls = (ToolCall("a", "look", f'{{"at": {rng.random()}}}'), ToolCall("b", "look", "{}"))
        result = Message("tool", str(rng.random()), tool_call_id=rng.choice("ab"))
        return rng.choice([Message("assistant", tool_calls=calls), result, result, Message("user", "Go")])

    rng, histories = random.Random(0), Histories()
    messages = [random_message() for _ in range(40)]
    for _ in range(300):
        if rng.random() < 0.4:
            messages[rng.choice([rng.randrange(len(messages)), -rng.randrange(1, 6)])] = random_message()
        if rng.random() < 0.1:
            del messages[rng.randrange(20, 80) :]
        messages += [random_message() for _ in range(rng.randrange(3))]
        history = await histories.of(Request(model="policy", messages=[]), list(messages), "scope")
        ordered = in_call_order(messages)
        assert (history.request.messages, history.digests) == (ordered, echo.histories(ordered))
        assert history.tool_call_ids == [call.id for message in ordered for call in message.tool_calls]


def test_an_edit_in_the_middle_of_a_long_episode_is_found(gateway):
    episode, history = uuid.uuid4().hex, []

    def ask():
        answer = gateway.http.post(f"/e/{episode}/v1/chat/completions", json=body_of("chat", history))
        history.append(answer.raise_for_status().json()["choices"][0]["message"])

    for turn in range(26):
        history.append(user(f"Turn {turn}"))
        ask()
    history[10] = user("Turn 6")
    history.append(user("Last"))
    ask()

    *chain, edited = gateway.calls(episode)
    assert [call["parent_id"] for call in chain[1:]] == [call["id"] for call in chain[:-1]]
    assert (edited["parent_id"], edited["fork_reason"]) == (chain[4]["id"], "history_edited")
    assert [call["prompt"] for call in (*chain, edited)] == [body["prompt"] for body in gateway.engine.requests]


def test_a_chain_of_previous_responses_keeps_its_messages_but_not_its_instructions(gateway):
    episode, previous = uuid.uuid4().hex, None
    for turn, instructions in enumerate(["Be brief.", "Be brief.", "Be brief.", None]):
        body = body_of("responses", f"Turn {turn}", previous_response_id=previous, instructions=instructions)
        previous = gateway.http.post(f"/e/{episode}/v1/responses", json=body).raise_for_status().json()["id"]

    prompt = gateway.engine.tokenizer.decode(gateway.engine.requests[-1]["prompt"])
    assert "Be brief" not in prompt and all(f"Turn {turn}" in prompt for turn in range(4))
    elsewhere = gateway.http.post("/e/other/v1/responses", json=body | {"previous_response_id": previous})
    assert elsewhere.status_code == 404


def test_count_tokens_counts_a_little_past_the_context_and_refuses_what_is_far_past_it(gateway):
    def count(digits):
        return gateway.http.post("/v1/messages/count_tokens", json=body_of("messages", [user("7" * digits)]))

    assert count(10_000).json()["input_tokens"] > 10_000 > gateway.engine.max_model_len
    refused = count(21_000_000)
    assert refused.status_code == 400 and "prompt is too long" in refused.json()["error"]["message"]
