"""What the policy did not cause is not scored as its doing, and what is left out of training is said."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest

from forgeway.gateway import limits
from forgeway.gateway.call import faults, serve
from forgeway.gateway.engines import dispatch
from forgeway.up.ports import free_port
from tests.chaos.proxy import Proxy
from tests.support.in_process import ADMIN, chat, gateway_here
from tests.support.model_families import TOOLS
from tests.support.scripted_engine import Scripted, ScriptedEngine
from tests.support.stack import Gateway, eventually

HELLO = [{"role": "user", "content": "Hello"}]
CUT = Scripted(text="one two three four five", cut_after=3, token_delay=0.01)


@pytest.fixture
def episode():
    return uuid.uuid4().hex


@pytest.fixture
def ask(gateway, episode):
    client = gateway.openai(episode)

    def ask(model="policy", messages=HELLO, **fields):
        return client.chat.completions.create(model=model, messages=messages, **fields)

    return ask


@pytest.fixture
def break_stream(gateway, ask):
    def break_stream(model="policy"):
        gateway.engine.say(CUT)
        with pytest.raises(openai.APIError):
            list(ask(model, stream=True))

    return break_stream


def excluded(gateway, episode):
    return [(call["model"], call["excluded"]) for call in gateway.calls(episode)]


def finish(gateway, any_id, **body):
    return gateway.admin.post(f"/api/episodes/{any_id}/finish", json=body or {"reward": 0.0}).raise_for_status().json()


def open_group(gateway, **fields):
    return gateway.admin.post("/api/groups", json={"task": "t", "size": 2, **fields}).json()


def warnings(gateway):
    return str(gateway.admin.get("/api/status").json()["warnings"])


def test_a_simulated_customer_is_not_trained_whether_it_speaks_before_or_after_the_policy(gateway, episode, ask):
    ask("gpt-4o")
    assert excluded(gateway, episode) == [("gpt-4o", None)]
    ask("policy"), ask("gpt-4o", temperature=0), ask("policy@0"), ask("policy")
    assert [reason for _, reason in excluded(gateway, episode)] == ["other_model", None, "other_model", "pinned", None]
    assert gateway.engine.requests[2]["temperature"] == 0
    assert "'gpt-4o' and 'policy': the policy answered both, but only" in warnings(gateway)


def test_a_customers_call_that_overlaps_the_policys_first_is_not_trained(gateway, episode, ask):
    gateway.engine.say(Scripted(delay=0.5))
    with ThreadPoolExecutor() as threads:
        customer = threads.submit(ask, "gpt-4o")
        eventually(lambda: gateway.engine.requests)
        ask("policy")
        customer.result()
    assert excluded(gateway, episode) == [("gpt-4o", "other_model"), ("policy", None)]


def test_the_customer_is_not_taken_for_the_agent_when_the_policys_only_call_is_refused(gateway, episode, ask):
    ask("gpt-4o")
    with pytest.raises(openai.BadRequestError):
        ask("policy", [{"role": "user", "content": "word " * 9000}])
    assert excluded(gateway, episode) == [("gpt-4o", "other_model")]
    assert finish(gateway, episode)["state"] == "scored"


def test_two_names_without_policy_are_both_trained_with_a_warning(gateway, episode, ask):
    ask("large"), ask("policy@0"), ask("large")
    assert "large" not in warnings(gateway)
    ask("small")
    assert [reason for _, reason in excluded(gateway, episode)] == [None, "pinned", None, None]
    assert "'large' and 'small': the policy answered both, and both count" in warnings(gateway)


@pytest.mark.parametrize("split", ["train", "eval"])
def test_an_agent_that_only_uses_a_schema_is_counted_in_training_and_in_a_dry_run(gateway, episode, split):
    group = open_group(gateway, split=split, metadata={"run": episode})
    for one in group["episodes"]:
        create = gateway.openai(one["id"], api_key=one["api_key"]).chat.completions.create
        create(model="customer", messages=HELLO)
        for _ in range(3):
            create(model="policy", messages=HELLO, response_format={"type": "json_object"})
        finish(gateway, one["id"])
    which = {"run": episode} if split == "train" else {"group": group["id"]}
    counted = gateway.admin.get("/api/launcher/excluded", params=which).json()
    assert counted["summary"] == "8 of 8 calls (100%): grammar 75%, other_model 25%"
    assert "response_format" in counted["warnings"][0] and "two models" in counted["warnings"][1]


def test_an_engines_500_fails_the_episode_whatever_its_reward(gateway):
    one, _ = open_group(gateway)["episodes"]
    create = gateway.openai(one["id"], api_key=one["api_key"]).chat.completions.create
    create(model="policy", messages=HELLO)
    gateway.engine.say(*[Scripted(status=500)] * dispatch.ATTEMPTS)
    with pytest.raises(openai.InternalServerError):
        create(model="policy", messages=HELLO)
    finished = finish(gateway, one["id"])
    assert (finished["state"], finished["reward"]) == ("failed", None)
    assert "the gateway answered 503" in finished["error"] and "answers 500" in finished["error"]
    assert finish(gateway, one["id"]) == finished
    gateway.openai().chat.completions.create(model="policy", messages=HELLO)  # clears the engine's count of failures


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": IMAGE}, "cannot serve images"),
        ({"extra_body": {"bad_words": ["no"]}}, "bad_words"),
        ({"temperature": 3}, "temperature"),
        ({"model": "policy@999"}, "does not exist"),
    ],
)
def test_a_refusal_that_the_policy_did_not_cause_fails_the_episode(gateway, episode, ask, fields, cause):
    ask()
    with pytest.raises(openai.APIStatusError):
        ask(**fields)
    finished = finish(gateway, episode)
    assert (finished["state"], finished["reward"]) == ("failed", None)
    assert cause in finished["error"]


def test_an_agent_that_goes_on_after_a_refusal_is_scored(gateway, episode, ask):
    ask()
    with pytest.raises(openai.BadRequestError):
        ask(messages=IMAGE)
    ask()
    assert finish(gateway, episode)["state"] == "scored"
    assert 'forgeway_refused_calls_total{code="unsupported"}' in gateway.admin.get("/metrics").text


def test_a_policy_that_runs_into_a_limit_is_scored(gateway):
    one, _ = open_group(gateway, max_calls=2)["episodes"]
    create = gateway.openai(one["id"], api_key=one["api_key"]).chat.completions.create
    create(model="policy", messages=HELLO), create(model="policy", messages=HELLO)
    with pytest.raises(openai.PermissionDeniedError):
        create(model="policy", messages=HELLO)
    assert finish(gateway, one["id"])["state"] == "scored"


@pytest.mark.parametrize(
    ("failed", "then", "state"),
    [
        ("policy", [], "failed"),
        ("policy", ["policy"], "scored"),
        ("policy", ["policy@0", "customer"], "failed"),
        ("customer", ["customer"], "scored"),
        ("customer", [], "failed"),
    ],
)
def test_a_broken_stream_fails_the_episode_unless_its_caller_succeeds_later(
    gateway, episode, ask, break_stream, failed, then, state
):
    ask()
    break_stream(failed)
    for model in then:
        ask(model)
    assert finish(gateway, episode)["state"] == state


def test_a_call_that_began_before_the_failure_does_not_make_up_for_it(gateway, episode, ask, break_stream):
    gateway.engine.say(Scripted(delay=1))
    with ThreadPoolExecutor() as threads:
        earlier = threads.submit(ask)
        eventually(lambda: gateway.engine.requests)
        break_stream()
        earlier.result()
    assert finish(gateway, episode)["state"] == "failed"


def test_a_failure_on_the_bare_url_fails_the_episode_that_it_continued(gateway, episode):
    create, history = gateway.openai().chat.completions.create, [{"role": "user", "content": episode}]
    first = create(model="policy", messages=history)
    gateway.engine.say(CUT)
    with pytest.raises(openai.APIError):
        list(create(model="policy", messages=[*history, first.choices[0].message.to_dict(), *HELLO], stream=True))
    assert finish(gateway, first.id)["state"] == "failed"


def test_a_killed_gateway_fails_the_episodes_that_it_let_down_and_no_others(start_gateway):
    killed = start_gateway()
    engine = killed.engine

    def ask(gateway, episode, messages=HELLO, **fields):
        return gateway.openai(episode).chat.completions.create(model="policy", messages=messages, **fields)

    own_port = killed.settings.gateway.model_copy(update={"port": free_port()})
    with Gateway(killed.settings.model_copy(update={"gateway": own_port})).start() as other:
        own, untouched = (SimpleNamespace(**one) for one in open_group(killed)["episodes"])
        bare = ask(killed, None)
        for episode in (own, untouched, "retried", "elsewhere"):
            ask(killed, episode)
        for episode in ("in-tool", "after-tool"):
            engine.say('<tool_call>{"name": "clock", "arguments": {}}</tool_call>')
            assert ask(killed, episode, tools=TOOLS).choices[0].finish_reason == "tool_calls"

        engine.say(*[Scripted(delay=20)] * 3)
        with ThreadPoolExecutor() as threads:
            continued = [*HELLO, bare.choices[0].message.to_dict(), *HELLO]
            lost = [threads.submit(ask, killed, *one) for one in ([own], ["retried"], [None, continued])]
            eventually(lambda: engine.running == 3)
            assert finish(other, "elsewhere")["state"] == "scored"  # A live gateway's journal is left alone.
            killed.kill()
            assert all(isinstance(one.exception(), openai.APIConnectionError) for one in lost)

        assert "killed during one of its calls" in finish(other, own.id)["error"]
        ask(other, "retried"), ask(other, "after-tool")
        assert "killed while the agent ran a tool" in finish(other, "in-tool")["error"]
        assert finish(other, bare.id)["state"] == "failed"
        assert {finish(other, name)["state"] for name in (untouched.id, "retried", "after-tool")} == {"scored"}
    assert not list(killed.settings.home.glob("calls/*/*"))


async def finish_here(http, episode_id):
    return await http.post(f"/api/episodes/{episode_id}/finish", json={"reward": 0.0}, headers=ADMIN)


async def test_overload_and_outages_of_the_engine_and_of_postgres_fail_their_episodes(
    new_settings, database_url, monkeypatch
):
    monkeypatch.setattr(serve, "DATABASE_SECONDS", 0)
    with ScriptedEngine() as engine:
        async with Proxy(urlsplit(database_url).port) as network:
            url = database_url.replace(f":{network.ports[0]}/", f":{network.port}/")
            values = {"engine.urls": [engine.url], "database_url": url, "engine.wait_seconds": 0.2}
            async with gateway_here(new_settings(values)) as http:
                [own] = (await http.post("/api/groups", json={"task": "t", "size": 1}, headers=ADMIN)).json()[
                    "episodes"
                ]
                for name, key in (("overloaded", "none"), ("database", "none"), (own["id"], own["api_key"])):
                    assert (await chat(http, HELLO, f"/e/{name}/v1", key)).is_success

                with monkeypatch.context() as patch:
                    patch.setattr(limits, "CALLS_IN_FLIGHT", 0)
                    for name in ("overloaded", own["id"]):
                        assert (await chat(http, HELLO, f"/e/{name}/v1")).status_code == 503
                assert "calls in flight" in (await finish_here(http, "overloaded")).json()["error"]
                # That request lacked the episode's own key.
                assert (await finish_here(http, own["id"])).json()["state"] == "scored"

                with monkeypatch.context() as patch:
                    patch.setattr(faults, "WAIT_SECONDS", 0.1)
                    ports, network.ports = network.ports, ()
                    network.cut_all()
                    assert (await chat(http, HELLO, "/e/database/v1")).status_code == 503
                network.ports = ports
                async with asyncio.timeout(60):
                    while (answer := await finish_here(http, "database")).status_code == 503:
                        await asyncio.sleep(0.05)
                assert "cannot reach its database" in answer.json()["error"]

                engine.stop()
                assert (await chat(http, HELLO, "/e/first-call/v1")).status_code == 503
                assert "the gateway answered 503" in (await finish_here(http, "first-call")).json()["error"]


def test_a_client_that_gives_up_on_a_failing_engine_is_not_scored_but_one_that_is_impatient_is(gateway, episode):
    def give_up(name, seconds):
        with pytest.raises(openai.APITimeoutError):
            gateway.openai(name, timeout=seconds).chat.completions.create(model="policy", messages=HELLO)
        eventually(lambda: gateway.calls(name))
        return finish(gateway, name)

    gateway.engine.say(Scripted(delay=30))
    assert give_up(f"{episode}-impatient", 0.3)["state"] == "scored"
    gateway.engine.script = lambda body: Scripted(status=503)
    assert "gave up while no engine could answer" in give_up(episode, 2)["error"]
    gateway.engine.script = lambda body: "ok"
    gateway.openai().chat.completions.create(model="policy", messages=HELLO)  # clears the engine's count of failures
