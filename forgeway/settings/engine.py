"""The `[engine]` table."""

from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator

from .section import Section


def engine_address(url: str) -> str:
    """A server's root URL, without the trailing slash or `/v1` that users often add."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.port != 0 and parts.hostname and parts.scheme in ("http", "https")
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment or not url.isprintable() or " " in url.strip():
        raise ValueError("write each engine as http://HOST:PORT")
    if parts.username is not None:
        raise ValueError("leave the password out of an engine's URL; set engine.api_key")
    return url.strip().rstrip("/").removesuffix("/v1")


class EngineSettings(Section):
    urls: list[str] = Field(default=[])
    """The vLLM servers to sample from. Absent: the built-in engine."""
    prefill_urls: list[str] = Field(default=[])
    """vLLM servers that only prefill long prompts, and transfer the KV cache to the servers that decode."""
    urls_file: Path | None = None
    """A file of more servers, one per line, as `URL` or `prefill URL`. Edits apply within a second, with no restart."""
    api_key: SecretStr | None = None
    """The servers' `--api-key`."""
    port: int = Field(default=8401, ge=1, le=65535)
    """The port of the built-in engine, which listens on loopback."""
    wait_seconds: float = Field(default=60, gt=0, le=1e9)
    """How long a call waits for an engine that is down before it gets 503. Waiting for a weight swap does not count."""
    hang_seconds: float | None = Field(default=None, ge=0.1, le=1e9)
    """An engine that samples no token for this long counts as hung. If unset: 60 for vLLM, 900 for the built-in one."""
    shared_cache: bool = False
    """Whether the servers share one KV cache, so that any of them can fetch a prefix that another computed."""
    prefill_min_tokens: int = Field(default=1024, ge=0)
    """A call goes through a prefill server if at least this many prompt tokens are not cached on its own server."""
    probe_tolerance: float = Field(default=0.2, gt=0)
    """A version is served only if the engine's logprobs differ from the trainer's by at most this on average."""

    @field_validator("urls", "prefill_urls")
    @classmethod
    def _are_servers(cls, urls: list[str]) -> list[str]:
        for url in urls:
            engine_address(url)
        return urls

    @field_validator("api_key", "urls_file", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: object) -> object:
        return value or None

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not (key.get_secret_value().isascii() and key.get_secret_value().isprintable()):
            raise ValueError("use printable ASCII, with no line break")
        return key

    @property
    def built_in(self) -> bool:
        return not self.urls and self.urls_file is None

    @property
    def addresses(self) -> list[str]:
        return [f"http://127.0.0.1:{self.port}"] if self.built_in else [engine_address(url) for url in self.urls]
