"""Typed settings, one module per table of `forgeway.toml`. The keys are public; these classes are private."""

from .engine import EngineSettings
from .gateway import GatewaySettings
from .load import as_environment, load_settings
from .reward import RewardSettings
from .root import Settings
from .train import TrainSettings
from .upstreams import UpstreamSettings
from .window import WindowSettings

__all__ = [
    "EngineSettings",
    "GatewaySettings",
    "RewardSettings",
    "Settings",
    "TrainSettings",
    "UpstreamSettings",
    "WindowSettings",
    "as_environment",
    "load_settings",
]
