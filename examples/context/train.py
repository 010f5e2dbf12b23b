"""Does a model learn to manage its context? The reward is the share of a book that it gets through.

Three pages fill the context, so the other two can be reached only by a context action. Start `forgeway up` first.
Usage: train.py [GROUPS [SIZE]]
"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from forgeway import Client
from forgeway.adapters.agent import Agent, Endpoint

PAGES = 5
SYSTEM = """You reply with one tool call and nothing else.
To read on: <tool_call>{"name": "next_page", "arguments": {}}</tool_call>
When the context is full: <tool_call>{"name": "drop_results", "arguments": {}}</tool_call>"""


def play(episode):
    read = []

    def next_page() -> str:
        """Read on."""
        read.append(len(read) + 1)
        return "The end." if len(read) > PAGES else f"Page {len(read)}: " + "It rained all day on the hills. " * 11

    agent = Agent(tools=[next_page], system=SYSTEM, context_limit=580, max_calls=8, max_tokens=24)
    result = agent.run("Read the whole book.", Endpoint(base_url=episode.base_url, api_key=episode.api_key))
    episode.finish(reward=min(len(read), PAGES) / PAGES)
    return len(read), bool(result.context_actions)


groups = int(sys.argv[1]) if sys.argv[1:] else 40
size = int(sys.argv[2]) if sys.argv[2:] else 16
with Client() as forge, ThreadPoolExecutor(size) as threads:
    for _ in range(groups):
        pages, acted = zip(*threads.map(play, forge.open_group("book", size=size).episodes), strict=True)
        print(
            f"version {forge.status()['version']}: {statistics.fmean(pages):.2f} pages, "
            f"{statistics.fmean(acted):.0%} took a context action, {sum(n >= PAGES for n in pages)} finished",
            flush=True,
        )
