"""Loads folders with vLLM's own model classes and loaders. It is a script for vLLM's Python, and imports nothing of ours.

It reads a JSON list of jobs from the file named first, and writes what vLLM took of each to the file named second.
"""

import importlib.abc
import importlib.machinery
import json
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock

import torch
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading


class WithoutTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The wrappers' modules import their image processors, and so torchvision. Loading weights never calls it."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] == "torchvision":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = MagicMock().__getattr__


def loaded(folder, rendezvous, **options):
    (architecture,) = json.loads(Path(folder, "config.json").read_bytes())["architectures"]
    # vLLM would start a process to inspect a class that it has not imported.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    arguments = EngineArgs(model=folder, dtype="float32", max_model_len=128, enforce_eager=True, **options)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
        destroy_model_parallel()  # only a mixture gets a group for its experts
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        for weight in model.parameters():
            weight.data.zero_()
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model, config


def factors(base, written):
    """For each parameter, how many times larger it is after loading the written folder. None if it is no multiple."""
    theirs = dict(written.named_parameters())
    return {
        name: next((factor for factor in (1, 2) if torch.equal(weight * factor, theirs[name])), None)
        for name, weight in base.named_parameters()
    }


def adapted_modules(model, config, folder):
    """The adapter's modules under vLLM's names, and whether the model applies each."""
    worker = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
    with set_current_vllm_config(config):
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
        worker.create_lora_manager(model, config)
    manager = worker._adapter_manager
    applied = {*manager.modules, *(part for parts in manager.packed_modules.values() for part in parts)}
    names = worker._load_adapter(LoRARequest("adapter", 1, folder)).loras
    return {name: name.removesuffix(".base_layer") in applied for name in names}  # fused experts come as two modules


def run(job, rendezvous):
    try:
        base, _ = loaded(job["base"], rendezvous)
        written, _ = loaded(job["doubled"], rendezvous)
        adaptable, config = loaded(job["base"], rendezvous, enable_lora=True, lora_target_modules=job["targets"])
        return {"factors": factors(base, written), "adapted": adapted_modules(adaptable, config, job["adapter"])}
    except Exception:
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    sys.meta_path.append(WithoutTorchvision())
    jobs = json.loads(Path(sys.argv[1]).read_bytes())
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[2]).write_text(json.dumps([run(job, f"{scratch}/rendezvous") for job in jobs]))
