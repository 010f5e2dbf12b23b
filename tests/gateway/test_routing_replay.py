"""Which routes the gateway asks an engine for and stores, and what it says of an engine that has none."""

import json
from contextlib import AsyncExitStack

import numpy as np
import pytest
from transformers import AutoTokenizer

from forgeway.gateway.doctor.command import Report, examine
from forgeway.mixture.npy import read_routes
from forgeway.pool import open_pool
from tests.support.fleet import codec, until
from tests.support.in_process import ADMIN, chat, gateway_here
from tests.support.scripted_engine import GENERATE, SMOLLM2, ScriptedEngine, scripted_routes

START = "routed_experts_prompt_start"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    text = {"num_hidden_layers": 2, "num_experts": 300, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps({"text_config": text}))
    return str(folder)


@pytest.fixture
async def start(mixture, new_settings):
    async with AsyncExitStack() as stack:

        async def start(*faults, setting="auto", from_0_1=False):
            engine = stack.enter_context(ScriptedEngine(mixture, faults=faults))
            own = {"engine.urls": [engine.url], "engine.wait_seconds": 0.2, "train.routing_replay": setting}
            settings = new_settings({"model": mixture, **own})
            if from_0_1:
                async with open_pool(settings) as pool:
                    await pool._database.fetch("UPDATE _experiment SET from_0_1 = true")
            http = await stack.enter_async_context(gateway_here(settings))
            http.engine = engine
            return http

        yield start


async def turn(http, history, text, episode="one", **fields):
    """The history with one more exchange."""
    messages = [*history, {"role": "user", "content": text}]
    (await chat(http, messages, f"/e/{episode}/v1", **fields)).raise_for_status()
    return [*messages, {"role": "assistant", "content": "ok"}]


async def stored(http):
    """For each call, the tokens whose routes it holds. They must be those of its own tokens."""
    rows = await http.pool._database.fetch(
        """SELECT prompt_ids(id) || completion_ids, start, stop, npy FROM _calls LEFT JOIN _routes ON call_id = id
           ORDER BY created_at"""
    )
    for ids, start, _, npy in rows:
        if npy:
            np.testing.assert_equal(read_routes(npy), scripted_routes(ids[:-1])[start:])
    return [npy and range(start, stop) for _, start, stop, npy in rows]


async def test_each_call_stores_the_routes_that_its_bases_lack(start):
    http = await start("routes")
    first = await turn(http, [], "A long first question, which the last call shares in part.")
    second = await turn(http, first, "Second.", stream=True)
    await turn(http, first, "A branch.")
    await turn(http, [], "A long first question, which ends otherwise.")
    await turn(http, second, "Third.")
    one, two, branch, fork, three = await stored(http)
    assert one.start == 0 and two.start == branch.start == one.stop and three.start == two.stop
    assert 0 < fork.start < one.stop
    assert {request["path"] for request in http.engine.requests} == {GENERATE}


async def test_the_next_call_fills_the_gap_after_calls_that_brought_no_routes(start, caplog):
    http = await start("routes")
    history = await turn(http, [], "Trained.")
    history = await turn(http, history, "Not trained.", model="policy@0")
    pinned = http.engine.requests[-1]
    assert pinned[START] == len(pinned["prompt"])
    http.engine.faults.add("short_routes")
    history = await turn(http, history, "Its routes do not fit.")
    http.engine.faults.remove("short_routes")
    await turn(http, history, "Trained again.")
    first, *between, last = await stored(http)
    assert between == [None, None] and last.start == first.stop
    assert "stored without the routes that its engine returned: they have the shape" in caplog.text


async def test_evaluation_stores_no_routes(start):
    http = await start("routes")
    group = await http.post("/api/groups", json={"task": "t", "size": 1, "split": "eval"}, headers=ADMIN)
    [episode] = group.json()["episodes"]
    await turn(http, [], "Held out.", episode["id"], key=episode["api_key"])
    assert await stored(http) == [None]


@pytest.mark.parametrize(
    ("setting", "from_0_1", "stores"), [(False, False, False), ("auto", True, False), (True, True, True)]
)
async def test_an_experiment_from_0_1_replays_only_if_it_asks_to(start, setting, from_0_1, stores):
    http = await start("routes", setting=setting, from_0_1=from_0_1)
    await turn(http, [], "Hello.")
    [sent], [routes] = http.engine.requests, await stored(http)
    assert (bool(routes), sent[START]) == (stores, 0 if stores else len(sent["prompt"]))


async def test_under_auto_an_engine_without_routes_serves_with_a_warning(start):
    http = await start()
    await turn(http, [], "Hello.")
    assert await stored(http) == [None] and START not in http.engine.requests[0]

    async def warned():
        return any("goes on without routing replay" in text for text in (await http.pool.status())["warnings"])

    await until(warned)


@pytest.mark.parametrize(
    ("faults", "setting", "results"),
    [(["routes"], "auto", ["ok"]), ([], "auto", ["warning"]), ([], True, ["failed"]), ([], False, [])],
)
async def test_doctor_says_whether_an_engine_gives_the_routes_that_are_needed(
    mixture, new_settings, faults, setting, results
):
    report = Report(quiet=True)
    with ScriptedEngine(mixture, faults=faults) as engine:
        own = {"engine.urls": [engine.url], "train.routing_replay": setting, "train.lora_rank": 0}
        await examine(new_settings({"model": mixture, **own}), report, codec())
    lines = [line for line in report.lines if line["check"] == "routes"]
    assert [line["result"] for line in lines] == results
    assert all("--enable-return-routed-experts" in line["text"] for line in lines if line["result"] != "ok")


@pytest.mark.parametrize("faults", [(), ("routes", "no_generate")])
async def test_where_routes_are_required_an_engine_without_them_gets_no_calls(start, faults):
    http = await start(*faults, setting=True)
    response = await chat(http, [{"role": "user", "content": "Hello."}])
    assert response.status_code == 503 and "--enable-return-routed-experts" in response.json()["error"]["message"]
    assert http.engine.requests == []
