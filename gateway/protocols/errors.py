"""A refusal in each vendor's shape."""

from typing import Any

from ..conversation import Refusal

OVERFLOW = "context_length_exceeded"

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


def openai_error(refusal: Refusal) -> dict[str, Any]:
    body = {"error": _error(refusal, _OPENAI_TYPES, server_fault="server_error")}
    # With this field the body is the one that every scaffold which compacts is known to recognise.
    return {"type": "error", **body} if refusal.code == OVERFLOW else body


def anthropic_error(refusal: Refusal) -> dict[str, Any]:
    return {"type": "error", "error": _error(refusal, _ANTHROPIC_TYPES, server_fault="api_error")}


def _error(refusal: Refusal, types: dict[int, str], *, server_fault: str) -> dict[str, Any]:
    return {
        "type": types.get(refusal.status, server_fault if refusal.status >= 500 else "invalid_request_error"),
        "message": refusal.message,
        "param": refusal.param or ("messages" if refusal.code == OVERFLOW else None),
        "code": refusal.code,
    }
