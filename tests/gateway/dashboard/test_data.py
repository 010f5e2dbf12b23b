"""What the dashboard reads, and who may read it."""

import pytest

from forgeway.gateway.dashboard.data import token_texts
from forgeway.home import viewer_key
from forgeway.pool import Search
from forgeway.pool.reports import dashboard
from tests.support.fleet import codec
from tests.support.pool import add_call, open_group, score, score_ungrouped
from tests.support.stack import ADMIN_KEY

ROUTES = ["key", "live", "curves", "findings", "experiments", "episodes", "episode?id=x", "group?id=x", "tokens?call=x"]
ROUTES += ["settings", "progress?id=gone", "message?call=x&place=reply", "search?id=x&text=word"]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_no_key_of_an_agent_opens_the_data(gateway):
    with gateway.client() as forge:
        (episode,) = forge.open_group("task", size=1).episodes
        for route in ROUTES:
            for headers in ({}, bearer(episode.api_key), bearer("none"), bearer(viewer_key("another admin key"))):
                assert gateway.http.get(f"/api/dashboard/{route}", headers=headers).status_code == 401
            for key in (ADMIN_KEY, viewer_key(ADMIN_KEY)):
                answer = gateway.http.get(f"/api/dashboard/{route}", headers=bearer(key))
                assert answer.status_code == (404 if "=x" in route else 200)


def test_the_key_in_the_login_link_can_neither_score_nor_get_an_episodes_key(gateway):
    with gateway.client() as forge:
        group = forge.open_group("task", size=1)
        episode, headers = group.episodes[0], bearer(viewer_key(ADMIN_KEY))
        for method, path in (
            ("POST", f"/api/episodes/{episode.id}/finish"),
            ("DELETE", f"/api/episodes/{episode.id}"),
            ("GET", f"/api/groups/{group.id}"),
            ("POST", "/api/dashboard/key"),
        ):
            assert gateway.http.request(method, path, headers=headers, json={"reward": 1}).status_code == 401
        assert episode.api_key not in gateway.http.get(f"/api/dashboard/group?id={group.id}", headers=headers).text


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ("episodes?sort=reward;drop", 422),
        ("episodes?step=99999999999", 422),
        ("episodes?task=%00'&domain=%00&after=%00", 200),
        ("episode?id=%00", 404),
        ("search?id=%00&text=%00", 404),
        ("search?id=x&text=", 422),
        ("message?call=%00&place=0", 404),
        ("message?call=x&place=last", 422),
        ("progress?id=%00", 200),
        ("settings?experiment=pg_catalog", 404),
        ("curves?experiment=pg_catalog", 404),
    ],
)
def test_odd_parameters_get_a_plain_answer(gateway, route, status):
    assert gateway.admin.get(f"/api/dashboard/{route}").status_code == status


@pytest.mark.parametrize("sort", ["newest", "oldest", "worst", "best"])
async def test_pages_hold_each_episode_once_in_order_though_many_tie(pool, monkeypatch, sort):
    monkeypatch.setattr(dashboard, "PAGE", 3)
    for _ in range(2):
        await score(pool, await open_group(pool, size=5), [0, 1, 0, 1, 0])
    seen, after = [], None
    while page := (await pool.dashboard.episodes(Search(sort=sort, after=after)))["episodes"]:
        assert len(page) <= 3
        seen, after = seen + page, page[-1]["id"]
    values = [one["reward" if sort in ("worst", "best") else "started_at"] for one in seen]
    assert len({one["id"] for one in seen}) == len(seen) == 10
    assert values == sorted(values, reverse=sort in ("newest", "best"))


async def test_each_filter_leaves_the_others_out(pool):
    await score_ungrouped(pool, "x" * 4000, 1.0, domain="code", fork_reason="template")
    await score(pool, await open_group(pool, task="held-out", split="eval"))
    await add_call(pool, "running", task="other")
    for search, tasks in (
        (Search(task="x" * 4000), ["x" * 200]),
        (Search(domain="code"), ["x" * 200]),
        (Search(forked=True), ["x" * 200]),
        (Search(state="open"), ["other"]),
        (Search(split="eval"), ["held-out"] * 2),
        (Search(version=0), ["held-out"] * 2),
        (Search(version=1), []),
    ):
        assert [one["task"] for one in (await pool.dashboard.episodes(search))["episodes"]] == tasks


async def test_a_long_run_is_drawn_from_evenly_spaced_steps_with_the_first_and_the_last(pool):
    await pool._database.fetch("INSERT INTO _steps SELECT n, 0, '{}', '{}' FROM generate_series(1, 5000) n")
    steps = [one["step"] for one in (await pool.dashboard.curves(None))["steps"]]
    assert (len(steps), steps[0], steps[-1]) == (dashboard.MAX_STEPS, 1, 5000)


async def test_a_dry_run_is_no_evaluation(pool):
    await score(pool, await open_group(pool, size=1, split="eval", metadata={"dry_run": True}), [1.0])
    assert await pool.dashboard.evaluations() == []
    await score(pool, await open_group(pool, split="eval"), [0.0, 0.5])
    assert [(one["reward"], one["episodes"]) for one in await pool.dashboard.evaluations()] == [(0.25, 2)]
    assert len((await pool.dashboard.episodes(Search(version=0)))["episodes"]) == 2


async def test_an_evaluation_is_finished_only_when_all_its_planned_tasks_are(pool):
    async def finished():
        return [one["finished"] for one in await pool.dashboard.evaluations()]

    planned = {"split": "eval", "metadata": {"planned_tasks": 2}}
    await score(pool, await open_group(pool, task="first", **planned))
    assert await finished() == [False]
    second = await open_group(pool, task="second", domain="other", **planned)
    assert await finished() == [False]
    await score(pool, second)
    assert await finished() == [True]


def test_the_texts_of_tokens_join_to_the_reply_though_a_character_spans_several():
    text = "A 🦀 says 你好, ok"
    ids = codec().encode_text(text)
    texts = token_texts(ids, codec().decode)
    assert len(texts) == len(ids) and "".join(texts) == text and "" in texts
