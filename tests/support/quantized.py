"""Quantized checkpoints as they are published, each beside a twin that holds the same values unquantized.

The values are worked out here block by block, from the formats' definitions, and share no code with the loader.
"""

import itertools
import json
import math
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BLOCK = (12, 20)
"""It divides no size of the tiny models, so every last block is partial, and every shard cuts a block."""
FP8_MAX = 448
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def _compressed_tensors(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def fp8(key, weight, block=BLOCK, suffix="_scale_inv"):
    """Returns the stored tensors and what they stand for, or None for a weight that stays as it is."""
    if not key.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
        return None
    rows, columns = (min(span, size) for span, size in zip(block, weight.shape, strict=True))
    scales = torch.empty(math.ceil(weight.shape[0] / rows), math.ceil(weight.shape[1] / columns))
    values, meant = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    for row, column in itertools.product(*map(range, scales.shape)):
        where = slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns)
        scales[row, column] = scale = weight[where].abs().max() / FP8_MAX
        values[where] = (weight[where] / scale).to(values.dtype)
        meant[where] = values[where].float() * scale
    return {key: values, key + suffix: scales}, meant


def fp8_by_row(key, weight):
    return fp8(key, weight, (1, math.inf), "_scale")


def fp8_by_tensor(key, weight):
    if found := fp8(key, weight, (math.inf, math.inf), "_scale"):
        found[0][f"{key}_scale"].squeeze_()
        found[0][key.replace(".weight", ".input_scale")] = torch.tensor(0.1)
    return found


def mxfp4(key, weight):
    """Random codes in the place of the experts, whose shape is (experts, inputs, outputs)."""
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    generator = torch.Generator().manual_seed(len(key))
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
    exponents = torch.randint(-6, -2, codes.shape[:-1], generator=generator)
    meant = torch.tensor(E2M1)[codes % 8] * torch.where(codes < 8, 1, -1) * 2.0 ** exponents[..., None]
    stored = {f"{key}_blocks": codes[..., 0::2] + 16 * codes[..., 1::2], f"{key}_scales": exponents + 127}
    return {name: each.to(torch.uint8) for name, each in stored.items()}, meant.flatten(2).mT.contiguous()


def block_fp8(block):
    described = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return partial(fp8, block=block), described


FORMATS = {
    "fp8": block_fp8(BLOCK),
    "fp8_by_tensor": (fp8_by_tensor, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8_by_row": (fp8_by_row, _compressed_tensors(strategy="channel")),
    "compressed_blocks": (
        partial(fp8, suffix="_scale"),
        _compressed_tensors(strategy="block", block_structure=BLOCK),
    ),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
}
GPT_OSS = {"hidden_size": 64, "intermediate_size": 32}
"""MXFP4 needs multiples of 32."""


def quantize(folder, kind):
    """Quantize the model in the folder, to a format or a name in `FORMATS`. Returns the folder of its twin."""
    convert, described = FORMATS[kind] if isinstance(kind, str) else kind
    twin = shutil.copytree(folder, f"{folder}-twin")
    stored, meant = {}, {}
    for key, weight in load_file(Path(twin, "model.safetensors")).items():
        tensors, meant[key] = convert(key, weight) or ({key: weight}, weight)
        stored |= tensors
    assert stored.keys() != meant.keys()
    meant = {key: weight.clone() for key, weight in meant.items()}
    for target, tensors in ((folder, stored), (twin, meant)):
        save_file(tensors, Path(target, "model.safetensors"), metadata={"format": "pt"})
    edit_config(folder, quantization_config=described)
    return twin


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
