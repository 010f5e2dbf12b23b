"""Anthropic Messages."""

from typing import Any

from .reply import MessagesExchange
from .request import read_request


def read(raw: dict[str, Any]) -> MessagesExchange:
    return MessagesExchange(read_request(raw))
