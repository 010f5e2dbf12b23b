"""The trainer. `tree_logprobs` is its one public name."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .tree import tree_logprobs

__all__ = ["tree_logprobs"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which a command that only prints its help should not pay.
    if name == "tree_logprobs":
        from .tree import tree_logprobs

        return tree_logprobs
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
