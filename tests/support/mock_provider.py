"""A model provider on loopback that speaks the three protocols, and that fails, cuts its streams and hangs on request.

Its replies are written out here, and share no code with the gateway's own writers.
"""

import json
import select
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

SIGNATURE = "the-providers-signature"
USAGE = (11, 7)


@dataclass
class Says:
    text: str = "Hello there."
    reasoning: str = ""
    calls: tuple = ()
    """The name and the arguments of each."""
    cut_off: bool = False
    then: str | None = None
    """What happens after the first text, or in place of an unstreamed reply: `cut`, `end`, `hang` or `error`.

    With `silence`, not even the headers are sent.
    """


@dataclass
class Answers:
    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


@dataclass
class Received:
    path: str
    headers: dict
    body: dict


class MockProvider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.received = []
        self.script = deque()
        self.numbers = count(1)
        self.hanging, self.abandoned = threading.Event(), threading.Event()

    def say(self, *replies):
        """Each is a text, a `Says`, an `Answers`, or a function from the request's body to a `Says`."""
        self.script.extend(Says(reply) if isinstance(reply, str) else reply for reply in replies)

    def reset(self):
        for state in (self.received, self.script, self.hanging, self.abandoned):
            state.clear()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.received.append(Received(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        says = self.server.script.popleft() if self.server.script else Says()
        if callable(says):
            says = says(body)
        if isinstance(says, Answers):
            self._send(says)
            return
        write = {"completions": _chat, "messages": _messages, "responses": _responses}[self.path.split("/")[-1]]
        whole, events = write(says, f"providers{next(self.server.numbers)}")
        if says.then == "silence":
            self._hang(b"")
        elif body.get("stream"):
            self._stream(events, says)
        elif says.then == "hang":
            self._hang(b"")
        elif says.then == "cut":
            self.close_connection = True
        else:
            self._send(Answers(200, {None: whole, "end": {}, "error": _ERROR}[says.then]))

    def _send(self, answer):
        content = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        self._start(
            answer.status, {"content-type": "application/json", "content-length": len(content)} | answer.headers
        )
        self.wfile.write(content)

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stream(self, events, says):
        self._start(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in events:
            self.wfile.write(_chunk(_event(event)))
            if says.then and says.text[:2] in json.dumps(event):
                break
        if says.then == "hang":
            self._hang(_chunk(b': still here\n\nevent: ping\ndata: {"type": "ping"}\n\n'))
        elif says.then == "cut":
            self.close_connection = True
        else:
            self.wfile.write((_chunk(_event(_ERROR)) if says.then == "error" else b"") + _chunk(b""))

    def _hang(self, keep_alive):
        """Until the gateway closes the connection."""
        self.server.hanging.set()
        self.close_connection = True
        while not select.select([self.connection], [], [], 0.03)[0]:
            self.wfile.write(keep_alive)
        self.server.abandoned.set()


_ERROR = {"type": "error", "error": {"type": "api_error", "message": "the provider is on fire"}}


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\r\n\r\n".encode()
    name = f"event: {event['type']}\r\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\r\n\r\n".encode()


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _calls(says, reply_id):
    return [(f"{reply_id}tool{at}", name, json.dumps(arguments)) for at, (name, arguments) in enumerate(says.calls)]


def _chat(says, reply_id):
    calls = _calls(says, reply_id)
    finish = "length" if says.cut_off else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": USAGE[0], "completion_tokens": USAGE[1], "total_tokens": sum(USAGE)}
    envelope = {"id": reply_id, "created": 1, "model": "theirs"}
    message = {"role": "assistant", "content": says.text or None, "reasoning_content": says.reasoning}
    deltas = [{"role": "assistant"}]
    deltas += [{"reasoning_content": half} for half in _halves(says.reasoning)]
    deltas += [{"content": half} for half in _halves(says.text)]
    for at, (call_id, name, arguments) in enumerate(calls):
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)
        deltas.append({"tool_calls": [call | {"index": at, "function": {"name": name, "arguments": ""}}]})
        deltas += [{"tool_calls": [{"index": at, "function": {"arguments": half}}]} for half in _halves(arguments)]
    choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": finish}])
    chunk = envelope | {"object": "chat.completion.chunk"}
    events = [*(chunk | {"choices": one} for one in choices), chunk | {"choices": [], "usage": usage}, "[DONE]"]
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return envelope | {"object": "chat.completion", "choices": [choice], "usage": usage}, events


def _messages(says, reply_id):
    blocks = []  # each whole, as it starts, and its deltas
    if says.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(says.reasoning)]
        block = {"type": "thinking", "thinking": says.reasoning, "signature": SIGNATURE}
        signed = {"type": "signature_delta", "signature": SIGNATURE}
        blocks.append((block, block | {"thinking": "", "signature": ""}, [*deltas, signed]))
    if says.text:
        deltas = [{"type": "text_delta", "text": half} for half in _halves(says.text)]
        blocks.append(({"type": "text", "text": says.text}, {"type": "text", "text": ""}, deltas))
    for call_id, name, arguments in _calls(says, reply_id):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(arguments)]
        blocks.append((block, block | {"input": {}}, deltas))
    stop = {"stop_reason": "max_tokens" if says.cut_off else "tool_use" if says.calls else "end_turn"}
    empty = {"id": reply_id, "type": "message", "role": "assistant", "model": "theirs", "content": []}
    events = [{"type": "message_start", "message": empty | {"usage": {"input_tokens": USAGE[0], "output_tokens": 1}}}]
    for index, (_, start, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": USAGE[1]}}, {"type": "message_stop"}]
    usage = {"input_tokens": USAGE[0], "output_tokens": USAGE[1]}
    return empty | stop | {"content": [block for block, _, _ in blocks], "usage": usage}, events


def _responses(says, reply_id):
    empty = {"id": reply_id, "object": "response", "created_at": 1, "model": "theirs", "status": "in_progress"}
    empty |= {"error": None, "output": [], "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    items, events = [], [{"type": "response.created", "response": empty}]
    if says.reasoning:
        content = [{"type": "reasoning_text", "text": says.reasoning}]
        items.append(
            {"type": "reasoning", "id": "rs", "summary": [], "content": content, "encrypted_content": SIGNATURE}
        )
    part = {"type": "output_text", "text": says.text, "annotations": []}
    if says.text:
        items.append({"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": [part]})
    for call_id, name, arguments in _calls(says, reply_id):
        items.append({"type": "function_call", "id": "fc", "call_id": call_id, "name": name, "arguments": arguments})
    for index, item in enumerate(items):
        started = item | {"content": []} if item["type"] == "message" else item
        events.append({"type": "response.output_item.added", "output_index": index, "item": started})
        if item["type"] == "message":
            place = {"item_id": "msg", "output_index": index, "content_index": 0}
            events.append({"type": "response.content_part.added", "part": part | {"text": ""}, **place})
            for half in _halves(says.text):
                events.append({"type": "response.output_text.delta", "delta": half, "logprobs": [], **place})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    usage = {"input_tokens": USAGE[0], "output_tokens": USAGE[1], "total_tokens": sum(USAGE)}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    whole = empty | {"status": "incomplete" if says.cut_off else "completed", "output": items, "usage": usage}
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]
