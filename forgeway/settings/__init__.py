"""Typed settings, one module per table of `forgeway.toml`. The keys are public; these classes are private."""

from .engine import EngineSettings
from .gateway import GatewaySettings
from .load import as_environment, load_settings
from .reward import RewardSettings
from .root import Settings
from .train import TrainSettings
from .window import WindowSettings

__all__ = [
    "EngineSettings",
    "GatewaySettings",
    "RewardSettings",
    "Settings",
    "TrainSettings",
    "WindowSettings",
    "as_environment",
    "load_settings",
]
