"""The engine's loop: all running requests take one step together, and new ones join at the next step.

transformers has continuous batching of its own, which (in 5.27) cannot serve a policy in training: a request cannot
name an adapter, a cache salt, a seed or penalties, so one prefix cache would mix up versions. We keep its models and
plug in only the attention (`attention.py`), the prefix cache (`cache.py`) and the scheduling (`runners.py`).

Only one worker thread uses the model and its cache. Everything else belongs to the event loop.
"""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from forgeway.errors import ForgewayError
from forgeway.hub import load_tokenizer

from .grammar import Grammar
from .lora import Adapter, read_adapter
from .request import Completion, Output, Request, TokenLogprob
from .runners import Runner, choose_runner
from .sampling import accept, sample
from .text import Detokenizer
from .weights import load_model

log = logging.getLogger(__name__)

MAX_RUNNING = 128
_CONTEXT_IF_UNSTATED = 8192

PauseMode = Literal["abort", "wait", "keep"]
T = TypeVar("T")


class NotFound(ForgewayError):
    pass


class Engine:
    def __init__(self, name: str) -> None:
        self.name = name
        self._worker = ThreadPoolExecutor(1, "model")
        self.runner = _load(name)
        self.tokenizer = load_tokenizer(name)
        self.max_model_len = min(_context(self.runner.model.config), self.runner.capacity)
        self._vocabulary: int = self.runner.model.config.get_text_config().vocab_size
        ends = getattr(self.runner.model.generation_config, "eos_token_id", None)
        self._eos = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self.adapters: dict[str, Adapter] = {}
        self.requests: list[Request] = []
        self.counts: Counter[str] = Counter()
        self.weight_label = "default"
        self._paused: PauseMode | None = None
        self._stepping = False
        self._changed = asyncio.Event()

    async def run(self) -> None:
        while True:
            await self._until(lambda: bool(self.requests) and self._paused != "keep")
            running = sorted(self.requests, key=lambda request: request.params.priority)[:MAX_RUNNING]
            self._stepping = True
            for request, output in await self._in_worker(self.step, running):
                self._deliver(request, output)
            self._stepping = False
            self._notify()

    def prepare(self, params: Completion) -> Request:
        """Validate a request. It keeps its adapter until it ends, even if the adapter is unloaded."""
        adapter = self.adapters.get(params.model or "")
        if adapter is None and params.model not in (None, self.name):
            raise NotFound(f"The model `{params.model}` does not exist.")
        prompt = self.tokenizer.encode(params.prompt) if isinstance(params.prompt, str) else params.prompt
        if not prompt:
            raise ForgewayError("The prompt cannot be empty.")
        if len(prompt) >= self.max_model_len:
            raise ForgewayError(
                f"This model's maximum context length is {self.max_model_len} tokens. However, your prompt contains "
                f"{len(prompt)} input tokens, which leaves no room for a reply. Please shorten the prompt."
            )
        if params.routed_experts_prompt_start > len(prompt):
            raise ForgewayError(f"routed_experts_prompt_start is past the prompt, which has {len(prompt)} tokens.")
        for token in prompt:
            if not 0 <= token < self._vocabulary:
                raise ForgewayError(f"Token id {token} is out of vocabulary.")
        namespace: Hashable = (adapter and adapter.serial, params.cache_salt)
        if params.prompt_logprobs is not None:
            namespace = object()  # bypass the prefix cache: scoring needs every position's logits, which it lacks
        decode = partial(self.tokenizer.decode, skip_special_tokens=True)
        return Request(
            params,
            adapter,
            tokens=list(prompt),
            prompt_length=len(prompt),
            max_length=min(len(prompt) + (params.max_tokens or self.max_model_len), self.max_model_len),
            namespace=namespace,
            detokenizer=Detokenizer(decode, prompt, stops=params.stop),
            rng=random.Random(params.seed),
            grammar=Grammar(self._grammar_tokenizer, params.structured_outputs) if params.structured_outputs else None,
        )

    async def generate(self, request: Request) -> AsyncGenerator[Output]:
        """Closing the generator early aborts the request."""
        await self._until(lambda: self._paused in (None, "keep"))
        self.requests.append(request)
        self._notify()
        try:
            while not (request.finished and request.outputs.empty()):
                yield await request.outputs.get()
        finally:
            self._deliver(request, Output(finish_reason="abort"))

    async def load_adapter(self, name: str, path: Path) -> None:
        if not path.is_dir():
            raise NotFound(f"No adapter found for {path}; the engine must see the trainer's weights folder.")
        adapter = await asyncio.to_thread(read_adapter, path, self.runner.model)
        if name in self.adapters or name == self.name:
            raise ForgewayError(f"The lora adapter '{name}' has already been loaded.")
        self.adapters[name] = adapter

    def unload_adapter(self, name: str) -> None:
        if self.adapters.pop(name, None) is None:
            raise NotFound(f"The lora adapter '{name}' cannot be found.")

    async def reload_weights(self, path: Path) -> None:
        """A checkpoint that cannot be served leaves the old weights in place.

        A good one empties the cache, so running requests recompute their keys and values under the new weights.
        """
        if not path.is_dir():
            raise ForgewayError(f"there is no folder {path}; the engine must see the trainer's weights folder")
        runner = await self._in_worker(_load, str(path))
        if _shapes(runner) != _shapes(self.runner):
            raise ForgewayError(f"the weights in {path} are of another model than {self.name}; serve that one instead")
        self.runner = runner

    async def pause(self, mode: PauseMode) -> None:
        """Hold new requests back. Abort the running ones, wait for them to finish, or keep them until `resume`."""
        self._paused = mode
        if mode == "abort":
            self.abort_all()
        self._notify()
        await self._until(lambda: self._paused != "wait" or not self.requests)
        await self._until(lambda: self._paused != "keep" or not self._stepping)

    def resume(self) -> None:
        self._paused = None
        self._notify()

    @property
    def paused(self) -> bool:
        return self._paused is not None

    async def clear_cache(self) -> None:
        await self._in_worker(self.runner.clear)

    def abort_all(self) -> None:
        for request in list(self.requests):
            self._deliver(request, Output(finish_reason="abort"))

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return from_tokenizer(self.tokenizer, self._vocabulary)

    def step(self, requests: Sequence[Request]) -> list[tuple[Request, Output]]:
        """Run the model once, and sample a token for each request whose prefill is done."""
        runner = self.runner
        try:
            with torch.inference_mode():
                logits = dict(runner.advance(requests))
                ready = list(logits)
                # On a CPU, one row at a time stays in the processor's cache, which is faster.
                batches = [ready] if ready and runner.launch_bound else [[request] for request in ready]
                scores = [score for batch in batches for score in sample(batch, [logits[each] for each in batch])]
            return [(request, self._output(request, score)) for request, score in zip(ready, scores, strict=True)]
        except Exception as error:
            log.exception("a step failed")
            runner.clear()  # the cache may list slots that the failed step never filled
            return [(request, Output(finish_reason="error", error=repr(error))) for request in requests]

    def _output(self, request: Request, score: TokenLogprob) -> Output:
        try:
            accept(request, score)
        except ForgewayError as error:
            return Output(finish_reason="error", error=str(error))
        params, token, detokenizer = request.params, score.token, request.detokenizer
        eos = token in self._eos and not params.ignore_eos
        if eos or token in params.stop_token_ids:
            return Output(score, detokenizer.flush(), "stop", None if eos else token)
        text, stop = detokenizer.add(token)
        if stop is not None:
            return Output(score, text, "stop", stop)
        if len(request.tokens) >= request.max_length:
            return Output(score, text + detokenizer.flush(), "length")
        return Output(score, text)

    def _deliver(self, request: Request, output: Output) -> None:
        if request.finished:
            return
        request.outputs.put_nowait(output)
        if output.score:
            self.counts["generation_tokens"] += 1
            request.count_token(self.weight_label)
        if output.finish_reason:
            request.finished = True
            self.requests.remove(request)
            self.counts.update(
                prompt_tokens=request.prompt_length,
                prefix_cache_queries=request.prompt_length,
                prefix_cache_hits=request.cached_tokens or 0,
            )
            self._notify()

    async def _in_worker(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()


def _load(source: str) -> Runner:
    model = load_model(source)
    with torch.inference_mode():
        return choose_runner(model, _context(model.config))


def _context(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _CONTEXT_IF_UNSTATED


def _shapes(runner: Runner) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in runner.model.named_parameters()}
