"""Anthropic's Messages API."""

from .request import read, read_earlier

__all__ = ["read", "read_earlier"]
