"""Reading each rank's shard of a model that was loaded lazily.

Invariant: FSDP alone decides which rows a rank holds. They are read afterwards, so no rank ever holds a whole weight.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from forgeway.modeling.reading import ReadRows, take_reader


@contextmanager
def reading_shards(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Shard the model inside. Its unread parameters are on the meta device there, and hold this rank's rows after it."""
    unread = [(names, read) for weight, names in _names(model).items() if (read := take_reader(weight))]
    for names, _ in unread:
        _replace(model, names, torch.empty_like(model.get_parameter(names[0]), device="meta").contiguous())
    yield
    while unread:  # each file is unmapped with its last reader
        names, read = unread.pop()
        empty = model.get_parameter(names[0])
        assert isinstance(empty, DTensor)
        # FSDP takes up a replaced parameter at its first forward, as it does after `load_state_dict(assign=True)`.
        _replace(model, names, _shard(empty, read, device))


def _shard(empty: DTensor, read: ReadRows, device: torch.device) -> DTensor:
    mesh, placements = empty.device_mesh, empty.placements
    shape, offset = compute_local_shape_and_global_offset(empty.shape, mesh, placements)
    rows = torch.empty(shape, dtype=empty.dtype, device=device)
    if len(rows):  # there may be more ranks than rows
        rows.copy_(read(offset[0], offset[0] + len(rows), device))
    return DTensor.from_local(rows, mesh, placements, shape=empty.shape, stride=empty.stride())


def _names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """A tied parameter has several."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(weight, []).append(name)
    return names


def _replace(model: nn.Module, names: list[str], values: torch.Tensor) -> None:
    weight = nn.Parameter(values, requires_grad=model.get_parameter(names[0]).requires_grad)
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, weight)
