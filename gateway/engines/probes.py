"""Probes: requests whose right answers are known, which show how an engine behaves whatever its flags say.

A probe shares no cache with calls. A problem is reported with its fix, as words that complete "engine URL …".
"""

import asyncio
import base64
import math
import secrets
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

import msgspec

from forgeway.mixture.npy import read_routes
from forgeway.settings import EngineSettings
from forgeway.types import Probe

from ..text import Codec
from .client import COMPLETIONS, GENERATE, BadResponse, CoreSilent, EngineClient, EngineError, decode
from .completions import Chunk, ChunkReader
from .records import Logprobs

PROMPT = "A list of words that have nothing in common: lantern, seven, quietly,"
ASSUMED_LIMIT = 32768
CACHE_LENGTHS = (300, 900, 2700, 8100)
"""Only whole blocks are cached. A block is mostly 256 tokens or fewer, but for a hybrid model it can be thousands."""
_NOISE = 1e-3
_CLEARLY_NEARER = 0.75
"""Of two equally strong kinds of module that are dropped, either one leaves 0.71 of the gap unexplained."""
_TARGET_MODULES = "start it with --lora-target-modules as `forgeway engine --print-vllm-command` gives it, if at all"


class ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


@dataclass
class ProbeResults:
    built_in: bool = False
    logprobs: Logprobs = "unknown"
    has_generate_route: bool = False
    gives_routes: bool = False
    faults: list[str] = field(default_factory=list)
    """What is known to spoil training. No trained version is served by an engine that has one."""
    warnings: list[str] = field(default_factory=list)


async def read_models(client: EngineClient, model: str) -> tuple[ModelCard, set[str]]:
    """The base model, and the names of the adapters."""
    await client.read("GET", "/health")
    cards = (await client.get("/v1/models", _ModelList)).data
    bases = [card for card in cards if card.parent is None]
    if not bases:
        raise BadResponse("lists no model", 502)
    base = next((card for card in bases if model in (card.id, card.root)), bases[0])
    return base, {card.id for card in cards if card is not base}


def explain_outage(error: Exception, settings: EngineSettings) -> str:
    if isinstance(error, CoreSilent):
        return str(error)
    if isinstance(error, EngineError) and error.status in (401, 403):
        return f"{error}; set engine.api_key to its --api-key"
    start = "start it with `forgeway engine`" if settings.built_in else "start it"
    return f"{error}; {start}, or correct engine.urls"


def probe_request(model: str, prompt: Sequence[int] | str, **values: Any) -> dict[str, Any]:
    """A probe is scheduled ahead of the calls, and has a cache salt of its own."""
    plain = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "max_tokens": 1}
    ours = {"user": "forgeway-probe", "priority": -1, "cache_salt": secrets.token_hex(8), "return_token_ids": True}
    return {"model": model, "prompt": prompt, "logprobs": 0, **plain, **ours, **values}


async def ask(client: EngineClient, model: str, prompt: Sequence[int] | str, **values: Any) -> Any:
    return decode(await client.post(COMPLETIONS, probe_request(model, prompt, **values), seconds=120), dict)


def dig(answer: Any, *path: str | int) -> Any:
    """The value at this path in a JSON response, or None if any step is missing."""
    try:
        for key in path:
            answer = answer[key]
    except (LookupError, TypeError):
        return None
    return answer


async def run_all(client: EngineClient, base: ModelCard, codec: Codec, model: str, retries: int = 4) -> ProbeResults:
    """Run the probes that every engine gets when it joins. After a broken connection they start again."""
    found = ProbeResults(warnings=model_warnings(base, model))
    prompt = codec.encode_text(PROMPT)
    try:
        if problem := await check_token_ids(client, base.id, prompt):
            found.warnings.append(problem)
        found.logprobs = await kind_of_logprobs(client, base.id, prompt)
        if problem := LOGPROBS_PROBLEMS[found.logprobs]:
            (found.warnings if found.logprobs == "unknown" else found.faults).append(problem)
        generated = await probe_generate_route(client, base.id, prompt)
        found.has_generate_route, found.gives_routes = generated is not None, has_routes(generated)
        found.built_in = await is_built_in(client)
        if not found.built_in:  # its cache is our own, and on a CPU this probe takes seconds
            cache = await probe_cache(client, base, prompt)
            if problem := CACHE_PROBLEMS[cache.kind]:
                (found.faults if cache.kind == "leaky" else found.warnings).append(problem)
    except EngineError as error:
        if error.status in (None, 503) and retries:
            await asyncio.sleep(0.5)
            return await run_all(client, base, codec, model, retries - 1)
        found.warnings.append(f"could not be probed: it {error}; run `forgeway doctor`")
    return found


async def is_built_in(client: EngineClient) -> bool:
    return str(await client.optional("/version", "version")).startswith("forgeway")


def model_warnings(base: ModelCard, model: str) -> list[str]:
    warnings = []
    if base.root and PurePosixPath(model).name not in (PurePosixPath(base.id).name, PurePosixPath(base.root).name):
        warnings.append(f"serves {base.root!r}, but `model` is {model!r}; they must be the same model")
    if base.max_model_len is None:
        warnings.append(f"does not give its context limit, so {ASSUMED_LIMIT} is assumed; use vLLM")
    return warnings


async def check_token_ids(client: EngineClient, model: str, prompt: list[int]) -> str | None:
    """Check that each token comes with its id and logprob. The probe is streamed, since that is where ids get lost."""
    body = probe_request(model, prompt, max_tokens=3, stream=True, stream_options={"include_usage": True})
    reader = ChunkReader(len(prompt), lambda _: [])
    reader.feed(await client.post(COMPLETIONS, body, seconds=120))
    if not _is_whole(reader.end()):
        return "does not return an id and a logprob for each token that it counts; use vLLM 0.32 or later"
    return None


async def probe_generate_route(client: EngineClient, model: str, prompt: list[int]) -> Chunk | None:
    """The reply of `/inference/v1/generate`, if it has each token's id and logprob, and the label of the weights."""
    body = probe_request(model, prompt, stream=True, stream_options={"include_usage": True})
    sampling = {"max_tokens": 3, "logprobs": 0, "routed_experts_prompt_start": len(prompt) - 1}
    body |= {"token_ids": body.pop("prompt"), "sampling_params": sampling}
    reader = ChunkReader(len(prompt), lambda _: [])
    try:
        reader.feed(await client.post(GENERATE, body, seconds=120))
        reply = reader.end()
        return reply if _is_whole(reply) and reader.label_spans else None
    except BadResponse as error:
        if error.status == 503:  # It is paused or overloaded, which says nothing about the route.
            raise
        return None


NO_ROUTES = (
    "does not say which experts it chooses; for a mixture of experts, start it with --enable-return-routed-experts "
    "and --enable-scale-out, and without split prefill, or set train.routing_replay to false"
)


def has_routes(reply: Chunk | None) -> bool:
    """The probe asks for them from its prompt's last token on, which makes one for each token of the reply."""
    if reply is None or reply.routed_experts is None:
        return False
    try:
        return len(read_routes(base64.b64decode(reply.routed_experts))) == len(reply.ids)
    except ValueError:
        return False


def _is_whole(reply: Chunk) -> bool:
    return bool(reply.ids) and not reply.suspect and math.isfinite(sum(reply.logprobs))


_PROCESSED = "start it with --logprobs-mode processed_logprobs"
LOGPROBS_PROBLEMS: dict[Logprobs, str | None] = {
    "processed": None,
    "raw": f"returns raw logprobs, which ignore the temperature; {_PROCESSED}",
    "logits": f"returns logits in place of logprobs; {_PROCESSED}",
    "unknown": f"does not show whether its logprobs follow the temperature; {_PROCESSED} and --max-logprobs 20",
}


async def kind_of_logprobs(client: EngineClient, model: str, prompt: list[int]) -> Logprobs:
    """At half the temperature, the likeliest tokens' logprobs lie twice as far apart."""
    spreads = []
    for temperature in (1.0, 0.5):
        answer = await ask(client, model, prompt, temperature=temperature, logprobs=5, return_tokens_as_token_ids=True)
        top = dig(answer, "choices", 0, "logprobs", "top_logprobs", 0)
        values = top.values() if isinstance(top, dict) else ()
        best = sorted((value for value in values if isinstance(value, float)), reverse=True)[:5]
        if len(best) < 2 or best[0] - best[-1] < _NOISE:
            return "unknown"
        if best[0] > _NOISE:
            return "logits"
        spreads.append(best[0] - best[-1])
    ratio = spreads[1] / spreads[0]
    if 1.5 < ratio < 2.5:
        return "processed"
    return "raw" if 0.75 < ratio < 1.25 else "unknown"


CacheKind = Literal["isolated", "leaky", "unreported", "unused"]
CACHE_PROBLEMS: dict[CacheKind, str | None] = {
    "isolated": None,
    "leaky": "reuses cached KV across cache salts, so one version would read another's; "
    "use a KV connector that keys on vLLM's block hashes, such as MooncakeStoreConnector, or none",
    "unreported": "does not report cached tokens, so its cache cannot be shown to keep versions apart; "
    "start it with --enable-prompt-tokens-details",
    "unused": "does not reuse a prompt that it has just read, so its cache cannot be shown to keep versions apart; "
    "start it with --enable-prefix-caching",
}


class CacheProbe(NamedTuple):
    kind: CacheKind
    tokens: int
    """The length of prompt that showed it."""


def unseen_prompt(base: ModelCard, words: Sequence[int], tokens: int = CACHE_LENGTHS[0]) -> list[int]:
    length = min(tokens, (base.max_model_len or ASSUMED_LIMIT) - 2)
    return [secrets.choice(words) for _ in range(length)]


async def cached_tokens(client: EngineClient, model: str, prompt: list[int], salt: str) -> int | None:
    cached = dig(await ask(client, model, prompt, cache_salt=salt), "usage", "prompt_tokens_details", "cached_tokens")
    return cached if isinstance(cached, int) else None


async def probe_cache(client: EngineClient, base: ModelCard, words: Sequence[int]) -> CacheProbe:
    """Each version has a salt of its own, so a cache that honours salts keeps versions apart.

    A miss under another salt proves that only if the same salt hits, so the prompt grows until it does.
    """
    for tokens in CACHE_LENGTHS:
        prompt, salt = unseen_prompt(base, words, tokens), secrets.token_hex(8)
        cold = await cached_tokens(client, base.id, prompt, salt)
        # Connectors store in the background; the repeat gives them time to.
        warm = await cached_tokens(client, base.id, prompt, salt)
        if cold or warm is None:
            return CacheProbe("unreported", tokens)
        if await cached_tokens(client, base.id, prompt, secrets.token_hex(8)):
            return CacheProbe("leaky", tokens)
        if warm:
            return CacheProbe("isolated", tokens)
        if len(prompt) < tokens:  # The context holds no longer one.
            break
    return CacheProbe("unused", tokens)


async def score(client: EngineClient, model: str, ids: list[int]) -> list[float]:
    """The logprob of each of `ids[1:]`."""
    entries = dig(await ask(client, model, ids, prompt_logprobs=0), "choices", 0, "prompt_logprobs")
    logprobs = [dig(entries, at, str(ids[at]), "logprob") for at in range(1, len(ids))]
    if not all(isinstance(logprob, int | float) for logprob in logprobs):
        raise BadResponse("returns no prompt_logprobs", 502)
    return logprobs


def mean_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))


def compare_canary(base: Sequence[float], adapted: Sequence[float], probe: Probe) -> str | None:
    """Say what is wrong if the canary does not do to the engine's logprobs what it does to the trainer's."""
    assert probe.canary_logprobs is not None
    expected, effect = mean_gap(probe.canary_logprobs, probe.base_logprobs), mean_gap(adapted, base)
    if effect < expected / 3:
        return (
            f"loads adapters but does not apply them: the canary adapter moves its logprobs by {effect:.2g}, and the "
            f"trainer's by {expected:.2g}; check that it supports LoRA for this model, under the trainer's layer names"
        )
    # The engine's own rounding, or its quantisation, shows on the base model. The canary may amplify it.
    rounding = mean_gap(base, probe.base_logprobs)
    gap = mean_gap(adapted, probe.canary_logprobs)
    gaps_without = {
        kind: mean_gap(adapted, without)
        for kind, without in probe.canary_logprobs_without.items()
        if mean_gap(without, probe.canary_logprobs) > max(expected / 10, 2 * rounding)  # or rounding could explain it
    }
    nearest = min(gaps_without, key=gaps_without.__getitem__, default=None)
    if nearest and gaps_without[nearest] < _CLEARLY_NEARER * gap:
        return (
            "drops part of each adapter: under the canary adapter, its logprobs are nearer to the trainer's without "
            f"{nearest} than with it; {_TARGET_MODULES}"
        )
    if not gap <= expected / 3 + 2 * rounding:  # also true of NaN
        return (
            f"applies adapters otherwise than the trainer: under the canary adapter, which moves logprobs by "
            f"{expected:.2g}, theirs are {gap:.2g} apart; {_TARGET_MODULES}"
        )
    return None


def compare_with_trainer(
    logprobs: Sequence[float], probe: Probe, *, tolerance: float, earlier: Probe | None = None
) -> str | None:
    """Say what is wrong if the engine's logprobs are not the trainer's. `earlier` is of the weights that it held before.

    One step may move the logprobs by less than the tolerance. But rounding noise favours no other weights, so logprobs
    that are much nearer to the base model's or the earlier ones show that the load had no effect.
    """
    gap = mean_gap(logprobs, probe.logprobs)
    other_weights = [probe.base_logprobs]
    if earlier and earlier.ids == probe.ids:
        other_weights.append(earlier.logprobs)
    if gap > _NOISE and min(mean_gap(logprobs, other) for other in other_weights) < gap / 3:
        return (
            f"took the weights, but its logprobs did not change with them (they are {gap:.2g} from the trainer's); "
            "check that it supports this model's layers, and run `forgeway doctor`"
        )
    if not gap <= tolerance:  # also true of NaN
        return (
            f"has logprobs that are {gap:.2g} from the trainer's on average; check that both run the same model "
            f"and that the checkpoint is whole, or for a quantised engine raise engine.probe_tolerance ({tolerance:g})"
        )
    return None
