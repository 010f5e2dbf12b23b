"""The files of a version that engines and PEFT load. They are written from a copy, never from the training model.

Invariants:
- `write` takes the trainer's names and stores the base checkpoint's own, which are the only ones that engines know.
- `read` is the reverse of `write`. It also takes the names that release 0.1.0 stored.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from forgeway.hub.wrappers import PEFT_PREFIX
from forgeway.lora.families import load_family
from forgeway.modeling.checkpoint import Checkpoint, Weights
from forgeway.modeling.expert_files import file_tensors, is_expert_factor, naming_experts

from .model_folder import write_model
from .peft_folder import ADAPTER_FILE, read_factors


class AdapterFiles:
    def __init__(self, config: LoraConfig, source: str) -> None:
        self.checkpoint = Checkpoint(source)
        self.scale = config.lora_alpha / config.r
        self.expert_form = load_family(source).experts
        self._config = copy.deepcopy(config)
        self._config.inference_mode = True
        if self.checkpoint.is_wrapped:
            self._config.target_modules = _targets_in_wrapper(config, self.checkpoint.skeleton)

    def of_rank_one(self) -> "AdapterFiles":
        """The files of an adapter of the same layers, with the same scale."""
        config: Any = copy.deepcopy(self._config)
        config.r, config.lora_alpha = 1, self.scale
        files = copy.copy(self)
        files._config = config
        return files

    def write(self, folder: Path, weights: Weights) -> None:
        config, tensors = self._config, dict[str, Tensor]()
        for name, weight in weights:
            if is_expert_factor(name):
                assert self.expert_form is not None
                tensors.update(file_tensors(name, weight, self.expert_form))
                config = naming_experts(self._config, self.expert_form)
            else:
                tensors[name.removesuffix(".default.weight") + ".weight"] = weight
        stored = {self.checkpoint.adapter_key(name): tensor for name, tensor in tensors.items()}
        save_file(stored, folder / ADAPTER_FILE, metadata={"format": "pt"})
        config.save_pretrained(str(folder))

    def read(self, folder: Path) -> Iterator[tuple[str, Tensor]]:
        """An adapter of another scale is given in this one's."""
        experts, layers = read_factors(folder, self.checkpoint.skeleton, self.scale)
        for module, factors in layers.items():
            yield from ((f"{PEFT_PREFIX}{module}.{name}.default.weight", factor) for name, factor in factors.items())
        for module, factors in experts.items():
            yield from ((f"{PEFT_PREFIX}{module}.{name}", factor) for name, factor in factors.items())


class ModelFiles:
    """A Hugging Face folder, in the types that the decoder was loaded in."""

    def __init__(self, decoder: PreTrainedModel, source: str) -> None:
        self.checkpoint = Checkpoint(source)
        self._dtype = decoder.dtype
        self._dtypes = {name: weight.dtype for name, weight in decoder.named_parameters()}
        names_of: dict[Tensor, list[str]] = defaultdict(list)
        for name, weight in decoder.named_parameters(remove_duplicate=False):
            names_of[weight].append(name)
        self._tied = {names[0]: names for names in names_of.values() if len(names) > 1}
        """The trainer knows a tied weight by its first name, but a checkpoint may store it under any or all of them."""

    def write(self, folder: Path, weights: Weights) -> None:
        cast = ((alias, weight.to(self._dtypes[name])) for name, weight in weights for alias in self._stored_as(name))
        write_model(folder, self.checkpoint, cast, self._dtype)

    def read(self, folder: Path) -> Iterator[tuple[str, Tensor]]:
        first_names = {alias: name for name, aliases in self._tied.items() for alias in aliases}
        unread = set(self._dtypes)
        for alias, weight in Checkpoint(str(folder)).read():
            if (name := first_names.get(alias, alias)) in unread:
                unread.remove(name)
                yield name, weight

    def _stored_as(self, name: str) -> list[str]:
        if name in self._tied:
            return [alias for alias in self._tied[name] if self.checkpoint.holds(alias)]
        return [name]


def _targets_in_wrapper(config: LoraConfig, decoder: PreTrainedModel) -> list[str]:
    """The layers' whole names in the wrapper's class. A short name such as `q_proj` would match the towers' too."""
    inside = {name: name.replace("model.", "model.language_model.", 1) for name, _ in decoder.named_modules()}
    return [pair[1] for pair in inside.items() if any(check_target_module_exists(config, name) for name in pair)]
