"""Exports a version's weights, without the optimizer's state, to a folder of the user's.

The files are written to a staging folder and then moved, so a failed export leaves no partial model behind.
A model is written a file at a time, in the layout of the checkpoint that it was trained from.
"""

import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors import SafetensorError
from transformers.utils.logging import disable_progress_bar

from forgeway.errors import ForgewayError
from forgeway.hub import load_text_config, load_tokenizer, read_config
from forgeway.modeling.checkpoint import Checkpoint, Weights
from forgeway.modeling.expert_files import is_expert_factor
from forgeway.types import Version

from . import folders
from .hf_files import AdapterFiles, ModelFiles
from .model_folder import copy_companion_files, write_model
from .peft_folder import Update, read_updates

_NOT_FOR_PEFT = "PEFT would load it without its experts, so for PEFT or transformers, export again with --merge"


def export_weights(model: str, version: Version, to: Path, *, merge: bool, dtype: str) -> str:
    """`to` must be absent or empty. Returns a description of what was written, such as "a Hugging Face model"."""
    if version.path and (damage := folders.damage(Path(version.path))):
        raise ForgewayError(
            f"the folder of version {version.version}, {version.path}, cannot be used: {damage}; "
            "run this where the trainer's weights are mounted, or choose another --version"
        )
    disable_progress_bar()
    target = to.resolve()
    staging = target / f".{secrets.token_hex(8)}.partial"
    remove_target = not target.exists()
    try:
        staging.mkdir(parents=True)
        try:
            kind = _write(model, version, staging, merge, getattr(torch, dtype))
            for file in list(staging.iterdir()):
                if file.is_file():
                    file.chmod(0o644)  # safetensors makes its files private, and an engine may be another user
                file.rename(target / file.name)
            remove_target = False
        finally:
            folders.remove(target if remove_target else staging)
    except (OSError, SafetensorError) as error:
        raise ForgewayError(f"cannot write {to}: {error}; give --to another place") from None
    return kind


def _write(model: str, version: Version, folder: Path, merge: bool, dtype: torch.dtype) -> str:
    if version.path is None:
        _write_merged(Checkpoint(model), {}, folder, dtype)
    elif not version.lora_rank:
        _write_full_weights(model, Path(version.path), folder)
    elif merge:
        base = Checkpoint(model)
        _write_merged(base, read_updates(Path(version.path), base.skeleton), folder, dtype)
    else:
        return _write_adapter(model, Path(version.path), folder)
    return "a Hugging Face model"


def _write_adapter(model: str, version: Path, folder: Path) -> str:
    """It is written anew and not copied, because release 0.1.0 stored names that vLLM ignores in a wrapper."""
    files = AdapterFiles(LoraConfig.from_pretrained(str(version)), model)
    weights = dict(files.read(version))
    files.write(folder, weights.items())
    load_tokenizer(model).save_pretrained(folder)
    if files.expert_form and not files.expert_form.loads_in_peft and any(map(is_expert_factor, weights)):
        return f"an adapter for {model} in vLLM's form. {_NOT_FOR_PEFT}"
    return f"a PEFT adapter for {model}"


def _write_merged(base: Checkpoint, updates: Mapping[str, Update], folder: Path, dtype: torch.dtype) -> None:
    parameters = dict(base.skeleton.named_parameters(remove_duplicate=False))

    def merged() -> Weights:
        for name, weight in base.read():
            if name in updates:
                weight = weight.float() + updates[name]()  # in float32, so that the sum is rounded only once
            yield name, weight.to(dtype) if name in parameters else weight

    write_model(folder, base, merged(), dtype)


def _write_full_weights(model: str, version: Path, folder: Path) -> None:
    if read_config(str(version))["model_type"] == read_config(model)["model_type"]:
        for file in version.iterdir():
            if file.is_file() and file.name != folders.CHECKSUMS:
                shutil.copyfile(file, folder / file.name)
        copy_companion_files(model, folder)
    else:  # release 0.1.0 stored a text model without its wrapper
        decoder = Checkpoint(str(version)).skeleton.to(load_text_config(str(version)).dtype)
        files = ModelFiles(decoder, model)
        files.write(folder, files.read(version))
