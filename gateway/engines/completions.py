"""The requests and responses of vLLM's two routes that sample. No I/O.

Every engine has `/v1/completions`. Only `/inference/v1/generate` says which weights sampled each token, and streams a
mixture's routes. But its events cost more to read, so it is used only where that is needed.

The token ids are the reply. Its text is tokenized only if the engine sent no ids, and the reply is then marked suspect.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import orjson
from msgspec.structs import replace

from .client import BadResponse, decode
from .records import ServedVersion

ENGINE_STOP_STRINGS = 4
"""vLLM refuses a request with more. The caller has to watch the stream for the others."""
ENGINE_TOP_LOGPROBS = 20
"""By default, vLLM refuses a request for more."""
_DEPENDS_ON_REPLY = ("structured_outputs", "presence_penalty", "frequency_penalty")
"""These look at the reply so far, but not at the prompt."""
_ECHOED_PROMPT = b'"prompt_token_ids":['
"""This cannot be part of a string, where its quotes would be escaped."""
_EVENT = re.compile(rb"\ndata:(?!\s*\[DONE\])(.*)")


class Generation(msgspec.Struct, kw_only=True):
    """What a call asks of an engine, and what the router needs to know about it."""

    prompt_ids: Sequence[int]
    prompt_json: bytes | None = None
    """The same ids as JSON, if the caller has that already."""
    sampling: dict[str, Any]
    """Under vLLM's own names, with every value given."""
    stream: bool
    stream_interval: int = 1
    """The tokens that the engine may put in one event. It counts tokens, not time, so a slow stream's would wait long."""
    episode_id: str
    group_id: str | None
    position: int | None
    """The group's place in the window. Lower goes first."""
    shared_tokens: int
    """How much of the prompt an earlier call of the episode already had."""
    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each position."""
    checks_grammar: bool = False
    """Whether it is under a JSON schema, and it matters that the trainer can rebuild the engine's grammar."""
    routes_start: int | None = None
    """The first token whose routes are wanted, if any are."""
    one_version: bool = False
    """Whether a single version must sample the whole reply, even if that is whichever version is live."""

    @property
    def has_unsent_stops(self) -> bool:
        """Whether there are stop strings that the engine is not told of."""
        return len(self.sampling.get("stop", ())) > ENGINE_STOP_STRINGS

    def with_routes_start(self) -> "Generation":
        """For an engine that gives routes. Told nothing, it would send those of the whole prompt with each reply."""
        start = len(self.prompt_ids) if self.routes_start is None else self.routes_start
        return msgspec.structs.replace(self, sampling=self.sampling | {"routed_experts_prompt_start": start})

    @property
    def fits_generate_route(self) -> bool:
        """That route counts the sampled token among the top logprobs, so it has room for one less."""
        return self.top_logprobs < ENGINE_TOP_LOGPROBS

    @property
    def may_span_versions(self) -> bool:
        """Whether the reply may go on through a swap. If the swap fails, a stream has to go on in a new request."""
        can_go_on = not self.stream or not any(map(self.sampling.get, _DEPENDS_ON_REPLY))
        return can_go_on and self.fits_generate_route and not self.one_version

    def continued(self, ids: Sequence[int]) -> "Generation":
        """The request for the rest of a reply that began with `ids`."""
        sampling = self.sampling | {"max_tokens": self.sampling["max_tokens"] - len(ids)}
        return replace(self, prompt_ids=[*self.prompt_ids, *ids], prompt_json=None, sampling=sampling)


class Chunk(msgspec.Struct):
    ids: list[int]
    logprobs: list[float]
    """One for each id; NaN where the engine gave none."""
    finish_reason: str | None
    """`stop` or `length` on the last chunk."""
    cached_tokens: int = 0
    suspect: bool = False
    """The ids, logprobs and usage disagreed, or the logprobs are not those of the sampled distribution."""
    top_logprobs: list[dict[int, float]] = []
    """For each id, the logprobs of the likeliest ids and of itself. Empty unless they were asked for."""
    routed_experts: str | None = None
    """On the last chunk of a mixture of experts: the routes, as a NumPy file in base64."""


class LabelSpan(msgspec.Struct):
    """The tokens `[start:end]` of a reply were sampled while the engine's weights had this label."""

    label: str = msgspec.field(name="version")
    start: int
    end: int


class _Candidate(msgspec.Struct):
    token_id: int
    logprob: float


class _Sampled(msgspec.Struct, gc=False):
    logprob: float | None = None
    top_logprobs: msgspec.Raw = msgspec.Raw(b"null")


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] | None = None
    top_logprobs: msgspec.Raw = msgspec.Raw(b"null")  # seldom wanted, so it is not decoded with the rest
    content: list[_Sampled] | None = None
    """What the generate route sends in place of the other two."""


_NO_LOGPROBS = _Logprobs()


class _Choice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    weight_versions: list[LabelSpan] | None = None
    routed_experts: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class CompletionResponse(msgspec.Struct):
    """A whole reply, or one event of a stream."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None
    kv_transfer_params: dict[str, Any] | None = None


_Events = list[CompletionResponse]


def completions_body(generation: Generation, served: ServedVersion) -> dict[str, Any]:
    body = _sampling(generation) | _envelope(generation, served)
    body |= {"prompt": _prompt(generation), "logprobs": generation.top_logprobs, "return_token_ids": True}
    if generation.top_logprobs:
        body["return_tokens_as_token_ids"] = True  # keyed by their text, two tokens could hide each other
    return body


def generate_body(generation: Generation, served: ServedVersion) -> dict[str, Any]:
    """vLLM ignores a field that is at the wrong level, without an error."""
    top = generation.top_logprobs
    sampling = _sampling(generation) | {"logprobs": top + 1 if top else 0}
    return _envelope(generation, served) | {"token_ids": _prompt(generation), "sampling_params": sampling}


def _envelope(generation: Generation, served: ServedVersion) -> dict[str, Any]:
    """The fields that both routes take at the top level."""
    fields: dict[str, Any] = {
        "model": served.model,
        "cache_salt": served.salt,
        "priority": (generation.position or 0) % 2**31,
        "stream": generation.stream,
    }
    if generation.stream:
        fields["stream_options"] = {"include_usage": True}
    return fields


def _sampling(generation: Generation) -> dict[str, Any]:
    sampling = dict(generation.sampling)
    if "stop" in sampling:
        sampling["stop"] = sampling["stop"][:ENGINE_STOP_STRINGS]
    if generation.stream:
        sampling["stream_interval"] = generation.stream_interval
    return sampling


def _prompt(generation: Generation) -> object:
    """Either way, the prompt is serialised without a Python int for each token."""
    return orjson.Fragment(generation.prompt_json) if generation.prompt_json else np.asarray(generation.prompt_ids)


class ChunkReader:
    """Turns one reply's bytes into chunks. The last token is held back until `end`, because the usage follows it."""

    def __init__(
        self, prompt_tokens: int, encode: Callable[[str], list[int]], *, suspect: bool = False, top: bool = False
    ) -> None:
        """`top` says whether the request asked for `top_logprobs`."""
        self._prompt_tokens = prompt_tokens
        self._encode = encode
        self._suspect = suspect
        self._unread = [b"\n"]
        """The unfinished line, after the line break by which `_EVENT` finds its start."""
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._wants_top = top
        self._top: list[dict[int, float]] = []
        self._finish_reason: str | None = None
        self._cached = 0
        self._routed_experts: str | None = None
        self.tokens = 0
        self.label_spans: list[LabelSpan] | None = None
        """They come with the last token or with an abort, and only on the generate route."""

    def feed(self, part: bytes, *, hold: bool = False) -> Chunk | None:
        """Take the next bytes of a stream. Events that arrive together are parsed at once, and make one chunk.

        With `hold`, their tokens are kept for a later chunk.
        """
        self._unread.append(part)
        if b"\n" not in part:
            return None
        lines, _, rest = b"".join(self._unread).rpartition(b"\n")
        self._unread = [b"\n", rest]
        self._take(decode(_without_prompt(b"[%b]" % b",".join(_EVENT.findall(lines))), _Events))
        if hold or not self._ids or self._finish_reason:
            return None
        chunk = Chunk(self._ids, self._logprobs, finish_reason=None, suspect=self._suspect, top_logprobs=self._top)
        self._ids, self._logprobs, self._top = [], [], []
        return chunk

    def read(self, raw: bytes) -> None:
        """Take a whole response."""
        self._take([decode(_without_prompt(raw), CompletionResponse)])

    def end(self) -> Chunk:
        if self._finish_reason is None:
            raise BadResponse("ended a reply early", 502)
        return Chunk(
            self._ids, self._logprobs, self._finish_reason, self._cached, self._suspect, self._top, self._routed_experts
        )

    def _take(self, answers: list[CompletionResponse]) -> None:
        for answer in answers:
            if answer.error:
                raise _failure(answer.error)
            if answer.choices:
                self._add(answer.choices[0])
            if usage := answer.usage:
                self._suspect |= usage.completion_tokens not in (None, self.tokens)
                self._suspect |= usage.prompt_tokens not in (None, self._prompt_tokens)
                self._cached = (usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens) or 0

    def _add(self, choice: _Choice) -> None:
        if choice.finish_reason:
            self.label_spans = choice.weight_versions
            self._routed_experts = choice.routed_experts
            self._finish_reason = _finish_reason(choice.finish_reason)
        ids, given = choice.token_ids or [], choice.logprobs or _NO_LOGPROBS
        logprobs: list[Any] = [one.logprob for one in given.content] if given.content else given.token_logprobs or []
        if choice.token_ids is None and choice.text:
            ids, self._suspect = self._encode(choice.text), True
        if len(logprobs) != len(ids):
            logprobs, self._suspect = [None] * len(ids), True
        if None in logprobs:
            logprobs = [math.nan if logprob is None else logprob for logprob in logprobs]
        if self._wants_top and ids:
            self._top += _top_logprobs(given, len(ids))
        self._ids += ids
        self._logprobs += logprobs
        self.tokens += len(ids)


def _failure(error: Any) -> BadResponse:
    error = error if isinstance(error, dict) else {"message": error}
    detail = str(error.get("message"))[:500]
    return BadResponse(f"failed while generating ({detail})", 400 if error.get("code") == 400 else 500, detail)


def _finish_reason(reason: str) -> str:
    if reason == "abort":
        raise BadResponse("aborted a generation", 503)
    if reason == "error":
        raise BadResponse("failed while generating", 500)
    return "stop" if reason == "stop" else "length"


def _without_prompt(raw: bytes) -> bytes:
    """vLLM sends the prompt's ids back, and even skipping over them takes a parser milliseconds for a long prompt."""
    start = raw.find(_ECHOED_PROMPT)
    if start < 0:
        return raw
    return raw[: start + len(_ECHOED_PROMPT)] + raw[raw.find(b"]", start) :]


def _top_logprobs(logprobs: _Logprobs, tokens: int) -> list[dict[int, float]]:
    try:
        if logprobs.content:
            listed = [msgspec.json.decode(one.top_logprobs, type=list[_Candidate]) for one in logprobs.content]
            by_id = [{candidate.token_id: candidate.logprob for candidate in top} for top in listed]
        else:
            named = msgspec.json.decode(logprobs.top_logprobs, type=list[dict[str, float]])
            by_id = [{int(name.removeprefix("token_id:")): value for name, value in top.items()} for top in named]
    except (msgspec.DecodeError, ValueError):
        by_id = []
    if len(by_id) != tokens:
        raise BadResponse("does not return top_logprobs by token id for each token", 502)
    return by_id
