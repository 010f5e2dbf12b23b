"""Writes a model's folder that opens as the checkpoint that the model was loaded from does.

Invariants:
- The folder has the same tensors as that checkpoint, under the same names. Those that are not given, such as a vision
  tower's or a multi-token prediction head's, are copied from it.
- Only one file's tensors are held at a time.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from forgeway.hub import find_file, load_tokenizer, read_config
from forgeway.modeling.checkpoint import Checkpoint, Weights

FILE_BYTES = 4_000_000_000
"""A file is larger only if it holds a single tensor."""

_COMPANIONS = (
    "generation_config.json",
    "*processor_config.json",
    "chat_template.json",
    "configuration_*.py",
    "modeling_*.py",
)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def write_model(folder: Path, base: Checkpoint, weights: Weights, dtype: torch.dtype) -> None:
    """`weights` have the decoder's names. `dtype` is the type that the config states."""
    _write_tensors(folder, _completed(base, weights))
    config = read_config(base.source)
    for section in (config, config.get("text_config") or {}):
        section.pop("quantization_config", None)  # the weights were dequantized as they were loaded
        section.pop("torch_dtype", None)
        section["dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    load_tokenizer(base.source).save_pretrained(folder)
    copy_companion_files(base.source, folder)


def copy_companion_files(source: str, folder: Path) -> None:
    """What a model needs beside its config, weights and tokenizer. vLLM does not start a wrapper without its processor."""
    if "text_config" in read_config(source):
        for name in _PROCESSOR_FILES:
            find_file(source, name)  # loading a model from the Hub does not download these
    for pattern in _COMPANIONS:
        for file in Path(find_file(source, "config.json")).parent.glob(pattern):
            shutil.copyfile(file, folder / file.name)


def _completed(base: Checkpoint, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    remaining = dict.fromkeys(base.tensors)
    for key, tensor in base.as_stored(weights):
        del remaining[key]
        yield key, tensor
    for key in remaining:
        yield key, base.tensors[key][...]


def _write_tensors(folder: Path, tensors: Weights) -> None:
    files: list[list[str]] = []
    held: dict[str, Tensor] = {}
    held_bytes = total_bytes = 0

    def write_held() -> None:
        save_file(held, folder / f"{len(files)}.part", metadata={"format": "pt"})
        files.append(list(held))
        held.clear()

    for key, tensor in tensors:
        if held and held_bytes + tensor.nbytes > FILE_BYTES:
            write_held()
            held_bytes = 0
        # A copy, because one expert is a view that would keep all the others in memory.
        held[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        held_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    write_held()

    # A file's name includes the number of files, which is known only now.
    if len(files) == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(files):
        name = f"model-{number + 1:05}-of-{len(files):05}.safetensors"
        (folder / f"{number}.part").rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
