import pytest
from playwright.sync_api import expect

from tests.gateway.dashboard.test_browser import open_dashboard
from tests.support.browser import CHROMIUM
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import Gateway

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="no Chromium is on the PATH")]


@pytest.fixture(scope="module")
def served(new_settings):
    with ScriptedEngine() as engine, Gateway(new_settings({"engine.urls": [engine.url]}), engine).start() as gateway:
        yield gateway


def test_the_heading_names_the_weights_that_the_experiment_starts_from(served, page):
    served.sql("INSERT INTO _start (init_from) VALUES ('first@live')")
    open_dashboard(page, served)
    expect(page.locator(".heading")).to_contain_text("to start from first@live")
    served.sql("UPDATE _start SET source_experiment = 'first', source_version = 12, copied_at = now()")
    expect(page.locator(".heading")).to_contain_text("started from first@12")
