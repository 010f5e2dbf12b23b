"""The self-check of a model's layout: trees if its logits on a tiny forest are those of plain forwards, else rows.

The gradients are checked where they are computed: each attention backend, the head and each compiled layer has its own
check (see `fast_paths`). Everything else is differentiated by autograd.
"""

import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .attention import Backend, LayerKind, SegmentAttention, fastest_backend
from .attention.recurrent import can_fork, plain_delta_rule
from .context_parallel import ContextGroup
from .fast_paths import describe
from .forest import Forest, Pair
from .forward import Method, decoder_of, device_of, run
from .head import Head
from .patching import Unsupported, swapped
from .shape import Ints, Shape

FP32_TOLERANCE = 1e-4
HALF_TOLERANCE = 0.1
"""Of the error in a token's logits, relative to their spread."""


def choose_method(model: nn.Module) -> tuple[Method, str]:
    """The method, and why no faster one will do ("" for the fastest). It leaves the model as it was."""
    decoder = decoder_of(model)
    name = type(decoder).__name__
    if decoder.config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder model; only decoders can be trained")
    # Such an adapter starts at the last trigger in its row, whichever call that is in. No tiny forest would show it.
    if any(getattr(peft, "alora_invocation_tokens", None) for peft in getattr(model, "peft_config", {}).values()):
        raise ValueError("an activated LoRA cannot share tokens between calls; leave `alora_invocation_tokens` unset")
    pairs = _tiny_pairs(decoder.config.get_text_config().vocab_size)
    forest = Forest.from_pairs(pairs)
    methods = [Method(fastest_backend), Method(None), Method(None, chunked=False)]
    reason = ""
    with torch.no_grad(), ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(swapped(module, "training", False))
        with plain_delta_rule(model):
            expected = torch.cat([_plain_logits(model, pairs[int(key)]) for key in forest.keys])
        for method in methods:
            try:
                if method.attention is not None:
                    _check_isolation(model, forest)
                _check_logits(model, method, forest, expected)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # an unknown architecture may fail in any way
                reason = str(error) if isinstance(error, Unsupported) else describe(error)
                if reset := getattr(model, "reset_iter_state", None):  # FSDP is still in the forward that failed
                    reset()
            else:
                return method, reason
    raise ValueError(f"{name} cannot be trained, even on plain rows, because {reason}; it must be a causal decoder")


def check_sharing(model: nn.Module, method: Method, context: ContextGroup) -> None:
    """Raise `ValueError` unless the group's ranks can share a forward. Every rank calls it, and all raise alike."""
    if any(map(can_fork, model.modules())):
        raise cannot_share("it has recurrent layers, which need all the tokens of a call on one rank")
    heads: set[int] = set()

    def noting_heads(shape: Shape, kind: LayerKind) -> type[Backend]:
        heads.add(kind.heads)
        return fastest_backend(shape, kind)

    forest = Forest.from_pairs(_tiny_pairs(decoder_of(model).config.get_text_config().vocab_size))
    with torch.no_grad():
        expected = run(model, replace(method, attention=noting_heads), forest, forest.sources(), _all_logits)
        if (common := math.gcd(*heads)) % context.size:
            divisors = ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)
            raise cannot_share(f"its attention heads do not divide by {context.size}", instead=f"one of {divisors}")
        try:
            _check_logits(model, replace(method, context=context), forest, expected)
        except Unsupported as error:
            raise cannot_share(str(error)) from None


def cannot_share(reason: str, instead: str = "1") -> ValueError:
    return ValueError(f"ranks cannot share its tokens, because {reason}; set train.context_parallel to {instead}")


def _tiny_pairs(vocabulary: int) -> list[Pair]:
    """A fork in a prompt, a fork in a completion, and a second tree."""
    ordinary = np.arange(min(vocabulary // 2, 256), min(vocabulary, 1024))  # special tokens tend to be first or last
    ids = np.resize(np.random.default_rng(0).permutation(ordinary), 40).tolist()
    return [
        (ids[:9], ids[9:19]),
        (ids[:7] + ids[19:22], ids[22:28]),
        (ids[:7] + ids[19:22], ids[22:24] + ids[28:32]),
        (ids[32:35], ids[35:40]),
    ]


def _plain_logits(model: nn.Module, pair: Pair) -> Tensor:
    ids = torch.tensor([[*pair[0], *pair[1]]], device=device_of(model))
    logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True).logits
    return logits[0, -len(pair[1]) - 1 : -1]


def _check_isolation(model: nn.Module, forest: Forest) -> None:
    """NaN in one branch must reach no other. Unlike a tolerance, this finds the faintest leak at any precision."""
    poisoned = forest.shape.stops[0] - 1

    def poison(_module: nn.Module, _args: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, torch.tensor([poisoned], device=embeddings.device), torch.nan)

    with decoder_of(model).get_input_embeddings().register_forward_hook(poison):
        others = np.arange(poisoned + 1, forest.tokens)
        # A fused kernel that masks, where this one skips, would multiply the NaN by zero and spread it.
        hidden = run(model, Method(lambda *_: SegmentAttention), forest, others, lambda _head, hidden, _own: hidden)
    if hidden.isnan().any():
        raise Unsupported("it has recurrent or other layers that would carry one branch into the next")


def _all_logits(head: Head, hidden: Tensor, _own: Ints) -> Tensor:
    return head.map(hidden, hidden.new_ones(len(hidden)), lambda logits, _rows: logits)


def _check_logits(model: nn.Module, method: Method, forest: Forest, expected: Tensor) -> None:
    dtypes = {expected.dtype}

    def noting_dtype(head: Head, hidden: Tensor, own: Ints) -> Tensor:
        dtypes.add(hidden.dtype)
        return _all_logits(head, hidden, own)

    found = run(model, method, forest, forest.sources(), noting_dtype)
    found, expected = (logits.float().clamp(min=-1e4) for logits in (found, expected))  # some forbid tokens by -inf
    errors = (found - expected).std(-1) / expected.std(-1).clamp(min=1e-6)
    dtypes |= {parameter.dtype for parameter in model.parameters()}
    rounded = expected.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if rounded or torch.is_autocast_enabled(expected.device.type) or min(dtype.itemsize for dtype in dtypes) < 4:
        error, tolerance = errors.median(), HALF_TOLERANCE  # rounding may send a few tokens to another expert
    else:
        error, tolerance = errors.max(), FP32_TOLERANCE
    if not error <= tolerance:
        raise Unsupported(f"its logits differ from those of a plain forward by {error:.2g} of their spread")
