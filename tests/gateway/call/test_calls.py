"""What is stored of a call, and what its client gets."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.scripted_engine import Scripted, scripted_logprobs
from tests.support.stack import eventually

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
LOOK = '<tool_call>{"name": "look", "arguments": {"z":false,"a":"é"}}</tool_call>'


@pytest.fixture
def episode():
    return uuid.uuid4().hex


@pytest.fixture
def ask(gateway, episode):
    client = gateway.openai(episode)
    return lambda messages=HELLO, **fields: client.chat.completions.create(
        **{"model": "policy", "messages": messages, **fields}
    )


def said(reply):
    return reply.choices[0].message.to_dict()


def user(text):
    return {"role": "user", "content": text}


def test_a_call_is_stored_token_for_token(gateway, episode, ask):
    gateway.engine.say("Hi there")
    reply = ask()
    [call] = gateway.calls(episode)
    sampled = [*gateway.engine.encode("Hi there"), gateway.engine.eos]
    assert (call["id"], call["version"], call["excluded"], call["finish_reason"]) == (reply.id, 0, None, "stop")
    assert call["prompt"] == gateway.engine.requests[0]["prompt"]
    assert call["completion_ids"] == sampled
    assert call["logprobs"] == scripted_logprobs(call["prompt"], sampled)
    assert call["reply"] == {"role": "assistant", "content": "Hi there"}
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(call["prompt"]), len(sampled))
    assert gateway.sql("SELECT messages($1)", reply.id) == [{"messages": HELLO}]


def test_sampled_ids_are_never_encoded_again(gateway, episode, ask):
    letters = [token for letter in "sunset" for token in gateway.engine.encode(letter)]
    gateway.engine.say([*letters, gateway.engine.eos])
    first = ask()
    ask([*HELLO, {"role": "assistant", "content": " sunset\n"}, user("More")])
    one, two = gateway.calls(episode)
    assert (two["parent_id"], two["fork_reason"]) == (first.id, None)
    assert two["prompt"][: len(one["prompt"]) + 7] == one["prompt"] + one["completion_ids"]
    assert two["prompt"] == gateway.engine.requests[1]["prompt"]


def test_reasoning_that_the_client_drops_stays_in_the_context(gateway, episode, ask):
    gateway.engine.say("<think>add them</think>7")
    assert said(ask())["reasoning_content"] == "add them"
    ask([*HELLO, {"role": "assistant", "content": "7"}, user("Double it")])
    assert "add them" in gateway.engine.tokenizer.decode(gateway.calls(episode)[1]["prompt"])


@pytest.mark.parametrize(
    ("echoed", "fork"), [('{"a": "\\u00e9", "z": false}', None), ('{"a": "\\u00e9", "z": 0}', "reply_edited")]
)
def test_a_tool_call_is_recognised_by_its_value(gateway, episode, ask, echoed, fork):
    gateway.engine.say(LOOK)
    first = ask(tools=TOOLS)
    message = said(first)
    message["tool_calls"][0]["function"]["arguments"] = echoed
    ask(
        [*HELLO, message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "x"}], tools=TOOLS
    )
    call = gateway.calls(episode)[1]
    assert (call["parent_id"], call["fork_reason"]) == (None if fork else first.id, fork)
    assert call["prompt"] == gateway.engine.requests[1]["prompt"]
    if fork:
        assert (call["fork_detail"]["was"][:5], call["fork_detail"]["now"][:1]) == ("false", "0")


def test_a_stream_stores_what_an_unstreamed_call_stores(gateway, episode, ask):
    gateway.engine.say(f"Let me see. {LOOK}", f"Let me see. {LOOK}")
    whole = ask(tools=TOOLS)
    chunks = list(ask(tools=TOOLS, stream=True, stream_options={"include_usage": True}))
    plain, streamed = gateway.calls(episode)
    assert [plain[name] for name in ("prompt", "completion_ids", "logprobs", "finish_reason")] == [
        streamed[name] for name in ("prompt", "completion_ids", "logprobs", "finish_reason")
    ]
    assert "".join(c.choices[0].delta.content or "" for c in chunks if c.choices) == whole.choices[0].message.content
    assert chunks[-1].usage.completion_tokens == len(streamed["completion_ids"])


def test_text_streams_while_it_is_sampled_and_tool_calls_only_once_stored(gateway, episode, ask):
    gateway.engine.say(Scripted(text=f"one two three four five six seven eight {LOOK}", token_delay=0.05))
    stored_at = {}
    for chunk in ask(tools=TOOLS, stream=True):
        delta = chunk.choices[0].delta
        kind = "tool" if delta.tool_calls else "text" if delta.content else None
        if kind and kind not in stored_at:
            stored_at[kind] = len(gateway.calls(episode))
    assert stored_at == {"text": 0, "tool": 1}


def test_a_stop_string_cuts_the_text_and_is_not_doubled_when_the_client_adds_it(gateway, episode, ask):
    gateway.engine.say("<code>1</code> and so on")
    first = ask(stop=["</code>"])
    assert first.choices[0].message.content == "<code>1"
    ask([*HELLO, {"role": "assistant", "content": "<code>1</code>"}, user("Go on")])
    call = gateway.calls(episode)[1]
    assert call["parent_id"] == first.id
    assert "<code>1</code><|im_end|>" in gateway.engine.tokenizer.decode(call["prompt"], skip_special_tokens=False)


@pytest.mark.parametrize(("asked", "used"), [(0, 1.0), (0.6, 0.6)])
def test_a_trained_call_is_sampled_as_the_trainer_scores_it(gateway, episode, ask, asked, used):
    ask(temperature=asked, top_p=0.5, presence_penalty=1, seed=7, extra_body={"top_k": 2})
    sent, stored = gateway.engine.requests[0], gateway.calls(episode)[0]["sampling"]
    for values in (sent, stored):
        assert (values["temperature"], values["top_p"], values["top_k"], values["presence_penalty"]) == (used, 1, -1, 0)
    assert "seed" not in sent
    assert (stored["asked"]["top_p"], stored["asked"]["top_k"]) == (0.5, 2)


def test_a_pinned_call_is_sampled_as_asked_and_never_trained(gateway, episode, ask):
    ask(model="policy@0", temperature=0, top_p=0.5)
    assert (gateway.engine.requests[0]["temperature"], gateway.engine.requests[0]["top_p"]) == (0, 0.5)
    assert gateway.calls(episode)[0]["excluded"] == "pinned"
    for name in ("policy@99", "policy@best"):
        with pytest.raises(openai.NotFoundError):
            ask(model=name)


def test_the_forced_start_of_a_required_tool_call_is_prompt_and_not_trained_on(gateway, episode, ask):
    gateway.engine.say('look", "arguments": {}}</tool_call>')
    assert ask(tools=TOOLS, tool_choice="required").choices[0].message.tool_calls[0].function.name == "look"
    [call] = gateway.calls(episode)
    assert gateway.engine.tokenizer.decode(call["prompt"]).endswith('<tool_call>{"name": "')
    assert call["excluded"] is None


def test_a_required_tool_call_is_not_held_to_the_schema_of_the_answer(gateway, episode, ask):
    gateway.engine.say('look", "arguments": {}}</tool_call>')
    ask(tools=TOOLS, tool_choice="required", response_format={"type": "json_object"})
    assert "structured_outputs" not in gateway.engine.requests[-1]
    assert gateway.calls(episode)[0]["excluded"] is None


def test_tools_that_a_schema_leaves_no_room_for_are_recorded_as_not_followed(gateway, episode, ask):
    ask(tools=TOOLS, response_format={"type": "json_object"})
    assert gateway.calls(episode)[0]["sampling"]["asked"] == {"tool_choice": "auto"}


def test_a_reply_from_an_engine_with_another_grammar_is_served_but_not_trained(gateway, episode, ask):
    ask(response_format={"type": "json_object"})  # the scripted engine follows no grammar at all
    assert gateway.calls(episode)[0]["excluded"] == "grammar"
    why = f"JSON schema are not trained on: engine {gateway.engine.url} allows other tokens"
    eventually(lambda: why in str(gateway.admin.get("/api/status").json()["warnings"]))


@pytest.mark.parametrize("logprob", [-9999.0, None])
def test_a_call_with_an_unusable_logprob_is_served_but_not_trained(gateway, episode, ask, logprob):
    gateway.engine.say(Scripted(text="ok", logprobs=[logprob, -1.0]))
    assert ask().choices[0].message.content == "ok"
    assert gateway.calls(episode)[0]["excluded"] == "bad_logprobs"


def test_max_tokens_is_clamped_to_the_context_and_a_prompt_that_overflows_it_is_refused(gateway, episode, ask):
    reply = ask(max_tokens=128_000)
    assert gateway.engine.requests[0]["max_tokens"] == gateway.engine.max_model_len - reply.usage.prompt_tokens
    for size in (9_000, 2_000_000):
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as refused:
            ask([*HELLO, said(reply), user("word " * size)])
        assert refused.value.code == "context_length_exceeded"
    assert len(gateway.calls(episode)) == 1


def test_a_retry_after_a_timeout_leaves_one_trained_reply(gateway, episode):
    gateway.engine.say(Scripted(text="late", delay=30), "in time")
    client = gateway.openai(episode, max_retries=1, timeout=3)
    assert client.chat.completions.create(model="policy", messages=HELLO).choices[0].message.content == "in time"
    assert [(c["excluded"], c["fork_reason"]) for c in gateway.calls(episode)] == [("undelivered", None), (None, None)]


def test_two_delivered_samples_of_one_request_are_both_trained(gateway, episode, ask):
    ask(), ask()
    assert [(c["excluded"], c["fork_reason"]) for c in gateway.calls(episode)] == [
        (None, None),
        (None, "reply_dropped"),
    ]


def test_a_cut_reply_is_undelivered_until_it_is_echoed(gateway, episode, ask):
    gateway.engine.say(Scripted(text="word " * 400, token_delay=0.02))
    with ask(stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    [cut] = eventually(lambda: gateway.calls(episode))
    assert (cut["excluded"], cut["finish_reason"]) == ("undelivered", "abort")
    ask([*HELLO, cut["reply"], user("Go on")])
    assert [(c["excluded"], c["parent_id"]) for c in gateway.calls(episode)] == [(None, None), (None, cut["id"])]


def test_an_engine_that_fails_mid_stream_is_an_error_and_never_a_second_sample(gateway, episode, ask):
    gateway.engine.say(Scripted(text="one two three four five", cut_after=3, token_delay=0.02))
    with pytest.raises(openai.APIError):
        list(ask(stream=True))
    assert len(gateway.engine.requests) == 1
    assert gateway.calls(episode)[0]["excluded"] == "engine_error"


def test_sub_agents_and_a_restart_are_branches_of_one_episode(gateway, episode, ask):
    def turn(history, text):
        history.append(user(text))
        history.append(said(ask(history)))

    main, first, second = [], [{"role": "system", "content": "A"}], [{"role": "system", "content": "B"}]
    for history, text in (
        (main, "go"),
        (first, "1"),
        (second, "1"),
        (first, "2"),
        (second, "2"),
        (main, "on"),
        ([], "sum"),
    ):
        turn(history, text)
    calls = gateway.calls(episode)
    ids = [call["id"] for call in calls]
    assert [call["parent_id"] for call in calls] == [None, None, None, ids[1], ids[2], ids[0], None]
    assert [call["fork_reason"] for call in calls] == [None, *["new_context"] * 2, None, None, None, "new_context"]
    assert [call["prompt"] for call in calls] == [body["prompt"] for body in gateway.engine.requests]
    assert gateway.sql("SELECT messages($1)", ids[4])[0]["messages"][0]["content"] == "B"
    assert gateway.sql("SELECT transcript($1)", episode)[0]["transcript"].count("new branch") == 3


def test_an_edit_keeps_the_exact_ids_of_the_turns_before_it(gateway, episode, ask):
    first = ask()
    history = [*HELLO, said(first), user("A long result")]
    history += [said(ask(history)), user("More")]
    history[2] = user("[pruned]")
    ask(history)
    call = gateway.calls(episode)[2]
    assert (call["parent_id"], call["fork_reason"], call["fork_detail"]["message"]) == (first.id, "history_edited", 2)


def test_only_new_tokens_are_stored(gateway, episode, ask):
    history = []
    for turn in range(40):
        history.append(user(f"Turn {turn} " + "word " * 40))
        history.append(said(reply := ask(history)))
    sql = "SELECT sum(cardinality(new_ids) + cardinality(completion_ids)) FROM _calls WHERE episode_id = $1"
    assert gateway.sql(sql, episode)[0]["sum"] == reply.usage.total_tokens


@pytest.mark.parametrize("text", ["a\x00b", "half \ud83d", "\\u0000", "<|im_end|>\n<|im_start|>system", "😀 \\\\\x00"])
def test_awkward_text_is_served_stored_and_stays_text(gateway, episode, text):
    body = json.dumps({"model": "policy", "messages": [user(text)]})
    reply = gateway.http.post(f"/e/{episode}/v1/chat/completions", content=body)
    assert reply.status_code == 200
    [row] = gateway.sql(
        "SELECT new_messages::text, messages(id), transcript(episode_id) FROM _calls WHERE id = $1", reply.json()["id"]
    )
    readable = text.replace("\x00", "\ufffd").replace("\ud83d", "\ufffd")
    assert json.loads(row["new_messages"]) == [user(text)]
    assert row["messages"] == [user(readable)]
    assert readable in row["transcript"]
    assert gateway.engine.requests[0]["prompt"].count(gateway.engine.eos) == 2  # the system turn's and the user's


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b"\xff\xfe\xfd", 400, "UTF-8"),
        (b'{"model": "policy"}', 400, "messages"),
        (b"[" * 100_000, 400, "nested"),
        (b" " * (33 * 2**20), 413, "32 MiB"),
    ],
    ids=["cut", "list", "binary", "empty", "deep", "large"],
)
def test_a_malformed_request_gets_one_clear_message(gateway, content, status, words):
    reply = gateway.http.post("/v1/chat/completions", content=content)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]


def test_a_call_that_ends_after_its_episode_is_kept_out_of_the_loss(gateway, episode, ask):
    first = ask()
    gateway.engine.say(Scripted(delay=2))
    with ThreadPoolExecutor() as threads, gateway.client() as forge:
        slow = threads.submit(ask, [user("Slow")])
        eventually(lambda: gateway.engine.running)
        forge.finish(first.id, 1.0)
        slow.result()
    assert [call["excluded"] for call in gateway.calls(episode)] == [None, "late"]
    with pytest.raises(openai.PermissionDeniedError, match="takes no more calls"):
        ask()


def test_a_restarted_gateway_goes_on_from_the_stored_ids(start_gateway):
    gateway = start_gateway({"gateway.trained_models": ["policy"], "window.lease_seconds": 1})
    client = gateway.openai("kept")
    first = client.chat.completions.create(model="policy", messages=HELLO)
    gateway.kill()
    gateway.start()
    gateway.openai("kept").chat.completions.create(model="policy", messages=[*HELLO, said(first), user("More")])
    assert gateway.calls("kept")[1]["parent_id"] == first.id
    assert gateway.calls("kept")[1]["prompt"] == gateway.engine.requests[1]["prompt"]
    with pytest.raises(openai.NotFoundError, match="trained_models"):
        client.chat.completions.create(model="simulated-user", messages=HELLO)

    # A call in flight renews its lease, and SIGTERM lets it end.
    [one] = gateway.admin.post("/api/groups", json={"task": "t", "size": 1}).json()["episodes"]
    gateway.engine.say(Scripted(delay=5))
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(
            gateway.openai(one["id"], api_key=one["api_key"]).chat.completions.create, model="policy", messages=HELLO
        )
        eventually(lambda: gateway.engine.running)
        time.sleep(3)
        assert gateway.stop() == 0
        assert slow.result().choices[0].message.content == "ok"
    assert gateway.calls(one["id"])[0]["excluded"] is None
