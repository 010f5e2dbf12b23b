"""vLLM's own model classes and loaders take every tensor that the trainer writes, for each family that we list."""

import json
import os
import subprocess
from itertools import dropwhile, islice, takewhile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forgeway.engine.vllm_command import vllm_command
from forgeway.modeling.decoder import load_decoder
from forgeway.settings import Settings, TrainSettings
from forgeway.trainer.checkpoint.hf_files import ModelFiles
from forgeway.trainer.model.trained import TrainedModel
from tests.support import published_models
from tests.support.published_models import PLAIN, WRAPPED, save_published
from tests.support.training import CPU
from tests.support.vllm import CPU_ENVIRONMENT, VLLM

pytestmark = pytest.mark.vllm

SCRIPT = Path(published_models.__file__).with_name("vllm_loaders.py")
FAMILIES = [*WRAPPED, *PLAIN]


def write_folders(root, family):
    """The base model, full weights that are twice its own, and an adapter as the trainer makes it."""
    base, doubled, adapter = save_published(root / "base", family), root / "doubled", root / "adapter"
    doubled.mkdir()
    adapter.mkdir()
    decoder = load_decoder(base, torch.float32)
    ModelFiles(decoder, base).write(doubled, ((name, 2 * each.detach()) for name, each in decoder.named_parameters()))
    policy = TrainedModel(base, load_decoder, train=TrainSettings(lora_rank=8), ranks=CPU)
    policy.files.write(adapter, ((name, weight.detach()) for name, weight in policy.parameters.items()))
    arguments = vllm_command(Settings(model=base), host="127.0.0.1", port=0).arguments
    after_flag = dropwhile(lambda each: each != "--lora-target-modules", arguments)
    targets = list(takewhile(lambda each: not each.startswith("--"), islice(after_flag, 1, None)))
    return {"base": base, "doubled": str(doubled), "adapter": str(adapter), "targets": targets or None}


@pytest.fixture(scope="module")
def taken(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    jobs = [write_folders(root / family, family) for family in FAMILIES]
    (root / "jobs.json").write_text(json.dumps(jobs))
    # The CPU's latent attention takes only DeepSeek's real sizes. Without it the weights are the same.
    environment = os.environ | CPU_ENVIRONMENT | {"VLLM_MLA_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    # Without -P, the helper named `vllm` beside the script would be imported.
    command = [VLLM.with_name("python"), "-P", SCRIPT, "jobs.json", "taken.json"]
    subprocess.run(command, cwd=root, env=environment, check=True)
    results = json.loads((root / "taken.json").read_bytes())
    return {family: job | result for family, job, result in zip(FAMILIES, jobs, results, strict=True)}


@pytest.fixture(params=FAMILIES)
def family(request, taken):
    result = taken[request.param]
    assert "error" not in result, result["error"]
    return result


def test_each_trained_weight_reaches_its_parameter_and_the_towers_stay_as_they_were(family):
    factors = family["factors"]
    is_wrapped = any(name.startswith("language_model.") for name in factors)

    def is_trained(name):
        return name.startswith("language_model.") or not is_wrapped

    # A router's bias is no parameter of the trainer's, and a parameter of vLLM's.
    expected = {name: 2 if is_trained(name) and "e_score_correction" not in name else 1 for name in factors}
    assert factors == expected


def test_each_layer_of_the_adapter_is_applied(family):
    tensors = load_file(Path(family["adapter"], "adapter_model.safetensors"))
    assert [name for name, is_applied in family["adapted"].items() if not is_applied] == []
    assert 2 * len(family["adapted"]) == len(tensors) > 0
