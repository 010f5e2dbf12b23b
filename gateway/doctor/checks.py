"""The doctor's checks of one engine. Each returns words that complete "engine URL …", or raises `Finding`.

None of them changes what a running engine serves.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from forgeway.settings import Settings
from forgeway.types import Version

from ..engines import probes, weights
from ..engines.client import EngineClient, EngineError
from ..engines.probes import Card, ask, dig, gap, score
from ..text import Codec

_MIXED_TEXT = "Zürich, 東京 🙂\n\tdef f(x):  return x**2  # 1234567"
_REPETITIVE_TEXT = "one two three four five " * 4
"""So that a speculator which only looks for repeats has something to propose."""
_CHANGED = 0.1
"""Above the noise of bfloat16, and far below what the test adapter does."""


class Finding(Exception):
    """What is wrong, and its fix."""


@dataclass(frozen=True)
class Patient:
    client: EngineClient
    base: Card
    adapters: set[str]
    label: str | None
    settings: Settings
    codec: Codec

    @property
    def words(self) -> list[int]:
        return self.codec.encode_text(probes.PROMPT)

    async def model(self) -> str:
        _require_none(*probes.card_doubts(self.base, self.settings.model))
        return f"serves {self.base.id}, with a context of {self.base.max_model_len} tokens"

    async def token_ids(self) -> str:
        _require_none(await probes.check_capture(self.client, self.base.id, self.words))
        return "returns an id and a logprob for each token"

    async def logprobs(self) -> str:
        _require_none(probes.LOGPROBS_PROBLEMS[await probes.kind_of_logprobs(self.client, self.base.id, self.words)])
        return "returns the logprobs of the distribution that it samples from"

    async def tokenizer(self) -> str:
        """Engines may split text otherwise than the gateway does; it is the meaning of the ids that must agree."""
        answer = await ask(self.client, self.base.id, _MIXED_TEXT, add_special_tokens=False)
        ids = dig(answer, "choices", 0, "prompt_token_ids")
        if not isinstance(ids, list):
            raise Finding("does not return a prompt's ids; use vLLM 0.32 or later")
        ours = self.codec.decode(self.codec.encode_text(_MIXED_TEXT))
        if ours.strip() not in self.codec.decode(ids):
            raise Finding(f"has another tokenizer than {self.settings.model}; give it and `model` the same model")
        return "has the gateway's tokenizer"

    async def speculation(self) -> str:
        """Sampled logprobs pass through the speculator; a prompt's do not."""
        prompt, sampled, scored = self.codec.encode_text(_REPETITIVE_TEXT), [], []
        fix = "start it without --speculative-config, or as `forgeway engine --print-vllm-command` prints"
        for seed in (1, 1000):
            try:
                answer = await ask(self.client, self.base.id, prompt, max_tokens=12, seed=seed, ignore_eos=True)
            except EngineError as error:
                if error.status == 400 and "float" in error.said:
                    raise Finding(f"samples logprobs that are not numbers; {fix}") from None
                raise
            ids, logprobs = (
                dig(answer, "choices", 0, "token_ids"),
                dig(answer, "choices", 0, "logprobs", "token_logprobs"),
            )
            if not ids or not logprobs or len(ids) != len(logprobs) or None in logprobs:
                raise Finding("does not return an id and a logprob for each token; use vLLM 0.32 or later")
            sampled += logprobs
            scored += (await score(self.client, self.base.id, prompt + ids))[-len(ids) :]
        if not (off := gap(sampled, scored)) <= self.settings.engine.probe_tolerance:
            raise Finding(f"samples with logprobs that are {off:.2g} from its own scores of the same tokens; {fix}")
        return f"scores its own samples as it sampled them (mean gap {off:.1e})"

    async def cache(self) -> str:
        _require_none(probes.ISOLATION_PROBLEMS[await probes.is_cache_isolated(self.client, self.base, self.words)])
        return "keeps each version's cache apart"

    async def adapter(self, folder: Path) -> str:
        rank = self.settings.train.lora_rank
        canary = Version(version=0, state="pending", name=folder.name, path=str(folder), lora_rank=rank, probe=None)
        await weights.load_adapter(self.client, canary)
        try:
            plain, adapted = [await score(self.client, model, self.words) for model in (self.base.id, canary.name)]
        finally:
            await weights.unload_adapter(self.client, canary.name)
        if gap(plain, adapted) < _CHANGED:
            raise Finding("loads an adapter that then changes nothing; check that it supports LoRA for this model")
        return f"sees the weights folder, and applies an adapter of rank {rank}"

    async def swap_routes(self) -> str:
        if self.label is None:
            raise Finding(weights.NO_SWAP_ROUTES)
        return "has the routes that swap weights; the first swap shows whether it sees the weights folder"

    async def version(self, live: Version) -> str:
        if live.name not in self.adapters and self.label != weights.LABEL + live.name:
            return f"does not hold version {live.version} now; a gateway loads it before sending a call"
        await weights.prove(self.client, self.base, live, tolerance=self.settings.engine.probe_tolerance)
        return f"has the trainer's logprobs for version {live.version}"

    async def draft(self) -> str:
        if await probes.is_built_in(self.client):
            return "is the built-in engine, which does not use the draft"
        if b"vllm:spec_decode" not in await self.client.read("GET", "/metrics") or self.label is None:
            raise Finding("cannot use train.draft_model; start it as `forgeway engine --print-vllm-command` prints")
        return "speculates with a draft"

    async def shared_cache(self, other: "Patient") -> str:
        prompt, salt = probes.unseen_prompt(self.base, self.words), secrets.token_hex(8)
        for _ in range(2):  # the repeat gives the connector time to store
            await probes.cached_tokens(other.client, other.base.id, prompt, salt)
        if not await probes.cached_tokens(self.client, self.base.id, prompt, salt):
            raise Finding(
                f"does not find a prefix that {other.client.url} computed; "
                "give both the same store in --kv-transfer-config, or unset engine.shared_cache"
            )
        return f"reuses a prefix that {other.client.url} computed"

    async def handover(self, decoder: "Patient") -> str:
        prompt, salt = probes.unseen_prompt(self.base, self.words), secrets.token_hex(8)
        fix = "start it with a kv_producer, and the others with a kv_consumer, in --kv-transfer-config"
        wish = {"do_remote_decode": True, "do_remote_prefill": False}
        answer = await ask(self.client, self.base.id, prompt, cache_salt=salt, kv_transfer_params=wish)
        if not (params := answer.get("kv_transfer_params")):
            raise Finding(f"hands over no KV; {fix}")
        split = await ask(decoder.client, decoder.base.id, prompt, cache_salt=salt, kv_transfer_params=params)
        ids: Sequence[int] = dig(split, "choices", 0, "token_ids") or ()
        alone = (await score(decoder.client, decoder.base.id, [*prompt, *ids]))[len(prompt) - 1 :]
        if not ids or not gap(dig(split, "choices", 0, "logprobs", "token_logprobs"), alone) <= 0.5:
            raise Finding(f"hands over KV that changes the logprobs of {decoder.client.url}; {fix}")
        return f"hands its KV to {decoder.client.url}"


def _require_none(*problems: str | None) -> None:
    if problem := next(filter(None, problems), None):
        raise Finding(problem)
