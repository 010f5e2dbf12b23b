"""The `[gateway]` table."""

from typing import Any, Literal

from pydantic import Field

from .section import Section


class GatewaySettings(Section):
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback address needs `agent_key`."""
    port: int = Field(default=8400, ge=1, le=65535)
    """The port to listen on."""
    workers: int = Field(default=1, ge=1, le=256)
    """Gateway processes that share the port. Each uses at most one core, and up to 13 database connections."""
    public_url: str | None = Field(default=None, pattern=r"^https?://.+")
    """The gateway's address as agents reach it, for each episode's `base_url`. Absent: the address that was called."""
    trained_models: list[str] = Field(default=["*"], min_length=1)
    """Model names (shell patterns) that get the live version and are trained on. Other names get 404. Under the default,
    an episode that asks for `policy` trains only on that name."""
    reasoning: Literal["keep", "template"] = "keep"
    """`keep` leaves earlier reasoning in the context; `template` drops it where the chat template does."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """Extra variables for the chat template, such as `enable_thinking`."""
    images: Literal["refuse", "placeholder"] = "refuse"
    """`refuse` answers a request that holds an image with 400; `placeholder` gives the model a note in its place."""
    promote: Literal["auto", "manual"] = "auto"
    """`auto` serves each version once the engines have verified it; `manual` waits for `forgeway promote`."""
