"""One forward of a model over a forest."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .attention import BackendChoice, tree_layers
from .context_parallel import ContextGroup
from .forest import Forest
from .head import Head, probe_logits
from .patching import Unsupported, swapped
from .routes import RowRoutes, routed
from .shape import Ints, Shape


@dataclass(frozen=True)
class Method:
    """A way to run a model on a forest."""

    attention: BackendChoice | None
    """None: one padded row per branch, under the model's own attention."""
    chunked: bool = True
    """False: the model computes its own logits, whole."""
    compile_head: bool = False
    context: ContextGroup = field(default_factory=ContextGroup)
    """The ranks that share each forward. More than one needs tree attention."""


def decoder_of(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside any wrappers."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel) and module.get_output_embeddings() is not None:
            return module
    raise ValueError(
        f"{type(model).__name__} is not a transformers language model with an output head; "
        "load it with AutoModelForCausalLM"
    )


def device_of(model: nn.Module) -> torch.device:
    """Where the model's input goes."""
    return next(decoder_of(model).get_input_embeddings().parameters()).device


def run(
    model: nn.Module, method: Method, forest: Forest, sources: Ints, finish: Callable[[Head, Tensor, Ints], Tensor]
) -> Tensor:
    """Call the model once, and return a row for each of the tokens at `sources`.

    `finish(head, hidden, own)` makes the rows of those that this rank holds, `sources[own]`, from their hidden states.
    It runs at the very end of the model's forward and its result leaves as the model's output, because FSDP
    gathers the head's weight only for that long, and starts its backward from that output.
    """
    decoder, device, context = decoder_of(model), device_of(model), method.context
    ids, shape = (forest.ids, forest.shape) if forest.tokens else (np.zeros(2, np.int64), Shape(np.arange(2)))
    if method.attention is None:
        rows, tokens = _rows(ids, shape, 0), _rows(np.arange(len(ids)), shape, -1)
        sources = shape.branches_of(sources) * rows.shape[1] + shape.positions[sources]
        arrays = {"input_ids": rows}
    else:
        rows, tokens = context.own_row(ids, 0)[None], context.own_row(np.arange(len(ids)), -1)[None]
        arrays = {
            "input_ids": rows,
            # Some rotary scalings depend on a row's highest position, which must be the forest's on every rank.
            "position_ids": context.own_row(shape.positions, shape.positions.max())[None],
            # Without a padding mask, transformers would take each jump in the positions for the start of a packed row.
            "attention_mask": np.ones_like(rows),
        }
    own, places = context.locate(sources)
    inputs: dict[str, Any] = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    if getattr(decoder.config.get_text_config(), "output_router_logits", False):
        inputs["output_router_logits"] = False  # the auxiliary loss would count a shared token once, not once a call

    head_module = decoder.get_output_embeddings()
    width = head_module.weight.shape[0] if not hasattr(head_module, "out_features") else head_module.out_features
    head_inputs: list[Tensor] = []

    def stand_in(hidden: Tensor) -> Tensor:
        head_inputs.append(hidden)
        return probe_logits(width, hidden.device)

    def apply_head(_module: nn.Module, _args: Any, output: Any) -> None:
        head_swap.close()
        if not method.chunked:
            head, states = Head(nn.Identity()), output.logits
        elif len(head_inputs) == 1:
            head, states = (
                Head.fitted(head_module, width, output.logits, compile=method.compile_head),
                head_inputs.pop(),
            )
        else:
            raise Unsupported("it does not call its output head once")
        if states.shape[:-1] != rows.shape:
            raise Unsupported("it does not give one output for each token")
        hidden = states.flatten(0, 1).index_select(0, torch.from_numpy(places).to(states.device))
        output.logits = context.gather(finish(head, hidden, own), own, len(sources))

    with ExitStack() as stack, ExitStack() as head_swap:
        stack.enter_context(routed(RowRoutes.of(forest, tokens, device)))
        if method.attention is not None:
            stack.enter_context(tree_layers(model, shape, method.attention, context))
        if method.chunked:
            head_swap.enter_context(swapped(head_module, "forward", stand_in))
        stack.enter_context(model.register_forward_hook(apply_head, prepend=True))
        result: Tensor = model(**inputs, use_cache=False, return_dict=True).logits
    return result


def _rows(values: Ints, shape: Shape, padding: int) -> Ints:
    """Padded on the right, where a causal model never looks, so that no mask is needed."""
    rows = np.full((len(shape.stops), shape.lengths.max()), padding, np.int64)
    for row, stop, length in zip(rows, shape.stops, shape.lengths, strict=True):
        row[:length] = values[shape.path(stop - 1)]
    return rows
