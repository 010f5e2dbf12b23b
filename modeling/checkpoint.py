"""A model's files, and the translation between their names and those of the decoder that is loaded from them.

transformers renames tensors as it loads them, takes the text model out of its wrapper, and stacks a mixture's experts.
Engines know only the files' names, so whatever they are to load goes back through here.

Invariants:
- A name is translated back by looking up the tensor that it was loaded from. transformers' own way reverses its rules,
  and also applies those that matched only tensors that the decoder does not have.
- Tensors are read and converted one weight at a time.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    revert_weight_conversion,
)

from forgeway.hub import load_text_config, loading, weight_files
from forgeway.hub.wrappers import KEY_MAPPING, PEFT_PREFIX, without_wrapper

from .quantized import open_weights, take_quantization
from .reading import assign_keys

Weights = Iterable[tuple[str, Tensor]]


@dataclass
class _Conversion:
    """The stored tensors that one of transformers' converters turns into weights of the decoder."""

    converter: WeightConverter
    patterns: dict[str, str] = field(default_factory=dict)
    """For each stored name, the converter's pattern that it matches."""


class Checkpoint:
    """Reads no tensor until it is asked for one. A "key" is a name in the files, and a "name" one in the decoder."""

    def __init__(self, source: str) -> None:
        self.source = source
        config = load_text_config(source)
        with loading(source):
            self.tensors = open_weights(weight_files(source), take_quantization(config), torch.float32)
        with torch.device("meta"):
            # Any other type would become torch's default for a moment, in all threads.
            self.skeleton: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self._keys: dict[str, str] = {}
        """By name, the key of each weight that is stored as it is."""
        self._conversions: dict[str, _Conversion] = {}
        """By the name of the first weight that it gives."""
        self._before_renaming: dict[str, str] = {}
        """The keys, and the modules that they lie in, by what transformers renames them to."""
        self._follow_keys()

    @property
    def is_wrapped(self) -> bool:
        return any(key != name for key, name in without_wrapper(self.tensors).items())

    def holds(self, name: str) -> bool:
        """Whether this weight has a tensor of its own. Of two tied weights, usually only one does."""
        return name in self._keys

    def read(self) -> Iterator[tuple[str, Tensor]]:
        """The decoder's weights and buffers, in the types that they are stored in, or in FP32 if they are quantized."""
        for name, key in self._keys.items():
            yield name, self.tensors[key][...]
        for first_name, conversion in self._conversions.items():
            # Its annotations ask for futures, but it takes tensors.
            converter: Any = copy.deepcopy(conversion.converter)
            for key, pattern in conversion.patterns.items():
                converter.add_tensor(first_name, key, pattern, self.tensors[key][...])
            for name, tensor in converter.convert(first_name, model=self.skeleton, config=self.skeleton.config).items():
                yield name, tensor[0] if isinstance(tensor, list) else tensor

    def as_stored(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """The reverse of `read`. Weights that share one stored tensor are held back until all of them have come."""
        reverse: list[Any] = [converter.reverse_transform() for converter in self._used_converters]
        sizes = Counter(apply_converters(name, reverse)[0] for name in self.skeleton.state_dict())
        waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in weights:
            if name in self._keys:
                yield self._keys[name], weight
                continue
            group = apply_converters(name, reverse)[0]
            waiting[group][name] = weight
            if len(waiting[group]) >= sizes[group]:
                for renamed, tensor in revert_weight_conversion(self.skeleton, waiting.pop(group)).items():
                    if renamed not in self._before_renaming:  # some files leave out the prefix of the decoder's body
                        renamed = renamed.removeprefix(f"{self.skeleton.base_model_prefix}.")
                    yield self._before_renaming[renamed], tensor

    def adapter_key(self, name: str) -> str:
        """An adapter's tensor goes under the module that the files have in the place of the decoder's."""
        parts = name.removeprefix(PEFT_PREFIX).split(".")
        for length in range(len(parts), 0, -1):
            if stored := self._before_renaming.get(".".join(parts[:length])):
                return PEFT_PREFIX + ".".join([stored, *parts[length:]])
        return name

    def _follow_keys(self) -> None:
        """Take each key to its name, by the same rules as `from_pretrained`."""
        renamings, converters = _rules(self.skeleton)
        for key, name, converter, pattern in assign_keys(self.skeleton, self.tensors, renamings, converters):
            if converter and pattern:
                self._conversions.setdefault(name, _Conversion(converter)).patterns[key] = pattern
            else:
                self._keys[name] = key
            renamed = key if name == key and not converter else apply_renamings(key, renamings)
            for module, stored in _with_parents(renamed, key):
                self._before_renaming.setdefault(module, stored)
        used = [conversion.converter for conversion in self._conversions.values()]
        self._used_converters = list(dict.fromkeys(used))
        vars(self.skeleton)["_weight_conversions"] = self._used_converters  # where `revert_weight_conversion` looks


def adapter_names(decoder: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """The reverse of `Checkpoint.adapter_key`, for an adapter that was saved on the text model or on its wrapper.

    Tensors of the wrapper's towers are left out, because they cannot change what the model makes of text.
    """
    renamings, _ = _rules(decoder)
    modules = dict(decoder.named_modules())
    names = {}
    for key, name in without_wrapper(keys).items():
        name = name.removeprefix(PEFT_PREFIX)
        is_loaded_name = name.partition(".lora_")[0] in modules
        names[key] = PEFT_PREFIX + (name if is_loaded_name else apply_renamings(name, renamings))
    return names


def _rules(decoder: PreTrainedModel) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    rules = get_model_conversion_mapping(decoder, KEY_MAPPING)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, WeightConverter)]


def _with_parents(renamed: str, key: str) -> Iterator[tuple[str, str]]:
    """The pair, then the pairs of modules above it, up to the first whose own names differ."""
    while renamed and key:
        yield renamed, key
        (renamed, _, ours), (key, _, theirs) = renamed.rpartition("."), key.rpartition(".")
        if ours != theirs:
            return
