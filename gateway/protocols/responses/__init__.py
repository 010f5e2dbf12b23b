"""OpenAI Responses."""

from typing import Any

from .reply import ResponsesExchange
from .request import read_request


def read(raw: dict[str, Any]) -> ResponsesExchange:
    return ResponsesExchange(*read_request(raw))
