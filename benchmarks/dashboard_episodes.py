"""Does the dashboard stay usable on long coding episodes? `python -m benchmarks.dashboard_episodes`

Chromium opens a group of eight episodes of 150 calls, each with a tool result of 30 KB and a fork every 50 calls. It
searches them for a word in the middle of one result, and follows the hit. A block is a task of over 50 ms on the page's
main thread. Meanwhile the gateway is asked for a small file over and over, which shows whether its event loop stalls.
"""

import argparse
import asyncio
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from forgeway.home import login_link
from forgeway.pool import EmbeddedPostgres
from tests.support.browser import LAPTOP, chromium, visit
from tests.support.coding_group import NEEDLE, fill
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import ADMIN_KEY, Gateway, make_settings

_WATCH_BLOCKS = """
    window.blocks = [];
    new PerformanceObserver((list) => blocks.push(...list.getEntries().map((task) => task.duration)))
        .observe({ type: "longtask" });
"""
# It waits for two frames, so that the layout and the paint of what has just been drawn are counted.
_TAKE_FIGURES = """async () => {
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    await new Promise((resolve) => setTimeout(resolve, 100));
    const bytes = performance.getEntriesByType("resource").reduce((sum, entry) => sum + entry.transferSize, 0);
    performance.clearResourceTimings();
    return [blocks.splice(0), bytes];
}"""
COLUMNS = ("seconds", "longest block, ms", "all blocks, ms", "KB sent", "gateway stall, ms")


@contextmanager
def answer_times(gateway):
    """The seconds that each of a series of trivial requests took."""
    seconds, done = [], threading.Event()

    def ask():
        while not seconds or not done.wait(0.01):
            seconds.append(gateway.http.get("/static/icon.svg").elapsed.total_seconds())

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield seconds
    finally:
        done.set()
        thread.join()


def measure(page, gateway, group_id, rounds):
    """For each action, the median of each of `COLUMNS`."""

    def open_group():
        visit(page, f"{gateway.url}/#/group?id={group_id}")

    def search():
        page.get_by_label("Search").fill(NEEDLE.lower())
        page.keyboard.press("Enter")
        page.wait_for_selector(".hits mark")

    def follow_hit():
        page.click(".hits a")
        assert page.wait_for_selector(".message mark").inner_text() == NEEDLE

    actions = {"open the group": open_group, "search it": search, "open the hit's episode": follow_hit}
    samples = {title: [] for title in actions}
    for _ in range(rounds):
        for title, action in actions.items():
            with answer_times(gateway) as answers:
                started = time.perf_counter()
                action()
                seconds = time.perf_counter() - started
            blocks, sent = page.evaluate(_TAKE_FIGURES)
            samples[title].append((seconds, max(blocks, default=0), sum(blocks), sent / 1000, 1000 * max(answers)))
    return {title: [*map(statistics.median, zip(*rows, strict=True))] for title, rows in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(EmbeddedPostgres(folder)).url
        engine = stack.enter_context(ScriptedEngine())
        settings = make_settings({"database_url": url, "home": folder, "engine.urls": [engine.url]})
        group_id, _ = asyncio.run(fill(settings, episodes=8, calls=150, result_bytes=30_000, fork_every=50))
        gateway = stack.enter_context(Gateway(settings, engine).start())
        page = stack.enter_context(chromium()).new_page(viewport=LAPTOP)
        page.set_default_timeout(120_000)
        page.add_init_script(_WATCH_BLOCKS)
        visit(page, login_link(gateway.url, ADMIN_KEY))
        medians = measure(page, gateway, group_id, arguments.rounds)
    print(f"{'':<24}{''.join(f'{name:>20}' for name in COLUMNS)}")
    for title, (seconds, *figures) in medians.items():
        print(f"{title:<24}{seconds:>20.2f}{''.join(f'{figure:>20,.0f}' for figure in figures)}")


if __name__ == "__main__":
    main()
