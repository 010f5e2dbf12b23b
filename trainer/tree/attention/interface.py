"""Tree attention as a transformers attention implementation.

A model asks for a mask for each kind of layer and hands it to its attention function. Our "mask" is the tree attention
itself. So a layer's window comes from where the model's own attention gets it, and a model that computes with its mask
fails loudly instead of attending across branches.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from ..context_parallel import ContextGroup
from ..fast_paths import canonical
from ..patching import Unsupported, swapped
from ..shape import Shape
from .backend import Backend, LayerKind
from .recurrent import ForkedLayers

log = logging.getLogger(__name__)

NAME = "forgeway_tree"
BackendChoice = Callable[[Shape, LayerKind], type[Backend]]

# Arguments that transformers' own eager attention does not act on either.
_IDLE_ARGUMENTS = {"sliding_window", "position_ids", "cache_position", "logits_to_keep"}
# Where transformers and torch's `checkpoint_wrapper` keep the function that checkpoints a layer.
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")

_current: ContextVar["_ForestLayers | None"] = ContextVar("forest", default=None)


class _ForestLayers:
    """A model's layers, set up for one forest."""

    def __init__(self, modules: list[nn.Module], shape: Shape, choose: BackendChoice, context: ContextGroup) -> None:
        self.tokens = len(shape.positions)
        self.context = context
        self._shape = shape
        self._choose = choose
        self._backends: dict[LayerKind, Backend] = {}
        configs = (vars(module).get("config") for module in modules)
        self._configs = {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}
        self._recurrent = ForkedLayers(modules, shape)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack, self._recurrent.entered():
            stack.callback(_current.reset, _current.set(self))
            for config in self._configs.values():
                # The public setter also overwrites sub-configs, whose own values could then not be put back.
                stack.enter_context(swapped(config, "_attn_implementation_internal", NAME))
            yield

    def backend(self, kind: LayerKind) -> Backend:
        if kind not in self._backends:
            # A window that cuts nothing off is left out, which opens the way to faster kernels. A backend is chosen
            # for both cases all the same, so that both are checked and compiled by the first forward.
            options = [(self._choose(self._shape, each), each) for each in (kind, replace(kind, window=None))]
            window_matters = kind.window is not None and kind.window < self._shape.lengths.max()
            backend, effective = options[0] if window_matters else options[1]
            self._backends[kind] = backend(self._shape, effective)
        return self._backends[kind]


class _TreeMask:
    """What a layer gets in place of a mask."""

    def __init__(self, layers: _ForestLayers, window: int | None) -> None:
        self.layers = layers
        self.window = window


def current_forest() -> Callable[[], AbstractContextManager[None]]:
    """A way back into the running forward's forest, for code that recomputes a layer after that forward has ended."""
    layers = _current.get()
    return nullcontext if layers is None else layers.entered


@contextmanager
def tree_layers(model: nn.Module, shape: Shape, choose: BackendChoice, context: ContextGroup) -> Iterator[None]:
    """Inside, the model reads its one row as a forest. So do its layers when a later backward recomputes them."""
    modules = list(model.modules())
    layers = _ForestLayers(modules, shape, choose, context)

    def checkpoint(original: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with layers.entered():
                return layer(*args, **kwargs)

        return original(run, *args, **kwargs)

    with layers.entered(), ExitStack() as stack:
        for module in modules:
            for name in _CHECKPOINTERS:
                if original := vars(module).get(name):
                    stack.enter_context(swapped(module, name, partial(checkpoint, original)))
        yield


def _mask(
    *,
    mask_function: Callable[..., Tensor],
    q_length: int,
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> _TreeMask | None:
    layers = _current.get()
    assert layers is not None
    # The rule is tried past both the forest and the window, where sliding and attending in chunks first differ.
    far = max(q_length, local_size or 0) + 4
    keys, zero = torch.arange(far + 2, device=device), torch.zeros((), dtype=torch.long, device=device)
    queries = keys[[1, far - 1, far], None]
    expected = (keys <= queries) & (queries - keys < (local_size or far + 1))
    if not torch.equal(mask_function(zero, zero, queries, keys), expected):
        return None  # refused only if a layer uses it: some models also build masks for layers that they lack
    return _TreeMask(layers, local_size)


# The backends depend on the forest, so a compiled layer is split here, into a graph before and a graph after.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _TreeMask):
        raise Unsupported("its attention mask is its own, or neither causal nor a sliding window")
    if query.shape[0] != 1 or query.shape[2] != key.shape[2]:
        raise Unsupported("its attention has keys that are not tokens")
    for name, argument in others.items():
        if name not in _IDLE_ARGUMENTS and argument is not None and not isinstance(argument, bool):
            raise Unsupported(f"its attention takes `{name}`")
    if dropout:
        _warn_of_dropout()
    if torch.is_autocast_enabled(query.device.type):  # as torch's own attention does
        query, key, value = (tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in (query, key, value))
    layers = attention_mask.layers
    query, key, value, s_aux = layers.context.to_heads(query, key, value, s_aux, layers.tokens)
    _, heads, _, key_size = query.shape
    kind = LayerKind(
        query.device,
        query.dtype,
        heads=heads,
        key_heads=key.shape[1],
        key_size=key_size,
        value_size=value.shape[3],
        scale=key_size**-0.5 if scaling is None else scaling,
        window=attention_mask.window,
        softcap=softcap,
        has_sinks=s_aux is not None,
    )
    with torch.autocast(query.device.type, enabled=False):
        out = layers.backend(kind)(query, key, value, s_aux)
    return canonical(layers.context.to_tokens(out.transpose(1, 2))), None


@cache
def _warn_of_dropout() -> None:
    log.warning("the model's attention dropout is not applied on prefix trees, just as it is not when sampling")


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
