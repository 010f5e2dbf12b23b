"""Previews, whole messages, forks and the search, on episodes that went through a real gateway."""

import json
import uuid

import pytest

from forgeway.gateway.dashboard import data
from forgeway.gateway.dashboard.parts import call_parts


class Agent:
    def __init__(self, gateway):
        self.gateway, self.id = gateway, uuid.uuid4().hex

    def ask(self, messages):
        """Returns the messages with the reply."""
        body = json.dumps({"model": "policy", "messages": messages})
        answer = self.gateway.http.post(f"/e/{self.id}/v1/chat/completions", content=body).raise_for_status().json()
        return [*messages, {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}]

    def read(self, route, **parameters):
        answer = self.gateway.admin.get(f"/api/dashboard/{route}", params={"id": self.id, **parameters})
        return answer.raise_for_status().json()


@pytest.fixture
def agent(gateway):
    gateway.engine.script = lambda body: f"Reply {len(gateway.engine.requests)}."
    return Agent(gateway)


def user(text):
    return {"role": "user", "content": text}


def texts(call):
    return [message["parts"][0]["text"] for message in call["messages"][:-1]]


def test_a_long_message_is_sent_as_its_start_and_end_and_whole_on_demand(agent):
    text = "start" + " word" * 3000 + " NUL \x00 half \ud83d " + "word " * 3000 + "end"
    agent.ask([user(text)])
    (call,) = agent.read("episode")["calls"]
    preview = call["messages"][0]
    start, end = preview["parts"][0]["text"], preview["parts"][0]["end"]
    assert text.startswith(start) and text.endswith(end) and len(start + end) + preview["hidden"] == len(text)
    assert len(start + end) < 1000
    assert agent.read("message", call=call["id"], place=0)[0]["text"] == text
    missing = agent.gateway.admin.get("/api/dashboard/message", params={"call": call["id"], "place": 1})
    assert missing.status_code == 404


def test_an_agent_with_a_clock_in_its_prompt_shows_each_message_once(agent):
    history = []
    for turn in range(4):
        history = agent.ask([{"role": "system", "content": f"It is 10:0{turn}."}, *history, user(f"Step {turn}")])[1:]
    calls = agent.read("episode")["calls"]
    assert [texts(call) for call in calls] == [[f"It is 10:0{turn}.", f"Step {turn}"] for turn in range(4)]
    assert [(call["repeated"], call["removed"]) for call in calls] == [(0, 0), (2, 1), (4, 1), (6, 1)]
    assert [hit["number"] for hit in agent.read("search", text="step 1")["hits"]] == [2]


def test_a_new_message_is_shown_though_an_equal_one_was_dropped(agent):
    history = agent.ask([user("The task")])
    for _ in range(3):
        history = agent.ask([*history, user("Go on.")])
    agent.ask([*history[:2], *history[4:], user("Go on.")])
    fork = agent.read("episode")["calls"][-1]
    assert (texts(fork), fork["repeated"], fork["removed"]) == (["Go on."], 6, 2)


@pytest.mark.parametrize(
    ("wanted", "found"),
    [("äpfel", "ÄPFEL"), ("a.*[b", "a.*[b"), ('"100%_"\\', '"100%_"\\'), ("\x00", "\x00"), ("a.b", None)],
)
def test_the_search_is_literal_and_ignores_case(agent, wanted, found):
    agent.ask([user('İİ axb ÄPFEL a.*[b "100%_"\\ \x00')])
    assert [hit["match"] for hit in agent.read("search", text=wanted)["hits"]] == ([found] if found else [])


def test_a_search_says_when_it_has_more_hits_than_it_lists(agent):
    agent.ask([user(f"common common {at}") for at in range(data.MAX_HITS + 1)])
    found = agent.read("search", text="common")
    assert (len(found["hits"]), found["more"], found["hits"][0]["matches"]) == (data.MAX_HITS, True, 2)


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        (r'{"code": "a\n\"b\"", "n": 13112233445566778890123}', [("code", 'a\n"b"'), ("n", "13112233445566778890123")]),
        (r'{"run": ["sh", "a\nb"], "ids": [1, 2]}', [("run[0]", "sh"), ("run[1]", "a\nb"), ("ids", "[1, 2]")]),
        ('{"cut": "off', [("", '{"cut": "off')]),
        ("[1]", [("", "[1]")]),
        ("[" * 100_000, [("", "[" * 100_000)]),
    ],
    ids=["code", "nested", "broken", "list", "deep"],
)
def test_a_tool_calls_arguments_are_shown_as_the_tool_gets_them(arguments, parts):
    name, *shown = call_parts({"function": {"name": "tool", "arguments": arguments}})
    assert (name.text, [(part.name, part.text) for part in shown]) == ("tool", parts)


def test_the_search_finds_the_start_of_a_greek_word(agent):
    agent.ask([user("ΣΥΣΤΗΜΑ")])
    assert [hit["match"] for hit in agent.read("search", text="ΣΥΣ")["hits"]] == ["ΣΥΣ"]
