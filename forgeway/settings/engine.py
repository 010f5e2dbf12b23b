"""The `[engine]` table."""

from pydantic import Field

from .section import Section


class EngineSettings(Section):
    urls: list[str] = Field([])
    """The vLLM servers to sample from. Absent: the built-in engine."""
    port: int = Field(8401, ge=1, le=65535)
    """The port of the built-in engine, which listens on loopback."""

    @property
    def addresses(self) -> list[str]:
        return [url.rstrip("/").removesuffix("/v1") for url in self.urls] or [f"http://127.0.0.1:{self.port}"]
