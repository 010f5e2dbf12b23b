"""What a long history costs the gateway, and how long a large request stalls the other calls.

    python -m benchmarks.histories [growth] [stalls]

`growth` runs an episode of 2,000 calls, whose every turn is a tool call and a result of 60 words.
`stalls` sends one large request at a time, while another client makes small calls without a pause.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import msgspec
import orjson
from aiohttp import web

from tests.support.scripted_engine import ScriptedEngine

from .served import Served, served

EARLY, LATE, WINDOW = 100, 2000, 200
"""The cost of a call is the mean of the `WINDOW` calls around it."""
CALL = '<tool_call>{"name": "look", "arguments": {"path": "src/main.py"}}</tool_call>'
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
LONG_REPLY_TAG = 77_777
"""As `max_tokens`, it asks the engine for a tool call with long arguments."""


class _Asked(msgspec.Struct):
    prompt: msgspec.Raw
    max_tokens: int
    user: str | None = None


class QuickEngine(ScriptedEngine):
    """It sends the prompt back as vLLM does, but without reading it, so that it stalls no call itself."""

    def __init__(self) -> None:
        super().__init__(max_model_len=1 << 19)
        self._short, self._long = self._answer_for(CALL), self._answer_for(CALL.replace("src/main.py", text(60_000)))

    def _answer_for(self, reply: str) -> dict[str, Any]:
        ids = [*self.encode(reply), self.eos]
        return {"token_ids": ids, "logprobs": {"token_logprobs": [-0.5] * len(ids)}, "finish_reason": "stop"}

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        asked = request.path == "/v1/completions" and msgspec.json.decode(await request.read(), type=_Asked)
        if not asked or asked.user == "forgeway-probe":
            return await super()._handle(request)
        choice = self._long if asked.max_tokens == LONG_REPLY_TAG else self._short
        answer = msgspec.json.encode({"choices": [choice | {"prompt_token_ids": asked.prompt}]})
        return web.Response(body=answer, content_type="application/json")


def text(words: int, seed: int = 0) -> str:
    vocabulary = ("the", "flight", "leaves", "at", "nine", "and", "lands", "before", "noon")
    return f"{seed} " + " ".join(vocabulary[at * at % 9] for at in range(words))


def next_turn(path: str, answer: dict[str, Any], result: str) -> list[dict[str, Any]]:
    if path == "responses":
        call_id = answer["output"][0]["call_id"]
        return [*answer["output"], {"type": "function_call_output", "call_id": call_id, "output": result}]
    if path == "messages":
        block = {"type": "tool_result", "tool_use_id": answer["content"][0]["id"], "content": result}
        return [{"role": "assistant", "content": answer["content"]}, {"role": "user", "content": [block]}]
    message = answer["choices"][0]["message"]
    return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]


def growth(stack: Served, base: str, path: str) -> None:
    field, tool = {
        "chat/completions": ("messages", {"type": "function", "function": {"name": "look", "parameters": SCHEMA}}),
        "responses": ("input", {"type": "function", "name": "look", "parameters": SCHEMA}),
        "messages": ("messages", {"name": "look", "input_schema": SCHEMA}),
    }[path]
    items, cpu = [orjson.dumps({"role": "user", "content": f"Look around {base} {path}."})], {}
    for number in range(LATE + WINDOW // 2 + 1):
        if abs(number - EARLY) == WINDOW // 2 or abs(number - LATE) == WINDOW // 2:
            cpu[number] = sum(stack.cpu())
        body = orjson.dumps({"model": "policy", field: orjson.Fragment(b"[%b]" % b",".join(items)), "tools": [tool]})
        answer = stack.gateway.http.post(f"{base}/{path}", content=body).raise_for_status().json()
        items += map(orjson.dumps, next_turn(path, answer, text(60, number)))
    early, late = (1000 * (cpu[at + WINDOW // 2] - cpu[at - WINDOW // 2]) / WINDOW for at in (EARLY, LATE))
    [last] = stack.gateway.sql("SELECT prompt_tokens, num_messages FROM _calls ORDER BY created_at DESC LIMIT 1")
    size = f"{len(body) / 1e6:.1f} MB, {last['num_messages']:,} messages, {last['prompt_tokens']:,} tokens"
    print(f"| {base}/{path} | {early:.1f} ms | {late:.1f} ms | {late / early:.1f} | {size} |")


def large_requests() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """All go to one episode, so each but the first starts a new branch."""

    def after(reply: dict[str, Any]) -> dict[str, Any]:
        return {"messages": [user("Go"), {"role": "assistant", **reply}, user("Go on")]}

    def user(content: str) -> dict[str, str]:
        return {"role": "user", "content": content}

    chat = "chat/completions"
    call = {"id": "1", "function": {"name": "look", "arguments": orjson.dumps({"path": text(200_000)}).decode()}}
    properties = {f"field_{at}": {"type": "string", "description": text(12, at)} for at in range(20)}
    functions = [
        {"name": f"tool_{at}", "parameters": {"type": "object", "properties": properties}} for at in range(200)
    ]
    many = [{"role": ("assistant", "user")[at % 2], "content": text(8, at)} for at in range(1, 20_000)]
    look = {"function": {"name": "look", "parameters": SCHEMA}}
    yield "1 MB of a user's text", chat, {"messages": [user(text(200_000))]}
    yield "1 MB of tool arguments", chat, after({"tool_calls": [call]})
    yield "1 MB of reasoning", chat, after({"content": "Done", "reasoning_content": text(200_000)})
    yield "200 tools", chat, {"messages": [user("Go")], "tools": [{"function": one} for one in functions]}
    yield "20,000 messages", chat, {"messages": many}
    yield "the same with an edit in the middle", chat, {"messages": [*many[:9998], user("No"), *many[9999:]]}
    yield "a reply of 60,000 tokens", chat, {"messages": [user("Write")], "tools": [look], "max_tokens": LONG_REPLY_TAG}
    yield "21 MB of digits to count_tokens", "messages/count_tokens", {"messages": [user("7" * 21_000_000)]}


def stalls(stack: Served) -> None:
    def small_call() -> float:
        body, start = {"model": "policy", "messages": [{"role": "user", "content": "Hi"}]}, time.monotonic()
        stack.gateway.http.post("/v1/chat/completions", json=body).raise_for_status()
        return 1000 * (time.monotonic() - start)

    usual = statistics.median(small_call() for _ in range(100))
    print(f"| Request | Status | Takes | Longest stall of a small call, which usually takes {usual:.0f} ms |")
    with ThreadPoolExecutor(1) as thread, httpx.Client(base_url=stack.gateway.url, timeout=120) as http:
        for name, path, fields in large_requests():
            body, start = orjson.dumps({"model": "policy", **fields}), time.monotonic()
            answer, longest = thread.submit(http.post, f"/e/large/v1/{path}", content=body), usual
            while not answer.done():
                longest = max(longest, small_call())
            seconds = time.monotonic() - start
            print(f"| {name} | {answer.result().status_code} | {seconds:.1f} s | {longest - usual:.0f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["growth", "stalls"])
    parts = parser.parse_args().parts
    with QuickEngine() as engine, served(engine) as stack:
        if "stalls" in parts:
            stalls(stack)
        if "growth" in parts:
            print(f"| Route | Call {EARLY} | Call {LATE:,} | Ratio | The last request |")
            for base, path in (("/e/a/v1", "chat/completions"), ("/e/b/v1", "messages"), ("/v1", "responses")):
                growth(stack, base, path)


if __name__ == "__main__":
    main()
