import pytest

from tests.support.browser import LAPTOP, chromium


@pytest.fixture(scope="module")
def browser(served):
    """Playwright runs an event loop in this thread, so what a module serves is set up first, by its own `served`."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """No page may throw, break its content policy, or ask another host for anything."""
    page = browser.new_page(viewport=LAPTOP)
    page.set_default_timeout(60_000)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "console", lambda line: line.type == "error" and "Failed to load" not in line.text and faults.append(line.text)
    )
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []
