"""The fields that would change a reply, but that the gateway does not follow. None of them passes in silence.

The readers list them in `Request.overridden`, and the call is then refused. The exceptions are those that common clients
send on their defaults, or that shape sampling as `top_p` does: these are served, and the call records them. vLLM's own
fields are here too, since agents that were written against it send them.
"""

from collections.abc import Collection
from typing import Any

from ..conversation import Request
from .reading import unsupported

_LEAVE_OUT = "Leave it out"
_JSON_SCHEMA = ("structured output other than a JSON schema", "Ask for a JSON schema")
_REFUSED = {
    "top_logprobs": ("logprobs in this protocol", "Use chat completions"),
    "prompt_logprobs": ("the logprobs of the prompt", _LEAVE_OUT),
    "bad_words": ("a ban on words", _LEAVE_OUT),
    "allowed_token_ids": ("a list of allowed tokens", _LEAVE_OUT),
    "min_tokens": ("a least length of the reply", _LEAVE_OUT),
    "ignore_eos": ("sampling past the end of a turn", _LEAVE_OUT),
    "use_beam_search": ("beam search", _LEAVE_OUT),
    "stop_token_ids": ("stop tokens of the client's", "Use stop strings"),
    "echo": ("a reply that repeats the prompt", _LEAVE_OUT),
    "return_token_ids": ("token ids in this protocol", "Use chat completions, or read them from the calls view"),
    "truncate_prompt_tokens": ("a truncated prompt", "Shorten the history in the client"),
    "chat_template": ("a chat template of the client's", "Put it in the model's folder"),
    "moderation": ("moderation", _LEAVE_OUT),
    "container": ("hosted containers", _LEAVE_OUT),
    **dict.fromkeys(("guided_regex", "guided_choice", "guided_grammar"), _JSON_SCHEMA),
    **{f"structured_outputs.{kind}": _JSON_SCHEMA for kind in ("regex", "choice", "grammar", "structural_tag")},
}
_OVERRIDDEN: dict[str, Any] = {
    "reasoning_effort": None,
    "reasoning.effort": None,
    "thinking.type": None,
    "thinking.budget_tokens": None,
    "output_config.effort": None,
    "verbosity": None,
    "text.verbosity": None,
    "context_management": None,
    "truncation": "disabled",
    "store": True,
    "logit_bias": {},
    "min_p": 0,
    "repetition_penalty": 1,
    "structured_outputs.whitespace_pattern": None,
    "structured_outputs.disable_any_whitespace": False,
    "structured_outputs.disable_additional_properties": False,
}
"""By path, with the value that asks for what the gateway does anyway."""
_VALUE_CHARACTERS = 64


def refuse_unsupported(request: Request) -> None:
    for path in request.overridden:
        if path in _REFUSED:
            raise unsupported(path, *_REFUSED[path])


def overridden(body: dict[str, Any], nested: dict[str, bool], followed: Collection[str] = ()) -> dict[str, Any]:
    """The fields of a request that are not followed, by path.

    `nested` says which ones the reader found inside its lists, and `followed` which ones it follows, unlike other readers.
    """
    found: dict[str, Any] = {path: True for path, present in nested.items() if present}
    for path in _REFUSED:
        if (value := _value_at(path, body)) and path not in followed:
            found[path] = _recorded(value)
    for path, neutral in _OVERRIDDEN.items():
        if (value := _value_at(path, body)) not in (None, neutral):
            found[path] = _recorded(value)
    return found


def _value_at(path: str, body: dict[str, Any]) -> Any:
    name, _, inner = path.partition(".")
    value = body.get(name)
    if inner:
        return value.get(inner) if isinstance(value, dict) else None
    return value


def _recorded(value: Any) -> Any:
    """Every call stores this, so a large value is only noted as given."""
    if isinstance(value, str):
        return value[:_VALUE_CHARACTERS]
    if isinstance(value, int | float) and abs(value) < 2**63:
        return value
    return True
