"""A reply's logprobs, in the form that both of OpenAI's protocols use."""

import math
from typing import Any

from ..conversation import TokenLogprob

_UNKNOWN = -9999.0
"""JSON has no NaN, and this is the protocols' value for a logprob that is not known."""


def entries(tokens: list[TokenLogprob]) -> list[dict[str, Any]]:
    return [_entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in tokens]


def _entry(token: TokenLogprob) -> dict[str, Any]:
    logprob = token.logprob if math.isfinite(token.logprob) else _UNKNOWN
    return {"token": token.text, "bytes": list(token.text.encode()), "logprob": logprob}
