"""The doctor's checks of one engine. None of them changes what a running engine serves.

Each returns its result, or raises `CheckFailed`, as words that complete "engine URL …".
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from forgeway.settings import Settings
from forgeway.types import Version, VersionState

from ..engines import probes
from ..engines.client import EngineClient, EngineError
from ..engines.probes import ModelCard, ask, dig, mean_gap, score
from ..engines.swaps import weight_swap
from ..text import Codec

_MIXED_TEXT = "Zürich, 東京 🙂\n\tdef f(x):  return x**2  # 1234567"
_REPETITIVE_TEXT = "one two three four five " * 4
"""So that a speculator which only looks for repeats has something to propose."""
_CHANGED = 0.1
"""Above the noise of bfloat16, and far below what the test adapter does."""


class CheckFailed(Exception):
    """What is wrong, and its fix."""


@dataclass(frozen=True)
class EngineChecks:
    client: EngineClient
    base: ModelCard
    adapters: set[str]
    label: str | None
    settings: Settings
    codec: Codec

    @property
    def probe_ids(self) -> list[int]:
        return self.codec.encode_text(probes.PROMPT)

    async def model(self) -> str:
        _fail_on(*probes.model_warnings(self.base, self.settings.model))
        return f"serves {self.base.id}, with a context of {self.base.max_model_len} tokens"

    async def token_ids(self) -> str:
        _fail_on(await probes.check_token_ids(self.client, self.base.id, self.probe_ids))
        return "returns an id and a logprob for each token"

    async def logprobs(self) -> str:
        _fail_on(probes.LOGPROBS_PROBLEMS[await probes.kind_of_logprobs(self.client, self.base.id, self.probe_ids)])
        return "returns the logprobs of the distribution that it samples from"

    async def tokenizer(self) -> str:
        """Engines may split text otherwise than the gateway does; it is the meaning of the ids that must agree."""
        answer = await ask(self.client, self.base.id, _MIXED_TEXT, add_special_tokens=False)
        ids = dig(answer, "choices", 0, "prompt_token_ids")
        if not isinstance(ids, list):
            raise CheckFailed("does not return a prompt's ids; use vLLM 0.32 or later")
        ours = self.codec.decode(self.codec.encode_text(_MIXED_TEXT))
        if ours.strip() not in self.codec.decode(ids):
            raise CheckFailed(f"has another tokenizer than {self.settings.model}; give it and `model` the same model")
        return "has the gateway's tokenizer"

    async def speculation(self) -> str:
        """Compare sampled logprobs, which pass through speculative decoding, with prompt logprobs, which do not."""
        prompt, sampled, scored = self.codec.encode_text(_REPETITIVE_TEXT), [], []
        fix = "start it without --speculative-config, or as `forgeway engine --print-vllm-command` prints"
        for seed in (1, 1000):
            try:
                answer = await ask(self.client, self.base.id, prompt, max_tokens=12, seed=seed, ignore_eos=True)
            except EngineError as error:
                if error.status == 400 and "float" in error.detail:
                    raise CheckFailed(f"samples logprobs that are not numbers; {fix}") from None
                raise
            ids = dig(answer, "choices", 0, "token_ids")
            logprobs = dig(answer, "choices", 0, "logprobs", "token_logprobs")
            if not ids or not logprobs or len(ids) != len(logprobs) or None in logprobs:
                raise CheckFailed("does not return an id and a logprob for each token; use vLLM 0.32 or later")
            sampled += logprobs
            scored += (await score(self.client, self.base.id, prompt + ids))[-len(ids) :]
        if not (gap := mean_gap(sampled, scored)) <= self.settings.engine.probe_tolerance:
            raise CheckFailed(f"samples with logprobs that are {gap:.2g} from its own scores of the same tokens; {fix}")
        return f"scores its own samples as it sampled them (mean gap {gap:.1e})"

    async def cache(self) -> str:
        cache = await probes.probe_cache(self.client, self.base, self.probe_ids)
        if cache.kind == "unused" and await probes.is_built_in(self.client):
            return "is the built-in engine, which caches no prefixes for this model"
        _fail_on(probes.CACHE_PROBLEMS[cache.kind])
        return "keeps each version's cache apart"

    async def adapter(self, folder: Path) -> str:
        rank, pending = self.settings.train.lora_rank, VersionState.PENDING
        adapter = Version(version=0, state=pending, name=folder.name, path=str(folder), lora_rank=rank, probe=None)
        await weight_swap.load_adapter(self.client, adapter)
        try:
            plain, adapted = [await score(self.client, model, self.probe_ids) for model in (self.base.id, adapter.name)]
        finally:
            await weight_swap.unload_adapter(self.client, adapter.name)
        if mean_gap(plain, adapted) < _CHANGED:
            raise CheckFailed("loads an adapter that then changes nothing; check that it supports LoRA for this model")
        return f"sees the weights folder, and applies an adapter of rank {rank}"

    async def swap_routes(self) -> str:
        if self.label is None:
            raise CheckFailed(weight_swap.NO_SWAP_ROUTES)
        return "has the routes that swap weights; the first swap shows whether it sees the weights folder"

    async def routes(self) -> str:
        if not probes.has_routes(await probes.probe_generate_route(self.client, self.base.id, self.probe_ids)):
            raise CheckFailed(probes.NO_ROUTES)
        return "says which experts it chooses, for routing replay"

    async def version(self, live: Version) -> str:
        if live.name not in self.adapters and self.label != weight_swap.LABEL_PREFIX + live.name:
            return f"does not hold version {live.version} now; a gateway loads it before sending a call"
        await weight_swap.verify(self.client, self.base, live, tolerance=self.settings.engine.probe_tolerance)
        return f"has the trainer's logprobs for version {live.version}"

    async def draft(self) -> str:
        if await probes.is_built_in(self.client):
            return "is the built-in engine, which does not use the draft"
        if b"vllm:spec_decode" not in await self.client.read("GET", "/metrics") or self.label is None:
            raise CheckFailed("cannot use train.draft_model; start it as `forgeway engine --print-vllm-command` prints")
        return "speculates with a draft"

    async def shared_cache(self, other: "EngineChecks") -> str:
        cache = await probes.probe_cache(other.client, other.base, self.probe_ids)
        prompt, salt = probes.unseen_prompt(self.base, self.probe_ids, cache.tokens), secrets.token_hex(8)
        for _ in range(2):  # the repeat gives the connector time to store
            await probes.cached_tokens(other.client, other.base.id, prompt, salt)
        if not await probes.cached_tokens(self.client, self.base.id, prompt, salt):
            raise CheckFailed(
                f"does not find a prefix that {other.client.url} computed; "
                "give both the same store in --kv-transfer-config, or unset engine.shared_cache"
            )
        return f"reuses a prefix that {other.client.url} computed"

    async def kv_transfer(self, decoder: "EngineChecks") -> str:
        prompt, salt = probes.unseen_prompt(self.base, self.probe_ids), secrets.token_hex(8)
        fix = "start it with a kv_producer, and the others with a kv_consumer, in --kv-transfer-config"
        remote_decode = {"do_remote_decode": True, "do_remote_prefill": False}
        answer = await ask(self.client, self.base.id, prompt, cache_salt=salt, kv_transfer_params=remote_decode)
        if not (params := answer.get("kv_transfer_params")):
            raise CheckFailed(f"hands over no KV; {fix}")
        split = await ask(decoder.client, decoder.base.id, prompt, cache_salt=salt, kv_transfer_params=params)
        ids: Sequence[int] = dig(split, "choices", 0, "token_ids") or ()
        alone = (await score(decoder.client, decoder.base.id, [*prompt, *ids]))[len(prompt) - 1 :]
        if not ids or not mean_gap(dig(split, "choices", 0, "logprobs", "token_logprobs"), alone) <= 0.5:
            raise CheckFailed(f"hands over KV that changes the logprobs of {decoder.client.url}; {fix}")
        return f"hands its KV to {decoder.client.url}"


def _fail_on(*problems: str | None) -> None:
    if problem := next(filter(None, problems), None):
        raise CheckFailed(problem)
