"""The top level of `forgeway.toml`."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, SecretStr, field_validator

from ..types import PINNED_PREFIX, POLICY
from .engine import EngineSettings
from .gateway import GatewaySettings
from .reward import RewardSettings
from .running import SettingsFile, dotted
from .section import Section
from .track import TrackSettings
from .train import BUILT_IN_LOSSES, TrainSettings
from .upstreams import UpstreamSettings
from .window import WindowSettings


class Settings(Section):
    model: str = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    """The model to train: a Hugging Face name or a folder."""
    experiment: str = "default"
    """Names the Postgres schema (`default` is `public`), the weights folder and the adapters."""
    home: Path = Field(default=Path(".forgeway"), validate_default=True)
    """The folder for weights, logs, keys and the embedded database."""
    database_url: SecretStr | None = None
    """A `postgresql://` URL, version 15 or later. Absent: the embedded Postgres."""
    admin_key: SecretStr | None = None
    """The key for the control API, which opens groups and posts rewards. Absent: generated into `home`."""
    agent_key: SecretStr | None = None
    """The key of agents that have no episode key. Required unless the gateway listens on loopback only."""

    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    window: WindowSettings = Field(default_factory=WindowSettings)
    reward: RewardSettings = Field(default_factory=RewardSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    track: TrackSettings = Field(default_factory=TrackSettings)
    upstreams: dict[str, UpstreamSettings] = Field(default={})
    """Other providers' models, by the name that calls ask for. Each is a table `[upstreams.NAME]`."""

    _file: SettingsFile = PrivateAttr(default_factory=SettingsFile)

    @property
    def file(self) -> SettingsFile:
        return self._file

    def read_from(self, file: SettingsFile) -> Self:
        settings = self.model_copy()
        settings._file = file
        return settings

    def report(self) -> dict[str, Any]:
        """The settings that shape an experiment, and the digests of those that the file gave. It holds no secret."""
        tables = self.model_dump(
            mode="json",
            include={"train", "reward", "window", "gateway"},
            exclude={"gateway": {"host", "port", "workers", "public_url"}},
        )
        values = dotted(tables)
        digests = {key: digest for key, digest in self._file.digests.items() if key in values}
        return {"values": values, "file": digests, "key_variables": self.upstream_key_variables}

    @field_validator("experiment")
    @classmethod
    def _names_a_schema(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,47}", name):
            raise ValueError("use at most 48 letters, digits, - and _, starting with a letter or digit")
        if name in ("public", "information_schema") or name.startswith("pg_"):
            raise ValueError("Postgres keeps this schema name for itself; choose another")
        return name

    @field_validator("upstreams")
    @classmethod
    def _leaves_the_policy_its_names(cls, upstreams: dict[str, UpstreamSettings]) -> dict[str, UpstreamSettings]:
        for name in upstreams:
            if name == POLICY or name.startswith(PINNED_PREFIX):
                raise ValueError(f"{name!r} names the model that is trained; give the upstream another name")
        return upstreams

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @field_validator("database_url", "admin_key", "agent_key", mode="before")
    @classmethod
    def _empty_is_absent(cls, secret: object) -> object:
        return secret or None

    @property
    def upstream_key_variables(self) -> list[str]:
        return [upstream.api_key_env for upstream in self.upstreams.values() if upstream.api_key_env]

    @property
    def distills(self) -> bool:
        """Whether the loss learns from a teacher. Every group then has something to teach, whatever its rewards."""
        has_teacher = self.train.reference_model not in (None, self.model)
        return has_teacher and (self.train.kl_weight > 0 or self.train.loss not in BUILT_IN_LOSSES)

    @property
    def db_schema(self) -> str:
        return "public" if self.experiment == "default" else self.experiment

    @property
    def weights_dir(self) -> Path:
        return self.home / "weights" / self.experiment

    @property
    def logs_dir(self) -> Path:
        return self.home / "logs" / self.experiment
