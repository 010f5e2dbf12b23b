"""`forgeway doctor`: the set-up is judged by what it does, and each finding names its fix. Private."""

from .command import doctor

__all__ = ["doctor"]
