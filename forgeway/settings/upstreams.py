"""The `[upstreams.NAME]` tables."""

from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from .section import Section


class UpstreamSettings(Section):
    url: str
    """The provider's base URL, which usually ends in `/v1`. Calls that ask for the model NAME are sent there."""
    model: str | None = Field(default=None, min_length=1)
    """The model's name at the provider. Absent: NAME."""
    api_key_env: str | None = None
    """The name of the gateway's environment variable that holds the provider's key. Absent: no key is sent."""
    protocol: Literal["chat", "responses", "messages"] = "chat"
    """What the provider speaks. `chat` serves clients of all three protocols; the others serve only their own."""
    timeout_seconds: float = Field(default=300, gt=0, le=86_400)
    """How long the provider may take over an unstreamed reply, or between two events of a stream."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The field that carries the reply's limit when a Responses or Messages request is translated into chat."""

    @field_validator("url")
    @classmethod
    def _is_base_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write an http:// or https:// URL, such as https://provider.example/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("write the base URL with no password or query, and give the key through api_key_env")
        return url.rstrip("/")

    @field_validator("api_key_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not name.isidentifier():
            raise ValueError("write the name of the variable that holds the key, such as JUDGE_KEY, and not the key")
        return name
