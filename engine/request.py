"""A completion request: its parameters, under vLLM's names, and its state while it runs."""

import asyncio
import random
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from forgeway.mixture.npy import ExpertIds

from .grammar import Grammar
from .lora import Adapter
from .text import Detokenizer

# vLLM's options that this engine lacks, each with the value that turns it off. To ignore one would give a wrong reply.
_UNSUPPORTED: dict[str, Any] = {
    "echo": False,
    "suffix": "",
    "min_tokens": 0,
    "bad_words": [],
    "use_beam_search": False,
    "truncate_prompt_tokens": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "allowed_token_ids": None,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
}
_TOP_LEVEL = ("token_ids", "model", "stream", "stream_options", "cache_salt", "priority", "return_token_ids")
"""The fields of the generate route that are not sampling parameters."""


class StreamOptions(BaseModel):
    include_usage: bool = False


class Completion(BaseModel):
    """The body of `POST /v1/completions`. As in vLLM, unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None
    prompt: list[int] | str
    max_tokens: int | None = Field(16, ge=1)
    n: Literal[1] = 1
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    structured_outputs: dict[str, Any] | None = None
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1)]] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    prompt_logprobs: int | None = Field(None, ge=0, le=20)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(None, min_length=1)
    priority: int = 0
    routed_experts_prompt_start: int = Field(0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, off in _UNSUPPORTED.items():
            if body.get(name) not in (None, off):
                raise ValueError(f"the built-in engine does not support {name}; leave it out, or serve with vLLM")
        if body.get("stream") and body.get("prompt_logprobs") is not None:
            raise ValueError("prompt_logprobs are not available with stream=true")
        # Null means the default, except for max_tokens, where it means the rest of the context.
        return {name: value for name, value in body.items() if value is not None or name == "max_tokens"}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class Generate(Completion):
    """The body of `POST /inference/v1/generate`: the same parameters, most of them under `sampling_params`."""

    prompt: list[int] = Field(validation_alias="token_ids")
    max_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if not isinstance(sampling := body.get("sampling_params"), dict):
            raise ValueError("sampling_params must be an object")
        return sampling | {name: body.get(name) for name in _TOP_LEVEL}


@dataclass(frozen=True)
class TokenLogprob:
    """A token's logprob and rank at one position, and the likeliest tokens there."""

    token: int
    logprob: float
    rank: int | None
    top: dict[int, float]


@dataclass(frozen=True)
class Output:
    """What one step adds to a reply. The last output of a request has a `finish_reason`."""

    score: TokenLogprob | None = None
    text: str = ""
    finish_reason: Literal["stop", "length", "abort", "error"] | None = None
    stop_reason: str | int | None = None
    error: str = ""


@dataclass(eq=False)
class Request:
    params: Completion
    adapter: Adapter | None
    tokens: list[int]
    """The prompt, then the reply so far."""
    prompt_length: int
    max_length: int
    namespace: Hashable
    """Requests share cached prefixes only within one namespace: the same adapter and cache salt."""
    detokenizer: Detokenizer
    rng: random.Random
    grammar: Grammar | None
    cached_tokens: int | None = None
    prompt_scores: list[TokenLogprob] = field(default_factory=list)
    outputs: asyncio.Queue[Output] = field(default_factory=asyncio.Queue)
    label_counts: list[tuple[str, int]] = field(default_factory=list)
    """In order, each label that the weights have had during the reply, and how many tokens they sampled under it."""
    routes: list[ExpertIds] = field(default_factory=list)
    """For a mixture of experts, in pieces. Those that it has stay as they are if its tokens are computed again."""
    routed_tokens: int = 0
    finished: bool = False

    @property
    def missing_routes(self) -> int:
        """How many of its last tokens lack the routes that it asked for."""
        return len(self.tokens) - self.params.routed_experts_prompt_start - self.routed_tokens

    def add_routes(self, routes: ExpertIds) -> None:
        """Take what is missing from the routes of its last tokens."""
        self.routes.append(routes[len(routes) - self.missing_routes :])
        self.routed_tokens += len(self.routes[-1])

    def count_token(self, label: str) -> None:
        counts = self.label_counts
        before = counts.pop()[1] if counts and counts[-1][0] == label else 0
        counts.append((label, before + 1))

    @property
    def scores_prompt(self) -> bool:
        """Whether logits are still needed at every position, not only at the last."""
        return self.params.prompt_logprobs is not None and len(self.prompt_scores) < self.prompt_length - 1
