"""The size of a mixture of experts, from the model's config."""

from types import SimpleNamespace
from typing import NamedTuple

from ..errors import ForgewayError
from ..hub import read_config

_LAYERS = ("num_hidden_layers",)
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


class Mixture(NamedTuple):
    layers: int
    """All of the model's layers, the dense ones too."""
    experts: int
    """In each sparse layer."""
    top_k: int
    """The experts that a token goes to."""

    @classmethod
    def of(cls, config: object) -> "Mixture | None":
        """From the text model's config. None for a dense model."""
        sizes = [_first_size(config, names) for names in (_LAYERS, _EXPERTS, _TOP_K)]
        return cls(*sizes) if all(sizes) else None


def load_mixture(source: str) -> Mixture | None:
    """From config.json, without torch. Also None if that cannot be read here: the model may be only on other machines."""
    try:
        config = read_config(source)
    except ForgewayError:
        return None
    return Mixture.of(SimpleNamespace(**config.get("text_config") or config))


def _first_size(config: object, names: tuple[str, ...]) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
