"""The dashboard in a real Chromium, on a real run. With SCREENSHOTS set to a folder, each page is saved there."""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from forgeway.home import login_link, viewer_key
from tests.support.browser import CHROMIUM, LAPTOP, PHONE, visit
from tests.support.scripted_engine import ScriptedEngine
from tests.support.small_run import FORMULA, SCRIPT, STEPS, served_again, small_run
from tests.support.stack import ADMIN_KEY, Gateway

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium is on the PATH; apt-get install chromium")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def run(new_settings):
    settings = small_run(new_settings)
    with ScriptedEngine(model=settings.model) as engine, served_again(settings, engine) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def fresh(run, new_settings):
    """An experiment in which nothing has happened."""
    settings = new_settings({"model": run.settings.model, "engine.urls": [run.engine.url], "window.capacity": 4})
    with Gateway(settings, run.engine).start() as gateway:
        yield gateway


@pytest.fixture(scope="module")
def served(run, fresh):
    return run, fresh


def open_dashboard(page, gateway, route=None):
    visit(page, login_link(gateway.url, ADMIN_KEY))
    if route:
        visit(page, f"{gateway.url}/#/{route}")


def forked(run):
    return run.sql("SELECT c.*, group_id FROM calls c JOIN episodes e ON e.id = episode_id WHERE fork_reason > ''")[0]


def test_the_reward_curve_leads_to_a_bad_episode_and_to_its_fork(run, page):
    open_dashboard(page, run)
    (step,) = run.sql("SELECT step FROM groups WHERE task = 'forgetful'")
    training = page.get_by_role("img", name="Reward by step").locator("g").nth(2)
    training.locator("circle").nth(step["step"] - 1).click(force=True)

    expect(page).to_have_url(re.compile(rf"episodes\?step={step['step']}&sort=worst"))
    worst = page.locator(".list tbody tr").first
    expect(worst).to_contain_text(re.compile("forgetful-1scored3 1 fork"))
    worst.get_by_role("link", name="forgetful").click()

    expect(page.get_by_role("row", name="process: manners")).to_contain_text("-0.25")
    expect(page.get_by_role("row", name="total")).to_contain_text("-1.25")
    expect(page.locator(".branches path.broken")).to_have_count(1)
    page.locator(".branches a.forked").click()
    fork = page.locator(".call:focus")
    expect(fork.locator(".difference")).to_be_in_viewport()
    expect(fork.locator(".difference")).to_contain_text("history_edited")
    expect(fork.locator("del")).to_have_text("s?")
    expect(fork.locator("ins")).to_have_text("cils?")

    call = forked(run)
    expect(fork.locator(".tokens")).to_have_text("Still none.<|im_end|>")
    titles = fork.locator(".token").evaluate_all("tokens => tokens.map(token => token.title)")
    assert [float(title.rpartition(" ")[2]) for title in titles] == pytest.approx(call["logprobs"], rel=5e-3)


def test_a_script_in_a_message_shows_as_text(run, page):
    call = forked(run)
    for route in (f"episode?id={call['episode_id']}", f"group?id={call['group_id']}"):
        open_dashboard(page, run, route)
        expect(page.locator(".message", has_text=SCRIPT).first).to_be_visible()
        assert page.locator("main script, main img").count() == 0
        assert page.evaluate("window.hacked") is None


def test_a_group_shows_its_siblings_side_by_side_and_their_opening_once(run, page):
    open_dashboard(page, run, f"group?id={forked(run)['group_id']}")
    siblings = page.locator(".siblings > section")
    expect(siblings.locator(".row b")).to_have_text(["Reward 1", "Reward 1", "Reward -1"])
    assert len({sibling.bounding_box()["y"] for sibling in siblings.all()}) == 1
    expect(page.get_by_text("It is Monday.")).to_have_count(1)


def test_episodes_are_filtered_and_sorted_and_back_undoes_it(run, page):
    open_dashboard(page, run, "episodes")
    rows = page.locator(".list tbody tr")
    expect(rows).to_have_count(16)
    page.get_by_label("Task").fill(FORMULA)
    page.get_by_role("button", name="Filter").click()
    expect(rows).to_have_count(3)
    page.get_by_label("Order").select_option("best")
    expect(rows.locator("td:nth-child(2)")).to_have_text(["1", "0"])
    page.go_back()
    expect(rows).to_have_count(3)


def test_the_first_page_shows_evaluations_engines_and_versions_and_answers_the_keyboard(run, page):
    open_dashboard(page, run)
    expect(page.locator(".chart .mark")).to_have_count(2)
    expect(page.locator(".chart")).to_have_count(5)
    expect(page.get_by_role("row", name=run.engine.url)).to_contain_text("up")
    expect(page.get_by_role("row", name=f"{STEPS} {STEPS} live")).to_be_visible()
    curve = page.get_by_role("img", name="Reward by step")
    for key in ("ArrowLeft", "ArrowLeft", "Enter"):
        curve.press(key)
    expect(page.locator(".list tbody tr a:first-child", has_text="held-out")).to_have_count(2)


def test_experiments_are_compared(run, fresh, page):
    open_dashboard(page, fresh, f"compare?with={fresh.settings.experiment}")
    expect(page.locator(".chart")).to_have_count(0)
    page.get_by_label(run.settings.experiment).click()
    expect(page.get_by_role("row", name="Steps").locator("td")).to_have_text(["Steps", "0", str(STEPS)])
    expect(page.locator(".chart")).to_have_count(5)


def test_the_login_link_leaves_no_key_in_the_address_and_the_admin_key_is_never_kept(run, page):
    visit(page, f"{run.url}/#/episodes")
    for key, outcome in (("wröng", "That is not the admin key."), (ADMIN_KEY, "never-solved")):
        page.get_by_label("Admin key").fill(key)
        page.get_by_role("button", name="Log in").click()
        expect(page.locator("main")).to_contain_text(outcome)
    assert page.evaluate("Object.values(localStorage)") == [viewer_key(ADMIN_KEY)]
    open_dashboard(page, run)
    assert page.url == f"{run.url}/#/"


@pytest.mark.parametrize(("size", "scheme"), [(LAPTOP, "light"), (PHONE, "dark")])
def test_every_page_fits_the_screen_also_for_an_empty_run(run, fresh, page, size, scheme):
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme)
    call = forked(run)
    routes = ["", "episodes", "compare", f"episode?id={call['episode_id']}", f"group?id={call['group_id']}"]
    for name, gateway, expected in (
        ("run", run, ["Waiting for", "never-solved", "Latest reward", "Branches", "Mean reward"]),
        ("empty", fresh, ["No steps yet", "No episodes yet", "Compare", "there is no episode", "there is no group"]),
    ):
        open_dashboard(page, gateway)
        for route, text in zip(routes, expected, strict=True):
            page.goto(f"{gateway.url}/#/{route}")
            expect(page.locator("main")).to_contain_text(text)
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], route
            if folder := os.environ.get("SCREENSHOTS"):
                page.wait_for_load_state("networkidle")
                page.screenshot(path=Path(folder, f"{name}-{route.partition('?')[0]}-{scheme}.png"), full_page=True)


def test_the_window_is_live_and_the_page_says_when_the_gateway_is_gone(fresh, page):
    open_dashboard(page, fresh)
    expect(page.locator(".slot")).to_have_count(4)
    expect(page.locator(".slot.takeable")).to_have_count(1)
    with fresh.client() as forge:
        forge.open_group("slow", size=3).episodes[0].fail("broken")
        expect(page.locator(".window .cell.open")).to_have_attribute("title", "0: slow (2 of 3 episodes running)")
    fresh.stop()
    expect(page.get_by_role("alert")).to_contain_text("The gateway does not answer")
