"""Tree attention as a transformers attention implementation.

A model asks for a mask for each kind of layer and hands it to its attention function. Our "mask" is the tree attention
itself. So a layer's window comes from where the model's own attention gets it, and a model that computes with its mask
fails loudly instead of attending across branches.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from .flex import FlexAttention
from .recurrent import can_fork, forked_forward
from .segments import SegmentAttention
from .shape import Shape
from .swap import Unsupported, swapped

log = logging.getLogger(__name__)

NAME = "forgeway_tree"
Attention = SegmentAttention | FlexAttention

# Arguments that transformers' own eager attention does not act on either.
_IDLE_ARGUMENTS = {"sliding_window", "position_ids", "cache_position", "logits_to_keep"}
# Where transformers and torch's `checkpoint_wrapper` keep the function that checkpoints a layer.
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")

_attention_for: ContextVar[Callable[[int | None], Attention]] = ContextVar("attention_for")


@contextmanager
def tree_layers(model: nn.Module, shape: Shape, kind: type[Attention], device: torch.device) -> Iterator[None]:
    """Inside, the model reads its one row as a forest. So do its layers when a later backward recomputes them."""
    modules = list(model.modules())
    configs = {id(c): c for module in modules if isinstance(c := vars(module).get("config"), PreTrainedConfig)}
    recurrent = [module for module in modules if can_fork(module)]
    longest = int(shape.lengths.max())

    @cache
    def attention_for(window: int | None) -> Attention:
        return kind(shape, window if window is not None and window < longest else None, device)

    @contextmanager
    def switched() -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_attention_for.reset, _attention_for.set(attention_for))
            for config in configs.values():
                # The public setter also overwrites sub-configs, whose own values could then not be put back.
                stack.enter_context(swapped(config, "_attn_implementation_internal", NAME))
            for module, forward in zip(recurrent, forked, strict=True):
                stack.enter_context(swapped(module, "forward", forward))
            yield

    def checkpoint(original: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with switched():
                return layer(*args, **kwargs)

        return original(run, *args, **kwargs)

    forked = [partial(forked_forward, module.forward, shape) for module in recurrent]
    with switched(), ExitStack() as stack:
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
) -> Attention | None:
    # The rule is tried past both the forest and the window, where sliding and attending in chunks first differ.
    far = max(q_length, local_size or 0) + 4
    keys, zero = torch.arange(far + 2, device=device), torch.zeros((), dtype=torch.long, device=device)
    queries = keys[[1, far - 1, far], None]
    expected = (keys <= queries) & (queries - keys < (local_size or far + 1))
    if not torch.equal(mask_function(zero, zero, queries, keys), expected):
        return None  # refused only if a layer uses it: some models also build masks for layers that they lack
    return _attention_for.get()(local_size)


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
    if not isinstance(attention_mask, Attention):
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
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    out = attention_mask(query, key, value, scale=scale, softcap=softcap, sinks=s_aux)
    return out.transpose(1, 2).contiguous(), None


@cache
def _warn_of_dropout() -> None:
    log.warning("the model's attention dropout is not applied on prefix trees, just as it is not when sampling")


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
