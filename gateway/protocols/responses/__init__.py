"""OpenAI's Responses API."""

from .request import read, read_earlier

__all__ = ["read", "read_earlier"]
