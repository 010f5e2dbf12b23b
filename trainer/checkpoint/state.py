"""A checkpoint's `state` folder: the FP32 weights and AdamW's moments, saved with `torch.distributed.checkpoint`.

Invariants:
- Each piece is stored with its place in the whole tensor, so any number of ranks can read it, under any placements.
- Nothing is ever unpickled. The library's default format keeps its index in a pickle, so opening a folder that came
  from someone else could run their code. Its safetensors format keeps the places in the files' JSON headers.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forgeway.hub.wrappers import without_wrapper

from ..ranks import Ranks
from .pieces import box, local

UPDATES = "updates"
"""The key of the number of updates that the moments have seen."""
_FILE_BYTES = 2**28
"""About the size of a file. The library builds each in memory before it writes it."""

# It warns of a single process even when it is told that there is only one.
warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)


def save_state(folder: Path, tensors: Mapping[str, Tensor], ranks: Ranks) -> list[Path]:
    """Write tensors that are in host memory, and return this rank's files. If any rank cannot, all raise `OSError`."""
    file_numbers, total = {}, 0
    for key, tensor in tensors.items():
        file_numbers[key] = 1 + total // (_FILE_BYTES * ranks.size)
        total += tensor.numel() * tensor.element_size()
    writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
    writer.per_thread_copy_ahead = 0  # or it would wait for the GPU, which is busy with the next step
    with _unwrapped_errors():
        dcp.save(dict(tensors), storage_writer=writer, process_group=ranks.disk.group, no_dist=ranks.size == 1)
    return sorted(folder.glob(f"shard-{ranks.rank + 1:05}-*"))


def load_state(folder: Path, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
    """Fill the tensors. Raises `ValueError`, and changes nothing, if the folder has other names or shapes."""
    if old_files := sorted(folder.glob("rank-*.safetensors")):
        _load_release_0_1(old_files, tensors)
        return
    if not any(folder.glob("*.safetensors")):
        raise ValueError("it has no optimizer")
    reader = dcp.HuggingFaceStorageReader(str(folder))
    saved: Mapping[str, Any] = reader.read_metadata().state_dict_metadata
    _require_same_shapes({key: tuple(entry.size) for key, entry in saved.items()}, tensors)
    with _unwrapped_errors():
        dcp.load(dict(tensors), storage_reader=reader, process_group=ranks.compute.group, no_dist=ranks.size == 1)


def _load_release_0_1(paths: list[Path], tensors: Mapping[str, Tensor]) -> None:
    """Each rank wrote one file, and a tensor is its rows from all the files in turn."""
    with ExitStack() as stack:
        files: list[Any] = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        shapes: dict[str, tuple[int, ...]] = {UPDATES: (1,)}
        stored = _keys_without_wrapper(files[0].keys())
        for key, stored_key in stored.items():
            of_files = [file.get_slice(stored_key).get_shape() for file in files]
            shapes[key] = (sum(shape[0] for shape in of_files), *of_files[0][1:])
        _require_same_shapes(shapes, tensors)
        for key, tensor in tensors.items():
            if key == UPDATES:
                tensor.fill_(int(files[0].metadata()[UPDATES]))
            else:
                whole = torch.cat([file.get_tensor(stored[key]) for file in files]).reshape(tensor.shape)
                local(tensor).copy_(box(tensor).of(whole))


def _keys_without_wrapper(keys: list[str]) -> dict[str, str]:
    """The stored key for each of ours. Release 0.1 loaded Gemma's whole wrapper, and stored its towers too."""
    parts = [key.partition(":") for key in keys]
    names = without_wrapper(name for _, _, name in parts)
    return {f"{kind}:{names[name]}": f"{kind}:{name}" for kind, _, name in parts if name in names}


def _require_same_shapes(saved: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Tensor]) -> None:
    if odd := saved.keys() ^ tensors.keys():
        raise ValueError(f"only one of them has {min(odd)}")
    for key, tensor in tensors.items():
        if (saved[key] or (1,)) != (tuple(tensor.shape) or (1,)):  # release 0.1 stored a scalar as one row
            raise ValueError(f"{key} has another shape")


@contextmanager
def _unwrapped_errors() -> Iterator[None]:
    """The library wraps the errors of all ranks in a `BaseException`, which would pass every handler."""
    try:
        yield
    except dcp.CheckpointException as wrapped:
        errors = [error for error, _ in wrapped.failures.values()]
        if all(isinstance(error, OSError | SafetensorError) for error in errors):
            raise OSError(str(errors[0])) from None
        raise RuntimeError(str(wrapped)) from None
