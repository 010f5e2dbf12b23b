"""The plan before a run: what the engine and the trainer will need, calculated from the model's config alone.

It needs no GPU, no weights and no torch.
"""

from .cards import Cards, Cluster
from .findings import plan

__all__ = ["Cards", "Cluster", "plan"]
