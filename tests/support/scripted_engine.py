"""An HTTP server that behaves like vLLM, except that a test decides what the model says.

Weights are a name: logprobs are a hash of that name and the ids. `save_scripted_version` writes such weights. A folder
from a real trainer works too: its probe is then answered by the real model, which should be tiny.

As in vLLM 0.32, one core samples, loads weights and answers the routes about them, and it does one thing at a time.
`/health`, `/v1/models` and `/metrics` answer without it. A paused core queues new requests, and under `mode=keep`
it holds the running ones, which then go on with the weights that it has by then.
"""

import asyncio
import base64
import io
import json
import math
import threading
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import orjson
from aiohttp import web
from tokenizers import Tokenizer

from forgeway.types import Probe

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = "base"
GENERATE = "/inference/v1/generate"
PROBE_IDS = list(range(100, 132))


@dataclass(kw_only=True)
class Scripted:
    """`text` gets an end-of-turn token, `ids` do not."""

    text: str = "ok"
    ids: list[int] | None = None
    delay: float = 0.0
    token_delay: float = 0.0
    status: int = 200
    may_end: Callable[[], bool] | None = None
    """The reply's second half waits until this is true. It needs a `token_delay` unless it is streamed."""
    cut_after: int | None = None
    """Drop the connection after this many tokens."""
    finish_reason: str | None = None
    logprobs: list[float | None] | None = None


def scripted_logprobs(prompt, completion, weights=BASE):
    """What the engine reports for `completion`. Each value is exact in a Postgres `real`."""
    seed = zlib.crc32(weights.encode())
    pairs = zip([prompt[-1], *completion], completion, strict=False)
    return [-(hash((seed, before, token)) % 255 + 1) / 64 for before, token in pairs]


def scripted_routes(ids):
    """For a mixture of 2 layers and 300 experts, 2 for each token. They tell each token's id and position."""
    routes = [[[token % 299, 299], [position % 299, 299]] for position, token in enumerate(ids)]
    return np.array(routes, np.uint16).reshape(-1, 2, 2)


def scripted_logprobs_of(spans, prompt, completion):
    """The same, if each (version, start, end) was sampled by the weights of `tests.support.fleet.commit_version`."""
    return [
        logprob
        for version, start, end in spans
        for logprob in scripted_logprobs(prompt, completion, f"v{version}" if version else BASE)[start:end]
    ]


def save_scripted_version(folder, weights=None):
    """Write a version's folder (LoRA or full: the engine takes it as either) and return its probe."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    weights = weights or str(folder)
    (folder / "scripted").write_text(weights)
    first, rest = PROBE_IDS[:1], PROBE_IDS[1:]
    return Probe(
        ids=PROBE_IDS, logprobs=scripted_logprobs(first, rest, weights), base_logprobs=scripted_logprobs(first, rest)
    )


class ScriptedEngine:
    """`faults` is a set that may change at any time:

    bare: only /health, /v1/models and /v1/completions, and every probe gets 500.  down: everything gets 500.
    raw_logprobs.  no_lora: runtime loading is off.  blind: it does not see the weights folder.
    inert: new weights load and change nothing.  leaky_cache: the cache ignores salts and adapters.
    cut_probe: the next probe's connection breaks.  other_tokenizer.
    bad_speculation: every second sampled token has a wrong logprob.  hung: the core stands still.
    no_metrics.  no_cache: prefix caching is off.  built_in: it says that it is the built-in engine.
    no_generate: it was started without --enable-scale-out.
    routes: it was started with --enable-return-routed-experts.  short_routes: those of calls lack a token.

    `block` is the size of its cache's blocks. `slots` is how many requests run at once; the others, probes too, queue.
    """

    def __init__(
        self, model=SMOLLM2, max_model_len=8192, *, faults=(), port=0, shared_cache=None, block=16, slots=None
    ):
        self.model = str(model)
        self.max_model_len = max_model_len
        self.faults = set(faults)
        self.port = port
        self.tokenizer, self.eos = _tokenizer(self.model)
        self.script = lambda body: "ok"
        self.requests = []
        """The bodies of real calls, in order. Each gains `path`, and `weights`: the name of what began to serve it.

        Those of the generate route are flattened into the shape of a completion's.
        """
        self.probes = []
        self.log = []
        """(path, body) of every other POST."""
        self.running = 0
        self.aborted = 0
        """Calls whose client left before their end."""
        self.may_load = True
        """While it is False, a load of weights or of an adapter keeps the core busy."""
        self.may_score = True
        """While it is False, the probes that verify weights wait, and everything else runs."""
        self._block = block
        self._slots = asyncio.Semaphore(slots) if slots else nullcontext()
        self._shared_cache = shared_cache
        self._replies = deque()
        self._forget()

    def say(self, *replies):
        self._replies.extend(replies)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self):
        """Listen, on the same port as before, with nothing loaded."""
        self._forget()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()

    def stop(self):
        """Die: open connections break."""
        asyncio.run_coroutine_threadsafe(self._die(), self._loop).result()

    def _forget(self):
        self.weights = BASE
        self.draft = None
        self.adapters = {}
        self.paused = False
        self.loading = False
        self._pause_mode = None
        self._aborts = 0
        self._sampled = 0
        self._label = "default"
        self._cache = set() if self._shared_cache is None else self._shared_cache
        self._runner = None

    async def _listen(self):
        app = web.Application(client_max_size=1 << 28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def _die(self):
        if runner := self._runner:
            self._runner = None
            for connection in runner.server.connections:
                connection.force_close()
            await runner.cleanup()

    async def _handle(self, request):
        path, body = request.path, orjson.loads(await request.read() or b"{}")
        if "down" in self.faults:
            return _error(500, "EngineCore encountered an issue")
        if path == "/health":
            return web.Response()
        if path == "/v1/models":
            cards = [{"id": self.model, "root": self.model, "parent": None, "max_model_len": self.max_model_len}]
            return _json({"data": cards + [{"id": name, "parent": self.model} for name in self.adapters]})
        if path == "/v1/completions":
            return await self._complete(request, body)
        if path == GENERATE and "no_generate" in self.faults:
            return _error(403, "Scale-out endpoints are disabled.")
        if path == GENERATE and "bare" not in self.faults:
            sampling = body.pop("sampling_params")
            return await self._complete(request, body | sampling | {"prompt": body["token_ids"]})
        if "bare" in self.faults or ("no_lora" in self.faults and path.endswith("_lora_adapter")):
            return web.json_response({"detail": "Not Found"}, status=404)
        if request.method == "POST":
            self.log.append((path, body))
        if path == "/version":
            return _json({"version": "forgeway-0" if "built_in" in self.faults else "0.32.0"})
        if path == "/metrics":
            values = {"num_requests_running": self.running, "generation_tokens_total": self._sampled}
            lines = [f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items()]
            return web.Response(text="" if "no_metrics" in self.faults else "".join(lines))
        await self._core()
        # The core finishes what it has begun, even if the client leaves.
        return await asyncio.shield(self._manage(path, body, request.query))

    async def _core(self):
        while self.loading or "hung" in self.faults:
            await asyncio.sleep(0.01)

    async def _step(self, seconds):
        """Sample one token. Returns False if the request was aborted instead."""
        if seconds:
            await asyncio.sleep(seconds)
        await self._core()
        while self._pause_mode == "keep":
            await asyncio.sleep(0.01)
        if self._pause_mode == "abort":
            return False
        if self.weights is None:
            self.faults.add("down")
        self._sampled += 1
        return True

    async def _manage(self, path, body, query):
        if path in ("/v1/load_lora_adapter", "/collective_rpc"):
            while not self.may_load and self._runner:
                self.loading = True
                await asyncio.sleep(0.01)
            self.loading = False
        match path:
            case "/weight_info":
                return _json({"weight_version": self._label})
            case "/is_paused":
                return _json({"is_paused": self.paused})
            case "/update_weight_version":
                self._label = body["new_version"]
            case "/pause":
                self.paused, self._pause_mode = True, query.get("mode", "abort")
                self._aborts += self._pause_mode == "abort"
                while self._pause_mode in ("abort", "wait") and self.running:
                    await asyncio.sleep(0.01)
                if query.get("clear_cache") != "false":
                    self._cache.clear()
            case "/resume":
                self.paused, self._pause_mode = False, None
            case "/v1/load_lora_adapter":
                if body["lora_name"] in self.adapters:
                    return _error(400, f"The lora adapter '{body['lora_name']}' has already been loaded.")
                if (weights := self._read(body["lora_path"], BASE)) is None:
                    return _error(404, f"No adapter found for {body['lora_path']}")
                self.adapters[body["lora_name"]] = weights
            case "/v1/unload_lora_adapter":
                if self.adapters.pop(body["lora_name"], None) is None:
                    return _error(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
            case "/collective_rpc" if body["method"] == "reload_draft_weights":
                self.draft = body["kwargs"]["weights_path"]
            case "/collective_rpc":
                # As in vLLM, a failed reload leaves no weights, and the next request is then fatal.
                self.weights = self._read(body["kwargs"]["weights_path"], self.weights)
                if self.weights is None:
                    return _error(500, "Cannot find any model weights")
            case _:
                return web.json_response({"detail": "Not Found"}, status=404)
        return _json({"success": True})

    def _read(self, folder, unchanged):
        if folder == self.model:
            return BASE
        if "blind" in self.faults or not Path(folder).is_dir():
            return None
        if "inert" in self.faults:
            return unchanged
        if Path(folder).name.startswith("doctor-"):
            return "canary"
        scripted = Path(folder, "scripted")
        return scripted.read_text() if scripted.exists() else Path(folder)

    async def _complete(self, request, body):
        async with self._slots:
            aborts = self._aborts
            while self.paused:
                if self._aborts != aborts:
                    return _error(503, "The request was aborted while it waited.")
                await asyncio.sleep(0.01)
            return await self._run(request, body)

    async def _run(self, request, body):
        prompt, is_probe = body["prompt"], body.get("user") == "forgeway-probe"
        if isinstance(prompt, str):
            prompt = body["prompt"] = self.encode(prompt)[:: -1 if "other_tokenizer" in self.faults else 1]
        if self.weights is None:
            self.faults.add("down")
            return _error(500, "EngineCore encountered an issue")
        weights = self.weights if body.get("model", self.model) == self.model else self.adapters.get(body["model"])
        if weights is None:
            return _error(404, f"The model `{body['model']}` does not exist.")
        if len(prompt) >= self.max_model_len:
            return _error(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        if len(body.get("stop") or ()) > 4:
            return _error(400, "stop: List should have at most 4 items")
        if is_probe:
            self.probes.append(body)
            while "prompt_logprobs" in body and not self.may_score:
                await asyncio.sleep(0.01)
            if "bare" in self.faults:
                return _error(500, "no probes here")
            if "cut_probe" in self.faults:
                self.faults.remove("cut_probe")
                return await self._answer(request, body, weights, Scripted(cut_after=0))
            return await self._answer(request, body, weights, Scripted(ids=PROBE_IDS))
        if (body.get("kv_transfer_params") or {}).get("do_remote_decode"):
            self.log.append(("prefill", body))
            return await self._answer(request, body, weights, Scripted(ids=PROBE_IDS))
        body["weights"], body["path"] = str(weights), request.path
        self.requests.append(body)
        reply = self._replies.popleft() if self._replies else self.script(body)
        if not isinstance(reply, Scripted):
            reply = Scripted(text=reply) if isinstance(reply, str) else Scripted(ids=list(reply))
        self.running += 1
        try:
            return await self._answer(request, body, weights, reply)
        except (asyncio.CancelledError, ConnectionError):
            self.aborted += 1
            raise asyncio.CancelledError from None
        finally:
            self.running -= 1

    async def _answer(self, request, body, weights, reply):
        if reply.delay:
            await asyncio.sleep(reply.delay)
        await self._core()
        if reply.status != 200:
            return _error(reply.status, "scripted failure")
        prompt = body["prompt"]
        ids, text, finish_reason = self._sample(body, reply)
        logprobs = scripted_logprobs(prompt, ids, str(weights)) if reply.logprobs is None else reply.logprobs
        if "bad_speculation" in self.faults:
            logprobs = [logprob - 9 * (at % 2) for at, logprob in enumerate(logprobs)]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        usage["prompt_tokens_details"] = {"cached_tokens": self._cached(body)}
        spans = []

        async def step(start, end):
            """Sample these tokens, with the full weights that the engine has by then."""
            nonlocal weights
            while reply.may_end and start >= len(ids) // 2 and not reply.may_end() and self._pause_mode != "abort":
                await asyncio.sleep(0.01)
            if not await self._step(reply.token_delay):
                return False
            if body.get("model", self.model) == self.model and self.weights != weights:
                weights = self.weights
                logprobs[start:] = scripted_logprobs(prompt, ids, str(weights))[start:]
            if not spans or spans[-1]["version"] != self._label:
                spans.append({"version": self._label, "start": start})
            spans[-1]["end"] = min(end, len(ids))
            return True

        def choice_of(start, end, ending):
            choice = _choice(ids[start:end], logprobs[start:end], ending)
            if body.get("logprobs"):
                choice["logprobs"]["top_logprobs"] = self._top_logprobs(body, choice["token_ids"])
            if ending and "routes" in self.faults:
                choice["routed_experts"] = self._routed_experts(body, ids)
            return _as_generated(choice, spans if ending else None) if request.path == GENERATE else choice

        if body.get("stream"):
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            for at, token in enumerate(ids or [None]):
                if not await step(at, at + 1):
                    await response.write(_event({"choices": [choice_of(at, at, "abort")]}))
                    return response
                if at == reply.cut_after:
                    request.transport.close()
                    return response
                last = at >= len(ids) - 1
                choice = choice_of(at, at + 1, finish_reason if last else None)
                if request.path != GENERATE:
                    choice["text"] = "" if token is None else self.tokenizer.decode([token])
                    choice["prompt_token_ids"] = None if at else prompt
                await response.write(_event({"choices": [choice]}))
            if (body.get("stream_options") or {}).get("include_usage"):
                await response.write(_event({"choices": [], "usage": usage}))
            await response.write(b"data: [DONE]\n\n")
            return response
        for at in range(len(ids[: reply.cut_after]) if reply.token_delay else 1):
            if not await step(at, at + 1 if reply.token_delay else len(ids)):
                return _json({"choices": [choice_of(0, at, "abort")]})
        if reply.cut_after is not None:
            request.transport.close()
            return web.Response()
        choice = choice_of(0, None, finish_reason)
        if request.path != GENERATE:
            choice |= {"text": text, "prompt_token_ids": prompt}
        if body.get("prompt_logprobs") is not None:
            scores = await asyncio.to_thread(self._score, prompt, weights)
            pairs = zip(prompt[1:], scores, strict=True)
            choice["prompt_logprobs"] = [None, *({str(token): {"logprob": score}} for token, score in pairs)]
        handover = (body.get("kv_transfer_params") or {}).get("do_remote_decode")
        transfer = {"do_remote_prefill": True, "remote_port": self.port} if handover else None
        return _json({"choices": [choice], "usage": usage, "kv_transfer_params": transfer})

    def _routed_experts(self, body, ids):
        start = body.get("routed_experts_prompt_start", 0) + ("short_routes" in self.faults and "path" in body)
        np.save(file := io.BytesIO(), scripted_routes([*body["prompt"], *ids][:-1])[start:])
        return base64.b64encode(file.getvalue()).decode()

    def _top_logprobs(self, body, ids):
        margin = 1 if "raw_logprobs" in self.faults else 1 / body["temperature"]
        best = -math.log1p(math.exp(-margin))
        return [{"token_id:2": best - margin, "token_id:1": best} for _ in ids]

    def _sample(self, body, reply):
        wanted = [*self.encode(reply.text), self.eos] if reply.ids is None else reply.ids
        room = min(body.get("max_tokens") or 16, self.max_model_len - len(body["prompt"]))
        stop_ids, stops = {self.eos, *(body.get("stop_token_ids") or ())}, body.get("stop") or ()
        ids, ending = wanted[:room], "length" if len(wanted) > room else "stop"
        for end, token in enumerate(ids, 1):
            if token in stop_ids:
                return ids[:end], self.tokenizer.decode(ids[: end - 1], False), reply.finish_reason or "stop"
            text = self.tokenizer.decode(ids[:end], False) if stops else ""
            if found := [text.index(stop) for stop in stops if stop in text]:
                return ids[:end], text[: min(found)], reply.finish_reason or "stop"
        return ids, self.tokenizer.decode(ids, False), reply.finish_reason or ending

    def _cached(self, body):
        prompt, cached = body["prompt"], 0
        key = None if "leaky_cache" in self.faults else (body.get("model"), body.get("cache_salt"))
        for end in range(self._block, 0 if "no_cache" in self.faults else len(prompt), self._block):
            key = hash((key, *prompt[end - self._block : end]))
            cached = end if key in self._cache else cached
            self._cache.add(key)
        return cached

    def _score(self, ids, weights):
        if isinstance(weights, str):
            return scripted_logprobs(ids[:1], ids[1:], weights)
        import torch
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        is_adapter = (weights / "adapter_config.json").exists()
        model = AutoModelForCausalLM.from_pretrained(self.model if is_adapter else weights, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, weights) if is_adapter else model
        with torch.no_grad():
            logprobs = model.eval()(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        return logprobs[range(len(ids) - 1), ids[1:]].tolist()


@cache
def _tokenizer(model):
    def file(name):
        if Path(model).is_dir():
            return str(Path(model, name))
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        return try_to_load_from_cache(model, name) or hf_hub_download(model, name)

    tokenizer = Tokenizer.from_file(file("tokenizer.json"))
    eos = json.loads(Path(file("tokenizer_config.json")).read_text())["eos_token"]
    return tokenizer, tokenizer.token_to_id(eos if isinstance(eos, str) else eos["content"])


def _choice(ids, logprobs, finish_reason):
    return {"index": 0, "token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": finish_reason}


def _as_generated(choice, spans):
    """A completion's choice in the shape of the generate route."""
    content, tops = [], choice["logprobs"].get("top_logprobs")
    for at, (token, logprob) in enumerate(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=False)):
        top = {int(name.removeprefix("token_id:")): value for name, value in tops[at].items()} if tops else {}
        candidates = [
            {"token_id": one, "logprob": value, "rank": 1} for one, value in (top or {token: logprob}).items()
        ]
        content.append({"token_id": token, "logprob": logprob, "rank": 1, "top_logprobs": candidates})
    return choice | {"logprobs": {"content": content}, "weight_versions": spans}


def _json(body, status=200):
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def _error(status, message):
    return _json({"error": {"message": message, "code": status}}, status)


def _event(body):
    return b"data: " + orjson.dumps(body) + b"\n\n"
