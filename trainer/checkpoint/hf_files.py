"""The files of a version that engines and PEFT load. They are written from a copy, never from the training model."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from forgeway.hub import load_tokenizer

Weights = Iterable[tuple[str, Tensor]]


class AdapterFiles:
    def __init__(self, config: LoraConfig) -> None:
        self._config = copy.deepcopy(config)
        self._config.inference_mode = True
        self.scale = config.lora_alpha / config.r

    def of_rank_one(self) -> "AdapterFiles":
        """The files of an adapter of the same layers, with the same scale."""
        config: Any = copy.deepcopy(self._config)
        config.r, config.lora_alpha = 1, self.scale
        return AdapterFiles(config)

    def write(self, folder: Path, weights: Weights) -> None:
        tensors = {name.removesuffix(".default.weight") + ".weight": weight for name, weight in weights}
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        self._config.save_pretrained(str(folder))


class ModelFiles:
    """A Hugging Face folder, in the types that the decoder was loaded in."""

    def __init__(self, decoder: PreTrainedModel, source: str) -> None:
        self._source = source
        self._dtypes = {name: weight.dtype for name, weight in decoder.named_parameters()}
        saved = decoder.state_dict()
        self._buffers = {name: buffer.clone() for name, buffer in decoder.named_buffers() if name in saved}
        with torch.device("meta"):
            self._skeleton = type(decoder)._from_config(copy.deepcopy(decoder.config), dtype=decoder.dtype)
        self._skeleton.generation_config = decoder.generation_config

    def write(self, folder: Path, weights: Weights) -> None:
        tensors = {name: weight.to(self._dtypes[name]) for name, weight in weights}
        self._skeleton.save_pretrained(folder, state_dict=tensors | self._buffers, max_shard_size="5GB")
        load_tokenizer(self._source).save_pretrained(folder)
