"""A model made ready to train: adapted, on its device or sharded over the ranks, and without dropout.

Trained weights are always FP32. In bfloat16 the layers compute in it, and frozen weights are stored in it.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedModel

from forgeway.errors import ForgewayError
from forgeway.settings import TrainSettings

from ..checkpoint.hf_files import AdapterFiles, ModelFiles
from ..experts.replay import start_replay
from ..loading.expert_parallel import ExpertParallel
from ..loading.shards import reading_shards
from ..ranks import Ranks
from ..tree import Scorer
from ..tree.context_parallel import ContextGroup
from .adapter import nonzero_adapter, with_adapter
from .calibration import Calibration
from .layers import Layers
from .onednn import use_onednn

log = logging.getLogger(__name__)


class LoadDecoder(Protocol):
    def __call__(self, source: str, dtype: torch.dtype, /, *, lazy: bool) -> PreTrainedModel: ...


class PlacedModel:
    """What a trained model and a frozen one share: where the weights are, and what the layers compute in."""

    module: nn.Module
    layers: Layers

    def __init__(self, dtype: torch.dtype, ranks: Ranks) -> None:
        self.dtype = dtype
        self._ranks = ranks

    def precision(self) -> AbstractContextManager[Any]:
        """Wraps each forward. FSDP casts by itself."""
        enabled = self.dtype != torch.float32 and self._ranks.size == 1
        # A forward uses each weight once, and a cached copy that was made without gradients would cut them off.
        return torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)

    def _place(self, decoder: PreTrainedModel, expert_parallel: int) -> None:
        ranks = self._ranks
        experts = ExpertParallel(decoder, expert_parallel, ranks) if expert_parallel > 1 else None
        if ranks.size == 1:
            for module in self._prepared_modules():
                module.to(ranks.device)
            return
        mesh = init_device_mesh(ranks.device.type, (ranks.size,))
        policy = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32)
        placement = experts.placement if experts else None
        with reading_shards(self.module, ranks.device):
            for module in self._prepared_modules():
                if experts:
                    experts.split(module)
                # By default the root stays gathered after a forward, and would miss the next update.
                fully_shard(
                    module, mesh=mesh, mp_policy=policy, reshard_after_forward=True, shard_placement_fn=placement
                )
        # One rank may read for far longer than another. NCCL would wait ten minutes for it, and this has no limit.
        ranks.compute.gather(None)

    def _prepared_modules(self) -> Iterator[nn.Module]:
        """Each layer and then the rest, so that the host never holds the whole model in FP32."""
        for module in (*self.layers.modules, self.module):
            if isinstance(vars(module).get("dropout"), float):
                vars(module)["dropout"] = 0.0  # a few families drop out in the layer itself
            for weight in module.parameters():
                if weight.requires_grad and weight.dtype != torch.float32:
                    weight.data = weight.data.float()
            yield module


class FrozenModel(PlacedModel):
    def __init__(self, decoder: PreTrainedModel, dtype: torch.dtype, ranks: Ranks, expert_parallel: int) -> None:
        super().__init__(dtype, ranks)
        self.module = decoder.requires_grad_(False)
        self.module.eval()
        self.layers = Layers(decoder)
        self._place(decoder, expert_parallel)
        with self.precision():
            self.scorer = Scorer(self.module)


class TrainedModel(PlacedModel):
    def __init__(self, source: str, load: LoadDecoder, *, train: TrainSettings, ranks: Ranks) -> None:
        on_gpu = ranks.device.type == "cuda"
        half = train.dtype == "bfloat16" or (train.dtype == "auto" and on_gpu)
        super().__init__(torch.bfloat16 if half else torch.float32, ranks)
        self._context = ContextGroup.join(train.context_parallel, ranks.size)
        decoder = load(source, self.dtype, lazy=ranks.size > 1)
        self.config = decoder.config.get_text_config()
        self.context_length: float = getattr(self.config, "max_position_embeddings", None) or math.inf
        self.trains_head = not train.lora_rank
        self.files: AdapterFiles | ModelFiles
        self.module = decoder
        if train.lora_rank:
            self.module = adapted = with_adapter(decoder, source, train, lazy=ranks.size > 1)
            self.files = AdapterFiles(adapted.peft_config["default"], source)
        else:
            self.files = ModelFiles(decoder, source)
        self.module.eval()
        self.layers = Layers(decoder)
        self._place(decoder, train.expert_parallel)
        with nonzero_adapter(self.module):
            try:
                self._tune(train, compile=on_gpu if train.compile == "auto" else train.compile)
            except ValueError as error:
                raise ForgewayError(f"cannot train the model {source!r}: {error}") from None
        if not (half or on_gpu or self.layers.is_compiled):
            use_onednn(decoder, head=decoder.get_output_embeddings())
        self.parameters: dict[str, Tensor] = {
            name: weight for name, weight in self.module.named_parameters() if weight.requires_grad
        }

    def _tune(self, train: TrainSettings, *, compile: bool) -> None:
        """Check the model and each fast path, and measure what a token costs."""
        started = time.monotonic()
        with self.precision():
            self.scorer = Scorer(self.module, compile_head=compile)
            self.replay = start_replay(self.module, self.config, self.scorer, train.routing_replay)
        calibration = Calibration(self.layers, self.scorer, self.precision, self.dtype)
        calibration.check_recomputation()
        self.layers.can_tile = all(self._ranks.compute.gather(self.layers.can_tile))  # a tile may make collectives
        if compile and self.scorer.layout == "tree":  # on rows, the batch size and the mask would multiply the graphs
            log.info("compiling the layers")
            calibration.compile_layers()
        with self.precision():
            self.scorer.share_among(self._context)
        self.footprint = calibration.measure()
        if self.layers.is_compiled:
            log.info("compiled and checked the layers in %.0f s", time.monotonic() - started)
