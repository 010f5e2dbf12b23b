"""A real Chromium: the one on the PATH, so that Playwright downloads nothing."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 740}


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        try:
            yield browser
        finally:
            browser.close()


def visit(page, url):
    """Loads the page anew, also where only the part after `#` differs, and waits until it is drawn."""
    page.goto("about:blank")
    page.goto(url)
    page.wait_for_selector("main[aria-busy=false]")
