"""A short fine-tune before RL, for tasks at which the published model never succeeds.

The demonstrations are recorded by running the real agent against scripted replies. So their prompts are the ones that
the model will get, with the agent's own tools and notes.
"""

import asyncio
import json
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from lab import FORGEWAY

from forgeway.adapters.agent import Endpoint

# A scripted reply must report a count of tokens, by which the agent tells how full its context is. These suit SmolLM2.
CHARACTERS_PER_TOKEN = 3.3
TOKENS_PER_MESSAGE = 14

_threads = ThreadPoolExecutor(max_workers=128)


async def play(agent, prompt, episode):
    """Runs the built-in agent, which blocks, in a thread."""
    endpoint = Endpoint(base_url=episode.base_url, api_key=episode.api_key)
    return await asyncio.wrap_future(_threads.submit(agent.run, prompt, endpoint))


def calling(*calls):
    """A scripted reply that makes these calls. Each is a tool's name and its arguments."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    return {"tool_calls": [{"type": "function", "function": function} for function in functions]}


def demonstrate(agent, prompt, replies):
    """Runs the agent on these replies, and returns a record for `forgeway import` for each branch of the episode."""
    replies = iter(replies)
    records = []

    class Script(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            reply = {"role": "assistant", "content": None} | next(replies)
            for index, call in enumerate(reply.get("tool_calls", ())):
                call["id"] = f"call-{len(request['messages'])}-{index}"
            records.append({"messages": [*request["messages"], reply], "tools": request["tools"], "reward": 1})
            answer = {"choices": [{"message": reply}], "usage": {"total_tokens": _estimated_tokens(records[-1])}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Script) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            agent.run(prompt, Endpoint(base_url=f"http://127.0.0.1:{server.server_port}/v1"))
        finally:
            server.shutdown()
    return _branches(records)


def fine_tuned(name, demonstrations, *, epochs, episodes_per_step):
    """The folder of a whole model that was fine-tuned on `demonstrations()`. It is made once, and all runs share it."""
    folder = Path("build", name).resolve()
    if folder.exists():
        return str(folder)
    passes = ["--epochs", str(epochs), "--episodes-per-step", str(episodes_per_step)]
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o755)  # for root, Postgres runs as another user
        Path(home, "demonstrations.json").write_text(json.dumps(demonstrations()))
        for arguments in (
            ["import", "demonstrations.json"],
            ["sft", "--held-out", "0", "--learning-rate", "1e-3", *passes],
            ["export", "weights", "--merge", "--dtype", "float32", "--version", "1", "--to", folder],
        ):
            subprocess.run([*FORGEWAY, *arguments], cwd=home, check=True)
    return str(folder)


def _branches(records):
    """Keeps the records that no later one continues. A reply that an earlier branch has is only context in the next."""
    branches, learned = [], 0
    for record, following in zip(records, [*records[1:], {"messages": []}], strict=True):
        messages = record["messages"]
        if following["messages"][: len(messages)] != messages:
            context = [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages[:learned]]
            branches.append(record | {"messages": context + messages[learned:]})
            learned = len(following["messages"]) - 1
    return branches


def _estimated_tokens(record):
    texts = [tool["function"].get("description", "") for tool in record["tools"]]
    for message in record["messages"]:
        texts += [message["content"] or "", *(json.dumps(call["function"]) for call in message.get("tool_calls", ()))]
    return round(sum(map(len, texts)) / CHARACTERS_PER_TOKEN + TOKENS_PER_MESSAGE * len(record["messages"]))
