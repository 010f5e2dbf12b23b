"""Which version a call gets, whether it may be trained on, and so how it is sampled. Pure.

The trainer must score the distribution that was sampled. It can follow a temperature and a JSON schema, but not
truncation, penalties or greedy decoding; so a call that may be trained runs with those off.
"""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from forgeway import jsontext
from forgeway.hub.grammar import with_options
from forgeway.pool import EpisodeState
from forgeway.settings import Settings
from forgeway.types import PINNED_PREFIX, POLICY

from ..conversation import Refusal, Request

_MIN_TEMPERATURE = 0.01
"""vLLM raises any temperature above 0 to this, without saying so."""
_NEUTRAL: dict[str, Any] = {"top_p": 1.0, "top_k": -1, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_FIXED = {"min_p": 0.0, "repetition_penalty": 1.0}
_MASKED_LOGPROB = -9000.0
"""vLLM writes -9999 for a token that could not have been drawn."""


def check_model(name: str, settings: Settings) -> None:
    patterns = settings.gateway.trained_models
    if name.startswith(PINNED_PREFIX):
        tag = name.removeprefix(PINNED_PREFIX)
        if tag == "live" or (tag.isascii() and tag.isdigit() and len(tag) <= 9):
            return
        message = f"{name!r} names no version; use policy@live, or a number such as policy@0"
    elif any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns):
        return
    else:
        message = f"the model {name!r} is not in gateway.trained_models {patterns}; use one of those, or policy@live"
    raise Refusal(404, "model_not_found", message, param="model")


def plan(request: Request, episode: EpisodeState | None, *, trains_schemas: bool) -> tuple[int | None, str | None]:
    """Return the version, where None is the live one, and the reason not to train on the call, if there is one."""
    if request.model.startswith(PINNED_PREFIX):
        tag = request.model.removeprefix(PINNED_PREFIX)
        return (None if tag == "live" else int(tag)), "pinned"
    if episode is not None and episode.only_policy and request.model != POLICY:
        return episode.pinned_version, "other_model"
    if episode is not None and episode.split == "eval":
        return episode.pinned_version, "eval"
    return None, ("grammar" if reply_schema(request) is not None and not trains_schemas else None)


def reply_schema(request: Request) -> dict[str, Any] | None:
    """The schema that the reply must follow. It describes an answer, so a required tool call is free of it."""
    return None if request.tool_choice == "required" else request.sampling.json_schema


def schema_rules_out_tools(request: Request) -> bool:
    """Whether the client offers tools that the model cannot call, because a schema holds from the first token on."""
    return bool(request.tools) and request.tool_choice == "auto" and reply_schema(request) is not None


def schema_text(request: Request, *, trains_schemas: bool) -> str | None:
    """The JSON schema as the engine gets it, and the trainer after it."""
    schema = reply_schema(request)
    if schema is None:
        return None
    return jsontext.jsonb(with_options(schema) if trains_schemas else schema)


def values(
    request: Request, schema: str | None, *, trained: bool, room: int, settings: Settings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the sampling parameters for the engine, and those of the client's that were overridden.

    Every parameter is given, so that the defaults in a checkpoint's generation config never apply.
    """
    sampling = request.sampling
    asked = {name: getattr(sampling, name) for name in (*_NEUTRAL, "temperature", "seed", "max_tokens")}
    asked = {name: value for name, value in asked.items() if value is not None}
    if trained:
        # The seed is dropped too: an agent that always sends the same one would make a group's episodes identical.
        used = {**_NEUTRAL, "temperature": max(sampling.temperature or settings.train.temperature, _MIN_TEMPERATURE)}
    else:
        used = {**_NEUTRAL, "temperature": 1.0, **asked}
    used |= _FIXED | {"max_tokens": min(sampling.max_tokens or room, room)}
    # Drop stop strings with a lone surrogate. They can never match, and the engine's error would count as its failure.
    if stops := [stop for stop in sampling.stop if not any("\ud800" <= letter <= "\udfff" for letter in stop)]:
        used["stop"] = stops
    if schema is not None:
        used["structured_outputs"] = {"json": jsontext.loads(schema)}
    overridden = request.overridden | {name: value for name, value in asked.items() if used.get(name) != value}
    if schema_rules_out_tools(request):
        overridden["tool_choice"] = request.tool_choice
    return used, overridden


def usable(logprobs: Sequence[float]) -> bool:
    """Whether these can be the logprobs of tokens that were really sampled."""
    return bool(logprobs) and math.isfinite(sum(logprobs)) and min(logprobs) > _MASKED_LOGPROB and max(logprobs) < 1e-3
