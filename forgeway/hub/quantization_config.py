"""Which quantizations can be read, by what a model's config says of them. It needs no torch."""

from dataclasses import dataclass
from typing import Any

from . import UnknownQuantization


@dataclass(frozen=True)
class Quantization:
    method: str
    block: tuple[int, ...] = ()
    """The rows and columns that share one scale. Empty if each tensor or each row has one."""


def read_quantization(described: dict[str, Any]) -> Quantization:
    """`described` is a config's `quantization_config`. Raises `UnknownQuantization` unless it is FP8 or MXFP4."""
    method = described.get("quant_method")
    if method in ("fp8", "fbgemm_fp8", "mxfp4"):
        return Quantization(method, tuple(described.get("weight_block_size") or ()))
    if method == "compressed-tensors":
        return _compressed_tensors(described)
    raise UnknownQuantization(f"it is quantized with {method or 'a method that its config does not name'}")


def _compressed_tensors(described: dict[str, Any]) -> Quantization:
    if described.get("format") != "float-quantized":
        raise UnknownQuantization(f"it is quantized with compressed-tensors, as {described.get('format')}")
    if described.get("transform_config"):
        raise UnknownQuantization("its weights were rotated before they were quantized")
    groups = described.get("config_groups", {}).values()
    blocks = {tuple((group.get("weights") or {}).get("block_structure") or ()) for group in groups} - {()}
    if len(blocks) > 1:
        raise UnknownQuantization("its FP8 blocks are of several sizes")
    return Quantization("fp8", *blocks)
