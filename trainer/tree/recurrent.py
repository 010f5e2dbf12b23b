"""Gated delta-net layers (Qwen3-Next, Qwen3.5) on a forest: each segment starts from the state that its parent left.

The layer's own forward does the work, once a segment, as if continuing from a cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .shape import Shape


def can_fork(module: nn.Module) -> bool:
    """A guess by name; the self-check has the last word."""
    return type(module).__name__.endswith("GatedDeltaNet")


def forked_forward(forward: Callable[..., Tensor], shape: Shape, /, hidden_states: Tensor, **_: Any) -> Tensor:
    fork_before = dict(zip(shape.starts, shape.forks, strict=True))
    state_after = {-1: _State()}
    outputs = []
    pieces = hidden_states.split([stop - start for start, stop, _ in shape.segments], dim=1)
    for (start, stop, _end), piece in zip(shape.segments, pieces, strict=True):
        state = state_after[stop - 1] = replace(state_after[fork_before.get(start, start - 1)])
        outputs.append(forward(piece, cache=state))
    return torch.cat(outputs, dim=1)


@dataclass
class _State:
    """What the layer uses of transformers' `Cache`. That one writes in place, so gradients could not pass through."""

    recurrent: Tensor | None = None
    conv_inputs: Tensor | None = None

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.recurrent

    def update_recurrent_state(self, state: Tensor, *_: Any, **__: Any) -> None:
        self.recurrent = state

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """None keeps the layer off its in-place path for single tokens."""

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        if self.conv_inputs is not None:
            inputs = torch.cat([self.conv_inputs, inputs], dim=-1)
        self.conv_inputs = inputs[..., -conv_kernel_size:]
        return inputs
