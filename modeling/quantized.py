"""A checkpoint's weights as ordinary floats, whether it stores them so, in FP8 or in MXFP4.

Invariants:
- Nothing is read until it is asked for, and then only the rows that are asked for, with their scales.
- A row has the same values whichever rows are read with it. transformers' own dequantizer guesses the size of a block
  from the shapes that it is given, which is wrong for a shard that cuts a block and for a last block that is partial.
- A quantization that is not understood raises `UnknownQuantization`. It is never loaded as if it were not there.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from forgeway.hub import UnknownQuantization
from forgeway.hub.quantization_config import Quantization, read_quantization

PIECE_ELEMENTS = 2**22
"""How many are dequantized at a time. Each takes several times its own size meanwhile."""

_CPU = torch.device("cpu")
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
"""Despite its name, the first multiplies the weight as the second does."""
_ACTIVATION_SCALES = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def take_quantization(config: PreTrainedConfig) -> Quantization | None:
    """Remove the quantization from the config, which then describes the dequantized model, and return it."""
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    described = found[0] or found[1]
    if not described:
        return None
    config.dtype = config.dtype or torch.bfloat16  # or transformers would take the type of the first stored tensor
    return read_quantization(described)


class StoredWeight:
    """One tensor of a checkpoint, as it is stored."""

    def __init__(self, data: Any) -> None:
        """`data` is a slice of a safetensors file, or a tensor that maps a part of a PyTorch file."""
        self._data = data
        self.shape: tuple[int, ...] = tuple(data.shape if isinstance(data, Tensor) else data.get_shape())
        self.dtype: torch.dtype = data.dtype if isinstance(data, Tensor) else _stored_type(data.get_dtype())

    def __getitem__(self, _all: EllipsisType) -> Tensor:
        """All of it. This is how transformers reads a weight."""
        whole: Tensor = self._data[...]
        return whole

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        """A range of the first dimension. It may be a view of the file."""
        rows: Tensor = self._data[start:stop].to(device)
        return rows


def _stored_type(name: str) -> torch.dtype:
    types = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}
    if name not in types:
        raise UnknownQuantization(f"it has tensors of the type {name}")
    return types[name]


class _Dequantized(StoredWeight):
    def __init__(self, values: StoredWeight, scales: StoredWeight, dtype: torch.dtype) -> None:
        self._values = values
        self._scales = scales
        self.dtype = dtype
        self.shape = values.shape

    def __getitem__(self, _all: EllipsisType) -> Tensor:
        return self.rows(0, self.shape[0], _CPU)

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        rows = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype, device=device)
        step = max(PIECE_ELEMENTS // math.prod(self.shape[1:]), 1)
        for first in range(start, stop, step):
            last = min(first + step, stop)
            rows[first - start : last - start] = self._piece(first, last, device)
        return rows

    def _piece(self, start: int, stop: int, device: torch.device) -> Tensor:
        raise NotImplementedError


class _Fp8(_Dequantized):
    """One byte a value, and one scale for each tensor, row or block."""

    def __init__(
        self, key: str, values: StoredWeight, scales: StoredWeight, dtype: torch.dtype, block: tuple[int, ...]
    ) -> None:
        super().__init__(values, scales, dtype)
        dimensions = len(self.shape)
        self._grid = (*scales.shape, *[1] * (dimensions - len(scales.shape)))
        blocks = (*[1] * (dimensions - len(block)), *block)  # stacked experts have a block of 1 in their own dimension
        self._spans = list(map(_span, self.shape, self._grid, blocks))
        if self._grid != tuple(math.ceil(size / span) for size, span in zip(self.shape, self._spans, strict=True)):
            raise UnknownQuantization(
                f"{key} has the shape {list(self.shape)} and scales of the shape {list(scales.shape)}, "
                f"which does not fit its config's block size of {list(block) or 'none'}"
            )

    def _piece(self, start: int, stop: int, device: torch.device) -> Tensor:
        scales = self._scales[...].reshape(self._grid)
        if scales.dtype == torch.uint8:  # powers of two, stored as their exponents
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.to(device).float()
        bounds = [(start, stop), *((0, size) for size in self.shape[1:])]
        for dimension, (bound, span) in enumerate(zip(bounds, self._spans, strict=True)):
            scales = scales.index_select(dimension, torch.arange(*bound, device=device) // span)
        return self._values.rows(start, stop, device).float().mul_(scales)


def _span(size: int, scales: int, block: int) -> int:
    """How many values share a scale, along a dimension that has this many of each."""
    if scales == 1:
        return size
    return 1 if scales == size else block


class _Mxfp4(_Dequantized):
    """gpt-oss's experts, stored as (experts, outputs, blocks of 32 inputs, 16 bytes) with an exponent for each block."""

    def __init__(self, key: str, values: StoredWeight, scales: StoredWeight, dtype: torch.dtype) -> None:
        super().__init__(values, scales, dtype)
        if len(scales.shape) != 3 or values.shape != (*scales.shape, 16):
            raise UnknownQuantization(f"{key} is not laid out as gpt-oss's MXFP4 weights are")
        experts, outputs, blocks = scales.shape
        self.shape = (experts, 32 * blocks, outputs)

    def _piece(self, start: int, stop: int, device: torch.device) -> Tensor:
        values, scales = (stored.rows(start, stop, device) for stored in (self._values, self._scales))
        piece: Tensor = convert_moe_packed_tensors(values, scales, dtype=torch.float32)
        return piece


def open_weights(
    files: Iterable[str | Path], quantization: Quantization | None, dtype: torch.dtype
) -> dict[str, StoredWeight]:
    """The keys that the checkpoint would have if it were not quantized. Quantized weights are read as `dtype`."""
    weights = {key: StoredWeight(data) for path in files for key, data in _open(str(path)).items()}
    if quantization:
        weights = {key: weight for key, weight in weights.items() if not key.endswith(_ACTIVATION_SCALES)}
    # The tensors decide, because some tools describe their quantization in a file of their own and not in the config.
    for key in sorted(weights):
        values = weights.get(key)
        if values is None or values.dtype.itemsize > 1:  # scales that their weight has taken, or no quantized values
            continue
        name = key.removesuffix("_blocks")
        scale_key = next((key + suffix for suffix in _SCALE_SUFFIXES if key + suffix in weights), None)
        if name != key and f"{name}_scales" in weights:
            weights[name] = _Mxfp4(key, weights.pop(key), weights.pop(f"{name}_scales"), dtype)
        elif scale_key and values.dtype in _FP8_TYPES:
            weights[key] = _Fp8(key, values, weights.pop(scale_key), dtype, quantization.block if quantization else ())
        elif scale_key:
            raise UnknownQuantization(f"{key} is quantized to {values.dtype}")
        elif quantization and values.dtype in _FP8_TYPES:
            raise UnknownQuantization(f"{key} is in FP8, and its scales are not in {key}{_SCALE_SUFFIXES[0]}")
    return weights


def _open(path: str) -> dict[str, Any]:
    if not path.endswith(".safetensors"):
        return load_state_dict(path)
    with safe_open(path, "pt") as file:  # its slices keep it mapped
        return {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
