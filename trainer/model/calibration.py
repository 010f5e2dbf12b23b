"""What the trainer finds out about a model's layers at its start: which fast paths hold, and what a token costs.

Each trial runs on one layer at a time, on that layer's real input, inside a forward without gradients. So it needs the
memory of one layer, and a rank on which it fails stays in step with the others.
The checks run before ranks share their forwards. The measurement runs after, and so counts the copies of keys too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..loading.expert_parallel import without_exchange
from ..tree import Forest, Scorer
from ..tree.fast_paths import passes_check, tolerance_for
from ..tree.patching import swapped
from ..tree.recompute import Fetch, on_device, on_host, saving_in
from .layers import Checkpointing, LayerCall, Layers

CPU_TOKENS = 256
GPU_TOKENS = 4096
"""Of the trial forests. Torch tunes a compiled kernel for the first size that it sees, so a GPU gets a realistic one."""
LAYER_TOLERANCE_FACTOR = 5
"""A layer is dozens of operations, and in bfloat16 rounding may send a few tokens to another expert."""


@dataclass(frozen=True)
class Footprint:
    """Bytes that autograd holds for backward. Each is for one of a rank's own tokens, but for `fixed`."""

    kept: tuple[float, ...]
    """By layer, with nothing recomputed."""
    checkpointed: tuple[float, ...]
    """By layer, when it is recomputed."""
    tiled: float
    """The most that any layer keeps when its MLP is tiled."""
    fixed: float
    """Whatever the tokens: the bfloat16 copies of weights that are trained in FP32."""


class Calibration:
    def __init__(
        self, layers: Layers, scorer: Scorer, precision: Callable[[], AbstractContextManager[Any]], dtype: torch.dtype
    ) -> None:
        self._layers = layers
        self._scorer = scorer
        self._precision = precision
        self._dtype = dtype
        self._tokens = int(min(CPU_TOKENS if scorer.on_cpu else GPU_TOKENS, scorer.longest_call))

    def compile_layers(self) -> None:
        """Compile, and keep it on if every layer gives its eager output and gradients."""
        layers = self._layers

        def check(call: LayerCall, hidden: Tensor) -> None:
            if layers.is_compiled:
                eager = swapped(layers, "is_compiled", False)(call)
                # Under a checkpoint, whose recomputation runs in autograd's thread as it will in training.
                fast = partial(layers.recomputed, call, store=on_device)
                layers.is_compiled = self._agree("compiled layers", fast, eager, call.layer, hidden)

        layers.is_compiled = True
        self._on_layers(check, self._tokens, every=True)

    def check_recomputation(self) -> None:
        """Switch off each way of saving memory that changes a layer's output or gradients."""
        layers = self._layers

        def check(call: LayerCall, hidden: Tensor) -> None:
            if layers.keeps_attention:
                fast = partial(layers.recomputed, call, store=on_host)
                layers.keeps_attention = self._agree("keeping attention's output", fast, call, call.layer, hidden)
            if layers.can_tile:
                tiled = swapped(layers, "checkpointing", Checkpointing(tiled=True))(call)
                with swapped(layers, "tile", self._tokens // 2):
                    layers.can_tile = self._agree("tiling the MLP", tiled, call, call.layer, hidden)

        self._on_layers(check, self._tokens)

    def measure(self) -> Footprint:
        """Count the saved bytes on two forests. What they differ by is the cost of the tokens."""
        sizes = self._tokens // 2, self._tokens
        on_small, on_large = (np.array(self._on_layers(self._saved_bytes, tokens)) for tokens in sizes)
        small, large = map(self._scorer.context.own_count, sizes)
        kept, checkpointed, tiled = np.maximum(on_large - on_small, 1).reshape(-1, 3).T / (large - small)
        fixed = on_large.reshape(-1, 3)[:, 0].sum() - kept.sum() * large
        return Footprint(
            tuple(kept.tolist()), tuple(checkpointed.tolist()), float(tiled.max(initial=0)), max(float(fixed), 0)
        )

    def _saved_bytes(self, call: LayerCall, hidden: Tensor) -> tuple[int, int, int]:
        hidden = hidden.detach().requires_grad_()
        kept, checkpointed, tiled = (_Counter(call.layer) for _ in range(3))
        with torch.enable_grad():
            with kept.counting():
                call(hidden)
            self._layers.recomputed(call, hidden, checkpointed.store)
            with tiled.counting(), swapped(self._layers, "checkpointing", Checkpointing(tiled=True)):
                call(hidden)
        return kept.total(), checkpointed.total(), tiled.total()

    def _on_layers(self, trial: Callable[[LayerCall, Tensor], Any], tokens: int, *, every: bool = False) -> list[Any]:
        """The trial's result for each layer. Unless `every` is set, the first layer of a kind stands for the rest."""
        by_kind: dict[object, Any] = {}
        results, output = [], None

        def intercept(call: LayerCall, hidden: Tensor) -> Any:
            nonlocal output
            kind = call.layer if every else tuple((name, w.shape) for name, w in call.layer.named_parameters())
            if kind not in by_kind:
                with without_exchange(call.layer):
                    by_kind[kind] = trial(call, hidden)
                output = call(hidden)
            results.append(by_kind[kind])
            return output

        with torch.no_grad(), self._precision(), self._layers.intercepted(intercept):
            self._scorer.score(_trial_forest(tokens, self._scorer.vocabulary))
        return results

    def _agree(
        self, name: str, fast: Callable[[Tensor], Any], plain: Callable[[Tensor], Any], layer: nn.Module, hidden: Tensor
    ) -> bool:
        def change(run: Callable[[Tensor], Any], hidden: Tensor) -> Tensor:
            """What the layer adds to its input. The input itself would drown a difference."""
            output = run(hidden)
            added: Tensor = (output if isinstance(output, Tensor) else output[0]).float() - hidden
            return added

        return passes_check(
            name,
            partial(change, fast),
            partial(change, plain),
            [hidden],
            weights=[weight for weight in layer.parameters() if weight.requires_grad],
            tolerance=LAYER_TOLERANCE_FACTOR * tolerance_for(self._dtype, hidden.device),
        )


class _Counter:
    """Adds up the memory behind saved tensors, each piece of it once, and the layer's own weights not at all."""

    def __init__(self, layer: nn.Module) -> None:
        self._weights = {weight.untyped_storage().data_ptr() for weight in layer.parameters()}
        self._held: dict[int, torch.UntypedStorage] = {}

    def store(self, tensor: Tensor) -> Fetch:
        storage = tensor.untyped_storage()
        self._held[storage.data_ptr()] = storage
        return on_device(tensor)

    @contextmanager
    def counting(self) -> Iterator[None]:
        with saving_in(self.store):
            yield

    def total(self) -> int:
        return sum(storage.nbytes() for address, storage in self._held.items() if address not in self._weights)


def _trial_forest(tokens: int, vocabulary: int) -> Forest:
    """Two branches that share a sixteenth of the forest's tokens. Only their last tokens reach the head."""
    ids = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, size=tokens)
    shared, first, second = np.split(ids, [tokens // 16, tokens // 2])
    second[0] = first[0] + 1
    return Forest.from_pairs([([*shared, *own], [ids[0]]) for own in (first, second)])
