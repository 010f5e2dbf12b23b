"""Forgeway's extension must load in a vLLM that has dropped the sampler which it mends."""

import runpy
import sys
from pathlib import Path

import pytest

EXTENSION = Path(__file__).parents[2] / "engine/vllm_extension/forgeway_vllm.py"
SAMPLER = "vllm.v1.sample.rejection_sampler"


@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("has_sampler", [False, True], ids=["0.34", "0.32"])
def test_the_old_sampler_is_mended_only_on_a_cpu_and_only_where_it_exists(tmp_path, monkeypatch, on_cpu, has_sampler):
    modules = {
        "vllm.config": "set_current_vllm_config = None",
        "vllm.model_executor.model_loader.reload.inplace": "reload_weights = None",
        "vllm.platforms": f"class current_platform: is_cpu = lambda: {on_cpu}",
        "vllm.v1.sample.ops": "",
        **({SAMPLER: ""} if has_sampler else {}),
    }
    for name, source in modules.items():
        file = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert "Extension" in runpy.run_path(str(EXTENSION))
        assert hasattr(sys.modules.get(SAMPLER), "expand_batch_to_tokens") == (on_cpu and has_sampler)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
            del sys.modules[name]
