"""Calls that name an upstream, through the official SDKs, a real gateway and a mock provider."""

import itertools
import json
import re
import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import openai
import pytest

import forgeway
from forgeway.errors import ForgewayError
from forgeway.gateway.call.response import HEARTBEAT_SECONDS
from forgeway.gateway.upstreams import read_keys
from forgeway.settings import as_environment
from tests.support.launching import AGENT, episodes_of, launch, write_tasks
from tests.support.mock_provider import SIGNATURE, USAGE, Answers, MockProvider, Says
from tests.support.official_sdks import Sdks, body_of
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import Gateway, eventually, make_settings, run_command

KEY = "sk-the/providers-own-key"
PROTOCOLS = ("chat", "responses", "messages")
SERVED = [*((client, "chat") for client in PROTOCOLS), ("responses", "responses"), ("messages", "messages")]
"""The client's protocol and the provider's. Each upstream is named after its protocol."""
ERRORS = {"chat": openai.APIError, "responses": openai.APIError, "messages": anthropic.APIStatusError}
HELLO = [{"role": "user", "content": "Hello"}]
LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"at": {"type": "string"}}}}
TOOLS = {
    "chat": [{"type": "function", "function": LOOK}],
    "responses": [{"type": "function", **LOOK}],
    "messages": [{"name": "look", "input_schema": LOOK["parameters"]}],
}

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def _running(new_settings):
    with MockProvider() as provider, ScriptedEngine() as engine, closing(socket.socket()) as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        common = {"url": provider.url, "model": "theirs", "api_key_env": "PROVIDERS_KEY"}
        upstreams = {protocol: common | {"protocol": protocol} for protocol in PROTOCOLS}
        for protocol in PROTOCOLS:
            upstreams[f"hasty-{protocol}"] = upstreams[protocol] | {"timeout_seconds": 0.25}
            upstreams[f"patient-{protocol}"] = upstreams[protocol] | {"timeout_seconds": HEARTBEAT_SECONDS + 1}
        upstreams["keyless"] = {"url": provider.url, "max_tokens_field": "max_completion_tokens"}
        upstreams["down"] = common | {"url": f"http://127.0.0.1:{not_listening.getsockname()[1]}/v1"}
        settings = new_settings({"engine.urls": [engine.url], "upstreams": upstreams})
        with Gateway(settings, engine, PROVIDERS_KEY=KEY).start() as gateway:
            yield gateway, provider


@pytest.fixture
def gateway(_running):
    return _running[0]


@pytest.fixture
def provider(_running):
    _running[1].reset()
    return _running[1]


@pytest.fixture
def episode():
    return uuid.uuid4().hex


@pytest.fixture
def ask(gateway, episode):
    sdks = Sdks(f"{gateway.url}/e/{episode}", api_key="the-clients-key")

    def ask(model, history=HELLO, protocol="chat", **fields):
        return sdks.send(protocol, body_of(protocol, history, model=model, **fields))

    return ask


def finish(gateway, any_id, reward=0.0):
    return gateway.admin.post(f"/api/episodes/{any_id}/finish", json={"reward": reward}).raise_for_status().json()


def user(text):
    return {"role": "user", "content": text}


def results(protocol, calls):
    if protocol == "messages":
        return [user([{"type": "tool_result", "tool_use_id": call[0], "content": "seen"} for call in calls])]
    if protocol == "responses":
        return [{"type": "function_call_output", "call_id": call[0], "output": "seen"} for call in calls]
    return [{"role": "tool", "tool_call_id": call[0], "content": "seen"} for call in calls]


@streamed_or_not
@pytest.mark.parametrize(("client", "upstream"), SERVED)
def test_a_conversation_with_tools_is_forwarded_and_recorded_as_one_chain(
    gateway, provider, ask, episode, client, upstream, stream
):
    wanted = [("look", {"at": "the sky"}), ("look", {"at": "é\u2028"})]
    provider.say(Says("Let me look.", "I should look.", wanted), "It is blue.")
    first = ask(upstream, HELLO, client, tools=TOOLS[client], stream=stream)
    assert (first.text, first.reasoning, first.usage) == ("Let me look.", "I should look.", USAGE)
    assert [(name, json.loads(arguments)) for _, name, arguments in first.calls] == wanted
    history = [*HELLO, *first.echo, *results(client, first.calls)]
    second = ask(upstream, history, client, tools=TOOLS[client], stream=stream)
    assert second.text == "It is blue."

    sent = provider.received[1]
    assert (sent.body["model"], sent.body["tools"]) == ("theirs", TOOLS[upstream])
    assert KEY in (sent.headers.get("x-api-key"), sent.headers.get("authorization", "").removeprefix("Bearer "))
    assert "the-clients-key" not in str(sent.headers)
    if upstream == "chat":
        assert [one.get("tool_call_id") for one in sent.body["messages"]] == [None, None, *(c[0] for c in first.calls)]
    else:
        assert SIGNATURE in json.dumps(sent.body)

    calls = gateway.calls(episode)
    assert [(call["id"], call["parent_id"]) for call in calls] == [(first.id, None), (second.id, first.id)]
    assert {(call["model"], call["excluded"], call["protocol"]) for call in calls} == {(upstream, "upstream", client)}
    assert [json.loads(call["function"]["arguments"]) for call in calls[0]["reply"]["tool_calls"]] == [
        arguments for _, arguments in wanted
    ]
    assert calls[0]["sampling"]["upstream"]["completion_tokens"] == USAGE[1]
    assert finish(gateway, second.id)["state"] == "scored"


@streamed_or_not
@pytest.mark.parametrize(("client", "upstream"), SERVED)
@pytest.mark.parametrize(
    ("says", "message"),
    [
        (Answers(500, {"error": {"message": "it broke"}}), "answered 500: it broke"),
        (Says(then="error"), "the provider is on fire"),
        (Says(then="cut"), "broke off"),
        (Says(then="end"), "before the reply was complete|no usable reply"),
    ],
    ids=["500", "error", "cut", "end"],
)
def test_a_provider_that_fails_gives_an_error_in_the_clients_protocol_and_fails_the_episode(
    gateway, provider, ask, episode, client, upstream, stream, says, message
):
    provider.say(says)
    with pytest.raises(ERRORS[client], match=message):
        ask(upstream, protocol=client, stream=stream)
    finished = finish(gateway, episode)
    assert finished["state"] == "failed" and f"the upstream {upstream!r}" in finished["error"]


@pytest.mark.parametrize(
    ("client", "upstream", "stream"),
    [("chat", "chat", False), ("messages", "chat", True), *((one, one, True) for one in PROTOCOLS)],
)
def test_a_provider_that_hangs_times_out_even_if_it_pings(gateway, provider, ask, episode, client, upstream, stream):
    provider.say(Says(then="hang"))
    with pytest.raises(ERRORS[client], match=r"sent nothing for 0\.25 s"):
        ask(f"hasty-{upstream}", protocol=client, stream=stream)
    assert provider.abandoned.wait(30)
    assert finish(gateway, episode)["state"] == "failed"


@pytest.mark.slow
def test_a_stream_that_only_a_heartbeat_has_opened_still_ends_with_an_error(provider, ask):
    def times_out(client, upstream):
        with pytest.raises(ERRORS[client], match="sent nothing") as raised:
            ask(f"patient-{upstream}", protocol=client, stream=True)
        assert getattr(raised.value, "status_code", 200) == 200

    provider.say(*[Says(then="silence")] * len(SERVED))
    with ThreadPoolExecutor(len(SERVED)) as threads:
        list(threads.map(times_out, *zip(*SERVED, strict=True)))


def test_a_client_that_gives_up_ends_the_providers_call_and_its_episode_is_not_scored(gateway, provider, episode):
    provider.say(Says(then="hang"))
    with gateway.openai(episode).chat.completions.create(model="chat", messages=HELLO, stream=True):
        assert provider.hanging.wait(30)
    assert provider.abandoned.wait(30)
    eventually(lambda: gateway.sql("SELECT FROM _faults WHERE episode_id = $1", episode))
    assert "the client gave up" in finish(gateway, episode)["error"]


@pytest.mark.parametrize(
    ("answer", "status", "code"),
    [
        (Answers(429, {"error": {"message": "slow down"}}), 429, "upstream_failed"),
        (Answers(400, {"error": {"message": "prompt is too long: 9 tokens"}}), 400, "context_length_exceeded"),
        (Answers(401, {"error": {"message": f"bad key {KEY[:9]}***"}}), 502, "upstream_failed"),
        (Answers(400, {"error": {"message": f"{'x' * 970} Bearer {KEY}"}}), 400, "upstream_failed"),
        (Answers(200, json.dumps({"error": KEY}).replace("/", "\\/")), 502, "upstream_failed"),
        (Answers(502, f"<html>{KEY}</html>"), 502, "upstream_failed"),
        (Answers(200, f"<html>{KEY}</html>"), 502, "upstream_failed"),
        (Answers(307, headers={"location": "/moved/chat/completions"}), 502, "upstream_failed"),
    ],
)
def test_an_error_keeps_its_meaning_but_never_shows_the_key(gateway, provider, ask, episode, answer, status, code):
    provider.say(answer)
    with pytest.raises(openai.APIStatusError) as raised:
        ask("chat")
    assert (raised.value.status_code, raised.value.code, len(provider.received)) == (status, code, 1)
    finished = finish(gateway, episode)
    assert finished["state"] == "failed"
    shown = [raised.value.response.text, gateway.log, gateway.admin.get("/api/status").text, finished]
    assert KEY[:9] not in str(shown)


def test_a_reply_that_holds_the_key_loses_it(gateway, provider, ask, episode):
    provider.say(f"You sent {KEY}.")
    assert ask("chat").text == gateway.calls(episode)[0]["reply"]["content"] == "You sent [the upstream's key]."


def test_only_a_later_reply_of_the_same_model_makes_up_for_a_failure(gateway, provider):
    def state_after(failing, *later):
        episode = uuid.uuid4().hex
        create = gateway.openai(episode).chat.completions.create
        create(model="policy", messages=HELLO)
        provider.say(Answers(500))
        with pytest.raises(openai.APIError):
            create(model=failing, messages=HELLO, extra_body={"min_tokens": 5})  # which the policy refuses
        provider.reset()
        for model in later:
            create(model=model, messages=HELLO)
        return finish(gateway, episode)["state"]

    assert state_after("chat", "chat") == "scored"
    assert state_after("chat", "policy", "keyless") == "failed"
    assert state_after("down", "policy") == "failed"
    assert state_after("policy", "chat") == "failed"


@pytest.mark.parametrize("upstream", ["responses", "messages"])
def test_a_combination_that_is_not_served_is_refused_with_the_fix(provider, ask, upstream):
    with pytest.raises(openai.BadRequestError, match=f"speaks {upstream}.*call it in {upstream}"):
        ask(upstream)
    assert not provider.received


def test_a_request_in_the_providers_protocol_is_forwarded_as_it_is(provider, ask):
    fields = {"reasoning_effort": "low", "min_tokens": 3, "temperature": 0, "their_own": {"a": [1]}}
    ask("keyless", **fields)
    assert provider.received[0].body == {"model": "keyless", "messages": HELLO, **fields}
    assert "authorization" not in provider.received[0].headers


def test_a_translated_request_keeps_its_options_and_records_those_that_have_no_place(gateway, provider, ask, episode):
    provider.say(Says(cut_off=True))
    options = {"system": "Be brief.", "max_tokens": 9, "temperature": 0, "stop_sequences": ["END"]}
    options["tool_choice"] = {"type": "tool", "name": "look", "disable_parallel_tool_use": True}
    seen = ask("keyless", protocol="messages", tools=TOOLS["messages"], thinking={"type": "adaptive"}, **options)
    assert provider.received[0].body == {
        "model": "keyless",
        "messages": [{"role": "system", "content": "Be brief."}, *HELLO],
        "max_completion_tokens": 9,
        "temperature": 0,
        "stop": ["END"],
        "tools": TOOLS["chat"],
        "tool_choice": {"type": "function", "function": {"name": "look"}},
        "parallel_tool_calls": False,
    }
    (call,) = gateway.calls(episode)
    assert (seen.finish, call["finish_reason"], call["completion_ids"]) == ("max_tokens", "length", [])
    assert call["sampling"]["asked"] == {"thinking.type": "adaptive"}


@pytest.mark.parametrize("upstream", ["chat", "responses"])
def test_a_response_is_continued_by_its_id(gateway, provider, ask, episode, upstream):
    first = ask(upstream, protocol="responses")
    ask(upstream, [user("More.")], "responses", previous_response_id=first.id)
    calls, sent = gateway.calls(episode), provider.received[1].body
    assert calls[1]["parent_id"] == first.id
    if upstream == "chat":
        assert [message["content"] for message in sent["messages"]] == ["Hello", first.text, "More."]
    else:
        assert sent["previous_response_id"] == calls[0]["sampling"]["upstream"]["id"] != first.id


@pytest.mark.parametrize(("client", "upstream"), SERVED)
def test_no_tool_call_is_sent_unless_the_call_is_stored(gateway, provider, episode, client, upstream):
    def events():
        body = body_of(client, HELLO, model=upstream, stream=True, tools=TOOLS[client])
        provider.say(Says("Let me see.", calls=[("look", {"at": "the sky"})]))
        return gateway.http.post(f"/e/{episode}/v1/{client.replace('chat', 'chat/completions')}", json=body).text

    assert '"look"' in events()
    gateway.sql(f"ALTER TABLE _calls ADD CONSTRAINT refused CHECK (episode_id <> '{episode}') NOT VALID")
    try:
        unstored = events()
    finally:
        gateway.sql("ALTER TABLE _calls DROP CONSTRAINT refused")
    assert " see." in unstored and "internal_error" in unstored and '"look"' not in unstored


def test_a_simulated_user_is_outside_the_policys_chain_budget_and_training(gateway, provider):
    opened = gateway.admin.post("/api/groups", json={"task": "t", "size": 3, "max_calls": 2}).json()
    *played, only_user = opened["episodes"]
    for reward, one in enumerate(played):
        create = gateway.openai(one["id"], api_key=one["api_key"]).chat.completions.create
        history = [*HELLO]
        for _ in range(2):
            # The same history and the same reply: nothing but the model's name tells the two apart.
            provider.say("ok")
            create(model="chat", messages=history)
            history += [create(model="policy", messages=history).choices[0].message.to_dict(), user("More.")]
        create(model="chat", messages=[user("Grade this.")])
        finish(gateway, one["id"], reward)
        calls = gateway.calls(one["id"])
        assert [call["excluded"] for call in calls] == ["upstream", None, "upstream", None, "upstream"]
        assert [call["parent_id"] for call in calls] == [None, None, calls[0]["id"], calls[1]["id"], None]
        assert not any(call["fork_reason"] for call in calls)

    assert not any("two models" in text for text in gateway.admin.get("/api/status").json()["warnings"])
    gateway.openai(only_user["id"], api_key=only_user["api_key"]).chat.completions.create(model="chat", messages=HELLO)
    finish(gateway, only_user["id"], 5)
    assert gateway.sql("SELECT state FROM groups WHERE id = $1", opened["id"]) == [{"state": "finished"}]


def test_an_episodes_key_is_checked_before_the_provider_is_called(gateway, provider):
    opened = gateway.admin.post("/api/groups", json={"task": "t", "size": 1, "split": "eval"}).json()
    with pytest.raises(openai.AuthenticationError):
        gateway.openai(opened["episodes"][0]["id"]).chat.completions.create(model="chat", messages=HELLO)
    assert not provider.received


def test_an_episode_on_the_bare_url_is_inferred(gateway, provider, episode):
    create, history = gateway.openai().chat.completions.create, [user(episode)]
    for _ in range(3):
        reply = create(model="chat", messages=history)
        history += [reply.choices[0].message.to_dict(), user("More.")]
    assert len(gateway.calls(finish(gateway, reply.id)["id"])) == 3


def test_upstreams_are_listed_and_their_tokens_are_estimated(gateway, provider):
    sdks = Sdks(gateway.url)
    assert {"policy", "chat", "keyless"} <= {model.id for model in sdks.openai.models.list()}
    assert sdks.anthropic.messages.count_tokens(model="messages", messages=HELLO).input_tokens > 0
    assert not provider.received


def test_run_scores_by_an_upstream_judge_and_gives_neither_the_agent_nor_the_hook_its_key(gateway, provider, tmp_path):
    provider.say(lambda body: Says(re.search(r"SCORE-\w+", body["messages"][0]["content"])[0] + ": 7"))
    tasks = write_tasks(tmp_path, [{"prompt": "Say something.", "rubric": "It is polite."}])
    judge = f"{sys.executable} -m forgeway verify judge --url {gateway.url}/v1 --model chat"
    done = launch(
        gateway.settings.model_copy(update={"upstreams": {}}),  # only the gateway knows of them
        *(tasks, "--group-size", 1, "--verify", f"env > {tmp_path}/hook; {judge}"),
        agent=[*AGENT, f"env > {tmp_path}/agent"],
        PROVIDERS_KEY=KEY,
        COPY_OF_IT=f"Bearer {KEY}",
        HARMLESS="kept",
    )
    assert done.returncode == 0, done.stderr
    assert [episode["reward"] for episode in episodes_of(gateway, tasks)] == [0.7]
    for seen in ((tmp_path / "agent").read_text(), (tmp_path / "hook").read_text()):
        assert "HARMLESS=kept" in seen and KEY not in seen


def test_a_run_that_only_captures_succeeds_and_captures_nothing_twice(gateway, provider, monkeypatch, capsys):
    for name, value in as_environment(gateway.settings).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("forgeway.adapters.launcher.training.TRAINER_GRACE_SECONDS", 0)
    rewards = itertools.count()

    def rollout(task, episode):
        gateway.openai(episode).chat.completions.create(model="chat", messages=HELLO)
        return next(rewards)

    for _ in range(2):
        result = forgeway.train([{"domain": "captured-by-run"}], rollout, group_size=2)
        assert (result.groups, result.errors, result.reward, len(provider.received)) == (1, 0, 0.5, 2)
        assert "only captured; `forgeway sft`" in capsys.readouterr().out


def test_an_export_has_a_captured_agent_but_no_simulated_user(gateway, provider, tmp_path):
    for models in (["chat"], ["chat", "policy"]):
        episode = "-".join(["exported", *models])
        for model in models:
            gateway.openai(episode).chat.completions.create(model=model, messages=HELLO)
        gateway.admin.post(f"/api/episodes/{episode}/finish", json={"reward": 1, "domain": "exported"})
    done = run_command(
        "export", "episodes", "--to", tmp_path / "rows.jsonl", "--domain", "exported", settings=gateway.settings
    )
    assert done.returncode == 0, done.stderr
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert [row["messages"][-1]["content"] for row in rows] == ["Hello there.", "ok"]


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("policy", {}, "give the upstream another name"),
        ("judge", {"url": "provider.example/v1"}, "upstreams.judge.url.*https://"),
        ("judge", {"url": f"https://me:{KEY[-7:]}@provider.example/v1"}, "through api_key_env"),
        ("judge", {"api_key_env": KEY}, "and not the key"),
        ("judge", {"api_key": KEY}, "unknown setting upstreams.judge.api_key"),
        ("judge", {"api_key_env": "NO_SUCH_VARIABLE"}, "NO_SUCH_VARIABLE.*is not set"),
    ],
)
def test_a_bad_table_is_refused_without_showing_a_key(name, table, message):
    with pytest.raises(ForgewayError, match=message) as raised:
        read_keys(make_settings({"upstreams": {name: {"url": "https://provider.example/v1"} | table}}))
    assert KEY[-7:] not in str(raised.value)
