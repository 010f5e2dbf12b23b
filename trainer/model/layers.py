"""Runs a decoder's layers: compiled or not, and with their activations kept, recomputed or moved to the host.

Each block of a layer (attention, MLP, norm) is compiled by itself, inside the checkpoint and inside FSDP's hooks. So
all layers share a few graphs, and neither the forest's size nor the way of saving memory compiles anything anew.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..tree.attention import current_forest
from ..tree.fast_paths import canonical, compiled
from ..tree.recompute import Store, checkpoint_keeping_attention, on_device, on_host
from ..tree.routes import RowRoutes, current_routes, current_routes_by_tile, routed

MLP_TILE = 8192
"""Tokens. A tile's products are still large enough to keep a GPU busy."""
MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe")


@dataclass(frozen=True)
class Checkpointing:
    """How a forward saves memory. The counts are of the first layers, whose activations are held the longest."""

    recomputed: int = 0
    """Layers that hold only their input and their attention's output, and compute the rest again in backward."""
    tiled: bool = False
    """Whether the MLP runs on a tile of tokens at a time, in forward and in backward."""
    offloaded: int = 0
    """Recomputed layers that hold even that in host memory."""


@dataclass(frozen=True)
class LayerCall:
    """One layer with the arguments that the model gave it, apart from the hidden states."""

    layer: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, hidden: Tensor) -> Any:
        return self.forward(hidden, *self.args, **self.kwargs)


class Layers:
    def __init__(self, decoder: nn.Module) -> None:
        self.modules = _outermost_layers(decoder)
        self.checkpointing = Checkpointing()
        self.is_compiled = False
        self.keeps_attention = True
        self.can_tile = True
        self.tile = MLP_TILE
        self.most_tokens: int | None = None
        """The most that any rank has in this forward. It sets the number of tiles, which may each make collectives."""
        self._interceptor: Callable[[LayerCall, Tensor], Any] | None = None
        for index, layer in enumerate(self.modules):
            vars(layer)["forward"] = partial(self._run_layer, index, layer.forward)
            for name, block in layer.named_children():
                if any(True for _ in block.parameters()) and not isinstance(block, nn.ModuleList):
                    run = self._run_mlp if name in MLP_NAMES else self._run_block
                    vars(block)["forward"] = partial(run, block)

    @contextmanager
    def intercepted(self, interceptor: Callable[[LayerCall, Tensor], Any]) -> Iterator[None]:
        """Inside, `interceptor(call, hidden states)` stands in for each layer, while FSDP has its weights gathered."""
        self._interceptor = interceptor
        try:
            yield
        finally:
            self._interceptor = None

    def recomputed(self, call: LayerCall, hidden: Tensor, store: Store) -> Any:
        """Run the layer under a checkpoint, which holds what it needs for backward in `store`."""
        in_forest, routes = current_forest(), current_routes()

        def run(hidden: Tensor) -> Any:
            with in_forest(), routed(routes):
                return call(hidden)

        return checkpoint_keeping_attention(run, hidden, store, keep=self.keeps_attention)

    def _run_layer(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hidden, rest = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), ())
        call = LayerCall(self.modules[index], forward, rest, kwargs)
        if self._interceptor is not None:
            return self._interceptor(call, hidden)
        if not torch.is_grad_enabled():
            return call(hidden)
        if self.is_compiled and not hidden.requires_grad:  # so that the first layer needs no graphs of its own
            hidden = hidden.detach().requires_grad_()
        if index >= self.checkpointing.recomputed:
            return call(hidden)
        return self.recomputed(call, hidden, on_host if index < self.checkpointing.offloaded else on_device)

    def _run_block(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(block).forward
        hidden = args[0] if args else kwargs.get("hidden_states")
        # Forwards without gradients, and those of one token, are too few to be worth graphs of their own.
        if self.is_compiled and torch.is_grad_enabled() and isinstance(hidden, Tensor) and hidden.shape[-2] > 1:
            return compiled(forward)(block, *map(_canonical, args), **{k: _canonical(v) for k, v in kwargs.items()})
        return forward(block, *args, **kwargs)

    def _run_mlp(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.checkpointing.tiled and self.can_tile and len(args) == 1 and not kwargs):
            return self._run_block(block, *args, **kwargs)
        hidden, tokens = args[0], args[0].shape[-2]
        count = math.ceil((self.most_tokens or tokens) / self.tile)
        if tokens < count:  # not every MLP can run on an empty tile
            hidden = nn.functional.pad(hidden, (0, 0, 0, count - tokens))
        sizes = [(hidden.shape[-2] + index) // count for index in range(count)]  # as equal as can be
        outputs = [
            checkpoint(partial(self._run_tile, block, routes), tile, use_reentrant=False, preserve_rng_state=False)
            for tile, routes in zip(hidden.split(sizes, dim=-2), current_routes_by_tile(sizes), strict=True)
        ]
        joined = torch.cat([output if isinstance(output, Tensor) else output[0] for output in outputs], dim=-2)
        if tokens < count:
            joined = joined[..., :tokens, :]
        # Some mixtures of experts also return their router's scores, which the layer drops.
        return joined if isinstance(outputs[0], Tensor) else (joined, *outputs[0][1:])

    def _run_tile(self, block: nn.Module, routes: RowRoutes | None, tile: Tensor) -> Any:
        with routed(routes):
            return self._run_block(block, tile)


def _canonical(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_canonical, argument))
    return canonical(argument) if isinstance(argument, Tensor) else argument


def _outermost_layers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [layer for child in module.children() for layer in _outermost_layers(child)]
