"""Long coding episodes in a real Chromium. With SCREENSHOTS set to a folder, each state is saved there."""

import asyncio
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from forgeway.home import login_link
from tests.support.browser import CHROMIUM, LAPTOP, PHONE, visit
from tests.support.coding_group import CODE, NEEDLE, fill
from tests.support.fleet import codec
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import ADMIN_KEY, Gateway

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium is on the PATH; apt-get install chromium")
expect.set_options(timeout=60_000)
CALLS, FORK_EVERY = 30, 12
HELLO = {"model": "policy", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def served(new_settings):
    with ScriptedEngine() as engine:
        settings = new_settings({"engine.urls": [engine.url]})
        shape = {"episodes": 4, "calls": CALLS, "result_bytes": 30_000, "fork_every": FORK_EVERY}
        group, calls = asyncio.run(fill(settings, **shape, reply_ids=codec().encode_text(CODE * 12)))
        with Gateway(settings, engine).start() as gateway:
            yield SimpleNamespace(gateway=gateway, group=group, calls=calls)


@pytest.fixture
def show(served, page):
    visit(page, login_link(served.gateway.url, ADMIN_KEY))

    def show(route):
        page.goto(f"{served.gateway.url}/#/{route}")

    return show


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        size = "phone" if page.viewport_size == PHONE else "laptop"
        page.screenshot(path=Path(folder, f"{name}-{size}.png"))


def search(page, text):
    page.get_by_label("Search").fill(text)
    page.keyboard.press("Enter")


def go_to_call(page, number):
    page.get_by_label("Go to call").fill(str(number))
    page.keyboard.press("Enter")


@pytest.mark.parametrize("size", [LAPTOP, pytest.param(PHONE, marks=pytest.mark.slow)], ids=["laptop", "phone"])
def test_a_word_in_the_middle_of_one_result_is_found_from_the_group_and_has_an_address(served, page, show, size):
    page.set_viewport_size(size)
    show(f"group?id={served.group}")
    expect(page.locator(".siblings .row b")).to_have_text(
        ["Reward 100.4", "Reward 99.96", "Reward 99.9", "Reward 99.5"]
    )
    expect(page.locator(".siblings > section").first).to_contain_text(
        "102.4 with all rewardsAdvantage +2.44 on the first call"
    )
    assert NEEDLE not in page.content()
    screenshot(page, "group")

    search(page, NEEDLE.upper())
    expect(page.locator(".hits a")).to_contain_text(["Episode 4 · Call 16 · read src/module_14.py"])
    screenshot(page, "group-search")
    page.locator(".hits a").click()
    expect(page.locator(".message mark")).to_have_text(NEEDLE)
    page.reload()
    expect(page.locator(".message mark")).to_be_in_viewport()
    expect(page.locator(".results")).to_have_text(re.compile("^Hit 1 of 1"))
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    screenshot(page, "search-hit")

    page.get_by_role("link", name="Its group").click()
    expect(page.locator(".siblings .origin")).to_contain_text("Reward 99.5Episode 4you came from here")
    go_to_call(page, 20)
    expect(page.locator(".origin").get_by_role("link", name="Call 20", exact=True)).to_be_in_viewport()
    screenshot(page, "group-origin")


@pytest.mark.parametrize("size", [pytest.param(LAPTOP, marks=pytest.mark.slow), PHONE], ids=["laptop", "phone"])
def test_a_long_episode_has_readable_calls_whole_messages_and_short_forks(served, page, show, size):
    page.set_viewport_size(size)
    calls = served.calls[0]
    show(f"episode?id={calls[1]}")
    call = page.locator(".call:focus")
    assert call.locator(".argument pre").nth(-1).text_content() == CODE
    screenshot(page, "episode")

    go_to_call(page, 3)
    expect(page).to_have_url(re.compile(f"id={calls[2]}$"))
    expect(call.locator(".role code")).to_have_text(["read src/module_1.py", "edit src/parser.py"])
    result = page.locator(".call").nth(2).locator(".message").first
    result.get_by_role("button", name="Show all").click()
    (stored,) = served.gateway.sql("SELECT messages($1) -> -2 ->> 'content' AS text", calls[2])
    expect(result.get_by_role("button")).to_have_text("Show less")
    assert result.locator("pre").text_content() == stored["text"]

    go_to_call(page, FORK_EVERY + 1)
    expect(call.locator(".difference")).to_contain_text("not shown: 28 messages. Changed or dropped: 1 message.")
    expect(call.locator(".role")).to_contain_text(["module_0.pychanged", "module_11.py", "assistant"])
    expect(call.locator(".message")).to_have_count(3)
    screenshot(page, "fork")

    fork = page.locator(".call").nth(FORK_EVERY)
    fork.get_by_text("sampled tokens").click()
    token = fork.locator(".token").nth(9)
    token.click()
    expect(fork.locator(".token-readout")).to_have_text(token.get_attribute("title"))
    expect(fork.locator(".token-readout")).to_be_in_viewport(ratio=0.99)
    screenshot(page, "logprob")


def test_a_page_says_that_a_hung_gateway_left_it_stale_and_recovers(served, page, show):
    page.clock.install()
    page.reload()
    expect(page.locator("#age")).to_have_class("current")
    served.gateway.process.send_signal(signal.SIGSTOP)
    try:
        with page.expect_request("**/live"):
            pass
        page.clock.fast_forward(10_000)
        expect(page.get_by_role("alert")).to_contain_text("The gateway does not answer. What you see is from")
        expect(page.locator("#age span")).to_have_text(re.compile(r"\d\d s old"))
        screenshot(page, "stale")
        page.set_viewport_size(PHONE)
        screenshot(page, "stale")
    finally:
        served.gateway.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_error_page_recovers_and_an_open_episode_offers_its_newer_calls(served, page, show):
    def call():
        served.gateway.http.post("/e/later/v1/chat/completions", json=HELLO).raise_for_status()

    page.clock.install()
    show("episode?id=later")
    expect(page.locator("main")).to_contain_text("there is no episode")
    call()
    page.clock.fast_forward(2_000)
    expect(page.locator(".call")).to_have_count(1)
    call()
    page.clock.fast_forward(5_000)
    page.get_by_role("button", name="Show newer").click()
    expect(page.locator(".call")).to_have_count(2)


def test_an_unfinished_evaluation_is_no_score_and_compare_shows_a_setting_that_changed(served, page, show):
    served.gateway.sql(
        """INSERT INTO _steps SELECT n, 0, '{}', jsonb_build_object('train', jsonb_build_object('learning_rate', rate))
           FROM (VALUES (2, 0.001), (3, 0.001), (4, 0.0005)) AS steps(n, rate)"""
    )
    with served.gateway.client() as forge:
        episode = forge.open_group("held-out", size=8, split="eval").episodes[0]
        headers = {"authorization": f"Bearer {episode.api_key}"}
        served.gateway.http.post(f"{episode.base_url}/chat/completions", json=HELLO, headers=headers)
        episode.finish(reward=1)
        show("compare")
        evaluation = page.get_by_role("row", name="Latest evaluation")
        expect(evaluation).to_contain_text(re.compile(r"–version \d: 1 of 8 episodes scored so far"))
    expect(page.get_by_role("row", name="train.learning_rate")).to_contain_text("0.001 from step 20.0005 from step 4")
