"""How `from_pretrained` reads a checkpoint: dequantized and, for a model that will be sharded, not yet.

transformers still finds the files, builds the model, renames the keys and ties the weights.

Invariant: a parameter that is left unread has its true shape and type, takes no memory, and holds only NaN. Any range
of its rows, read later, equals those rows of the parameter as transformers would have loaded it.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
)

from forgeway.hub.quantization_config import Quantization

from .quantized import StoredWeight, open_weights

ReadRows = Callable[[int, int, torch.device], Tensor]
"""Reads the rows from the first number up to the second, of which there is at least one, onto the device."""

_unread: Any = WeakIdKeyDictionary()
_replacing = threading.Lock()


@contextmanager
def reading(quantization: Quantization | None, *, lazy: bool) -> Iterator[None]:
    """Wraps a call of `from_pretrained`, which has no hook between building the model and reading its weights."""

    def load(model: PreTrainedModel, _state_dict: None, files: list[str], load_config: Any) -> Any:
        _keep_router_biases_in_fp32(model)
        weights = open_weights(files, quantization, load_config.dtype)
        unread = _leave_unread(model, weights, load_config) if lazy else {}
        taken = {key for keys in unread.values() for key in keys}
        report, offloaded = original(model, {key: weights[key] for key in weights.keys() - taken}, None, load_config)
        report.missing_keys -= unread.keys()
        return report, offloaded

    with _replacing:
        original = PreTrainedModel._load_pretrained_model
        PreTrainedModel._load_pretrained_model = staticmethod(load)  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            PreTrainedModel._load_pretrained_model = staticmethod(original)  # type: ignore[method-assign]


def unread_parameter(shape: Sequence[int], dtype: torch.dtype, read: ReadRows) -> nn.Parameter:
    """A stand-in that takes no memory, and for which `take_reader` gives `read`."""
    stand_in = nn.Parameter(torch.full((), torch.nan, dtype=dtype).expand(shape))
    _unread[stand_in] = read
    return stand_in


def take_reader(parameter: Tensor) -> ReadRows | None:
    """What reads a parameter that was left unread. None if it holds its values. The files stay mapped until it is freed."""
    reader: ReadRows | None = _unread.pop(parameter, None)
    return reader


def assign_keys(
    model: PreTrainedModel, keys: Iterable[str], renamings: list[WeightRenaming], converters: list[WeightConverter]
) -> Iterator[tuple[str, str, WeightConverter | None, str | None]]:
    """Each key that `from_pretrained` would load, its name in the model, and any converter and pattern that it matches."""
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    names = model.state_dict()
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name in names:
            yield key, name, by_pattern[pattern] if pattern else None, pattern
        elif key in names:
            yield key, key, None, None


def _keep_router_biases_in_fp32(model: PreTrainedModel) -> None:
    """As vLLM does, and as transformers does for DeepSeek but not for MiniMax-M2. Rounded, they choose other experts."""
    for name, buffer in model.named_buffers():
        if name.endswith(".e_score_correction_bias"):
            buffer.data = buffer.data.float()


@dataclass
class _Sources:
    """The checkpoint's keys that make up one parameter."""

    converter: WeightConverter | None
    keys: dict[str | None, list[str]]
    """By the converter's pattern, and in the order of the experts."""


def _leave_unread(
    model: PreTrainedModel, weights: Mapping[str, StoredWeight], load_config: Any
) -> dict[str, list[str]]:
    """Put stand-ins in the place of the parameters that can be read by rows. Returns the keys of each."""
    sources = _sources(model, weights, load_config.weight_mapping or [])
    # transformers compares a tied pair if both are stored, and unties it if they differ.
    compared = {name for pair in model.all_tied_weights_keys.items() if set(pair) <= sources.keys() for name in pair}
    kept_in_fp32 = load_config.dtype_plan and build_glob_alternation(list(load_config.dtype_plan))[0]
    unread = {}
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        if name not in sources or name in compared or not (empty.ndim and empty.is_floating_point()):
            continue
        read = _reader(sources[name], weights, tuple(empty.shape))
        if read is None:
            continue
        dtype = torch.float32 if kept_in_fp32 and kept_in_fp32.search(name) else empty.dtype
        stand_in = unread_parameter(empty.shape, dtype, partial(_rounded, read, dtype))
        vars(stand_in)["_is_hf_initialized"] = True  # or transformers would fill it with random numbers
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, stand_in)
        unread[name] = [key for keys in sources[name].keys.values() for key in keys]
    return unread


def _sources(
    model: PreTrainedModel, weights: Mapping[str, StoredWeight], mapping: Sequence[Any]
) -> dict[str, _Sources]:
    """By parameter."""
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    sources: dict[str, _Sources] = {}
    for key, name, converter, pattern in assign_keys(model, weights, renamings, converters):
        sources.setdefault(name, _Sources(converter, defaultdict(list))).keys[pattern].append(key)
    return sources


def _reader(sources: _Sources, weights: Mapping[str, StoredWeight], shape: tuple[int, ...]) -> ReadRows | None:
    """None if the conversion mixes rows, or if the shapes are wrong, which transformers then reports on every rank."""
    converter = sources.converter
    if converter and len(converter.target_patterns) > 1:
        return None
    patterns = converter.source_patterns if converter else [None]
    groups = [[weights[key] for key in sources.keys.get(pattern, [])] for pattern in patterns]
    match converter.operations if converter else [], groups:
        case ([] | [Transpose(check_dims=True)], [[weight]]) if weight.shape == shape:
            return weight.rows
        case [Transpose(dim0=1, dim1=2)], [[weight]] if weight.shape == (*shape[:1], *reversed(shape[1:])):
            return lambda start, stop, device: weight.rows(start, stop, device).mT
        case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1)], _ if _stack_to(groups, shape):
            return partial(_stacked, groups)
    return None


def _stack_to(groups: Sequence[Sequence[StoredWeight]], shape: tuple[int, ...]) -> bool:
    """Whether each group has a matrix for each expert, and an expert's matrices are equal parts of its row."""
    if len(shape) != 3 or any(len(group) != shape[0] for group in groups):
        return False
    return all(weight.shape == (shape[1] / len(groups), shape[2]) for group in groups for weight in group)


def _stacked(groups: Sequence[Sequence[StoredWeight]], start: int, stop: int, device: torch.device) -> Tensor:
    parts = [group[expert] for expert in range(start, stop) for group in groups]
    joined = torch.cat([part.rows(0, part.shape[0], device) for part in parts])
    return joined.view(stop - start, -1, joined.shape[-1])


def _rounded(read: ReadRows, dtype: torch.dtype, start: int, stop: int, device: torch.device) -> Tensor:
    return read(start, stop, device).to(dtype)
