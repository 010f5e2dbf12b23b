"""Computing the next logits of many requests: in one batch where the model allows it, else one request at a time."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from . import attention
from .attention import KVCache, Span
from .cache import PrefixCache
from .lora import Adapter, use_adapter
from .request import Request
from .routes import RouteRecorder
from .sampling import score_prompt

log = logging.getLogger(__name__)

PREFILL_TOKENS = 512
"""Prompt tokens per step: long prompts are prefilled in chunks, so that they do not stall the running replies."""
_CACHED_TOKENS = 32_768


class BatchRunner:
    """Every token that a step needs goes through the model once, however many requests need it."""

    def __init__(self, model: PreTrainedModel, capacity: int, recorder: RouteRecorder | None = None) -> None:
        self.model = model
        self.capacity = capacity
        self.launch_bound = model.device.type == "cuda"
        self._kv_cache = KVCache(capacity)
        self._recorder = recorder
        if recorder:
            self._routes = recorder.zeros(capacity)
            """By slot, so that a cached token has its routes too."""
        self.clear()

    @property
    def usage(self) -> float:
        return 1 - self._cache.free_slots / self.capacity

    def clear(self) -> None:
        """Empty the KV cache. Running requests recompute their keys and values."""
        self._cache = PrefixCache(self.capacity)
        self._paths: dict[Request, list[int]] = {}

    def advance(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Tensor]]:
        """Take a step, and yield the next logits of each request whose prefill is done. Earlier ones have priority."""
        for gone in self._paths.keys() - set(requests):
            self._cache.release(self._paths.pop(gone))
        batches: dict[Adapter | None, dict[Request, Span]] = {}
        for request, span in self._plan(requests):
            batches.setdefault(request.adapter, {})[request] = span
        for adapter, spans in batches.items():
            with use_adapter(adapter):
                ready = self._compute(spans)
            yield from ready

    def _plan(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Span]]:
        """Choose the tokens that each request computes in this step, and allocate their slots."""
        budget = PREFILL_TOKENS
        waiting = list(reversed(requests))
        filled: set[int] = set()
        while waiting:
            request = waiting.pop()
            path, tokens = self._paths.setdefault(request, []), request.tokens
            self._cache.match(path, request.namespace, tokens)
            missing = len(tokens) - len(path)
            # A single token is a decode step, which the prefill budget does not limit.
            count = missing if missing <= 1 else min(missing, budget)
            # When the cache is full, preempt the requests of lowest priority. They recompute their tokens later.
            while count > self._cache.free_slots and waiting:
                self._cache.release(self._paths.pop(waiting.pop(), []))
            count = min(count, self._cache.free_slots)
            if missing and not count:
                continue
            if request.cached_tokens is None:
                request.cached_tokens = min(len(path), len(tokens) - 1)
            self._cache.allocate(path, request.namespace, tokens, count)
            if count > 1:
                budget -= count
            elif not count and path[-1] not in filled:
                count = 1  # logits are not cached, so the last token is computed again
            filled.update(path[len(path) - count :])
            yield request, Span(path, tokens[len(path) - count : len(path)])

    def _compute(self, planned: dict[Request, Span]) -> list[tuple[Request, Tensor]]:
        """One forward pass. Sorting by path puts the spans that share a prefix next to each other."""
        spans = sorted((span for span in planned.values() if span.tokens), key=lambda span: span.path)
        wanted: dict[Request, list[int]] = {}
        for request, span in planned.items():
            if request.scores_prompt:
                wanted[request] = span.path[span.start :]
            elif len(span.path) == len(request.tokens):
                wanted[request] = span.path[-1:]
        slots = list({slot for needed in wanted.values() for slot in needed})
        rows = _forward(self.model, self._kv_cache, spans, slots, launch_bound=self.launch_bound)
        logits = dict(zip(slots, rows, strict=True))
        for request, needed in wanted.items():
            if request.scores_prompt:
                score_prompt(request, torch.stack([logits[slot] for slot in needed]), planned[request].start)
        ready = [request for request, span in planned.items() if len(span.path) == len(request.tokens)]
        if self._recorder:
            self._routes[[slot for span in spans for slot in span.path[span.start :]]] = self._recorder.last_forward()
            for request in ready:
                request.add_routes(self._routes[planned[request].path[len(request.tokens) - request.missing_routes :]])
        return [(request, logits[wanted[request][-1]]) for request in ready]


class SerialRunner:
    """The fallback for models that cannot be batched: one forward pass per request, with transformers' own cache."""

    usage = 0.0

    def __init__(self, model: PreTrainedModel, capacity: int, recorder: RouteRecorder | None = None) -> None:
        self.model = model
        self._recorder = recorder
        self.capacity = capacity
        self.launch_bound = model.device.type == "cuda"
        self.clear()

    def clear(self) -> None:
        self._caches: dict[Request, Any] = {}

    def advance(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Tensor]]:
        self._caches = {request: self._caches.get(request) for request in requests}
        for request, cache in self._caches.items():
            tokens = torch.tensor([request.tokens if cache is None else request.tokens[-1:]], device=self.model.device)
            with use_adapter(request.adapter), attention.without_cudnn():
                output = self.model(tokens, cache=cache, use_cache=True, logits_to_keep=int(not request.scores_prompt))
            self._caches[request] = output.get("cache")
            request.cached_tokens = 0
            if self._recorder:
                request.add_routes(self._recorder.last_forward())
            if request.scores_prompt:
                score_prompt(request, output.logits[0].float(), 0)
            yield request, output.logits[0, -1].float()


Runner = BatchRunner | SerialRunner


def choose_runner(model: PreTrainedModel, context: int) -> Runner:
    """Batch if a probe shows that batching is exact. The runner's capacity may be less than `context` tokens."""
    recorder = RouteRecorder.of(model)
    own_attention = model.config._attn_implementation
    try:
        token_bytes = _try_batching(model)
    except Exception as error:  # a model's code can fail in any way on an attention that it does not expect
        log.warning(
            "this model is served one request at a time and with no prefix cache (%s); vLLM would be faster", error
        )
        model.set_attn_implementation(own_attention)
        return SerialRunner(model, context, recorder)
    if model.device.type == "cuda":
        memory = torch.cuda.get_device_properties(model.device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return BatchRunner(model, min(max(context, _CACHED_TOKENS), memory // 4 // token_bytes), recorder)


def _try_batching(model: PreTrainedModel) -> int:
    """Compute a forked sequence in two steps and compare it with the model's own pass. Returns the bytes per slot."""
    config = model.config.get_text_config()
    # The probe is too short to reveal these two problems, so they are read from the config.
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"it has {', '.join(sorted(others))} layers")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise ValueError("its positions depend on the length of the batch")
    expected = model(torch.tensor([[5, 6, 7, 8, 9]], device=model.device), use_cache=False).logits[0, -1].float()
    model.set_attn_implementation(attention.NAME)
    kv_cache = KVCache(8)
    _forward(model, kv_cache, [Span([0, 1, 2], [5, 6, 7])], [])
    logits = _forward(model, kv_cache, [Span([0, 1, 3, 4], [10, 11]), Span([0, 1, 2, 5, 6], [8, 9])], [6])[0]
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    if not kv_cache.layers:
        raise ValueError("its layers do not use transformers' attention interface")
    error = float((logits - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise ValueError(f"its batched logits have a relative error of {error:.2g}, above the limit of {tolerance}")
    return sum(keys[0].nbytes + values[0].nbytes for keys, values in kv_cache.layers)


def _forward(
    model: PreTrainedModel,
    kv_cache: KVCache,
    spans: Sequence[Span],
    wanted: Sequence[int],
    *,
    launch_bound: bool = True,
) -> Tensor:
    """Fill the slots of `spans`, and return the logits at the slots in `wanted`."""
    rows = {slot: row for row, slot in enumerate(slot for span in spans for slot in span.path[span.start :])}
    device = model.device
    with attention.packed(spans, kv_cache, device, launch_bound=launch_bound):
        logits: Tensor = model(
            torch.tensor([[token for span in spans for token in span.tokens]], device=device),
            position_ids=torch.tensor([[position for span in spans for position in span.positions]], device=device),
            logits_to_keep=torch.tensor([rows[slot] for slot in wanted] or [0], device=device),
            use_cache=False,
        ).logits
    return logits[0, : len(wanted)].float()
