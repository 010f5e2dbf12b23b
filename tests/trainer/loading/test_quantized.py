import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from forgeway.errors import ForgewayError
from forgeway.modeling import quantized
from forgeway.modeling.decoder import load_decoder
from forgeway.settings import RewardSettings, Settings
from forgeway.trainer.checkpoint.export import export_weights
from forgeway.trainer.step.batch import TrainBatch
from forgeway.types import Version
from tests.support.quantized import GPT_OSS, edit_config, quantize
from tests.support.training import new_learner, random_group, save_byte_model

IDS = torch.arange(3, 20)[None]


def assert_same_model(found, twin):
    expected = AutoModelForCausalLM.from_pretrained(twin, dtype=found.dtype)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(found(IDS).logits, expected(IDS).logits)


@pytest.mark.parametrize(
    ("family", "kind", "dtype"),
    [
        ("minimax_m2", "fp8", torch.float32),
        ("qwen3_moe", "fp8", torch.bfloat16),
        ("llama", "fp8_by_tensor", torch.float32),
        ("qwen3_moe", "fp8_by_row", torch.float32),
        ("qwen3", "compressed_blocks", torch.float32),
        ("gpt_oss", "mxfp4", torch.float32),
    ],
)
def test_a_quantized_checkpoint_loads_as_its_dequantized_model(tmp_path, monkeypatch, family, kind, dtype):
    monkeypatch.setattr(quantized, "PIECE_ELEMENTS", 250)  # pieces that cut the blocks
    folder = save_byte_model(tmp_path / "model", family, **GPT_OSS if kind == "mxfp4" else {})
    twin = quantize(folder, kind)
    decoder = load_decoder(folder, dtype)
    assert_same_model(decoder, twin)
    assert "quantization_config" not in decoder.config.to_dict()


@pytest.fixture
def fp8_model(tmp_path):
    folder = save_byte_model(tmp_path / "model")
    quantize(folder, "fp8")
    return folder


def test_a_quantized_checkpoint_that_names_no_type_is_served_in_bfloat16(fp8_model):
    edit_config(fp8_model, dtype=None)
    assert {weight.dtype for weight in load_decoder(fp8_model, "auto").parameters()} == {torch.bfloat16}


def test_scales_are_applied_also_where_the_config_does_not_mention_them(tmp_path):
    folder = save_byte_model(tmp_path / "model")
    twin = quantize(folder, "fp8_by_row")
    edit_config(folder, quantization_config=None)
    assert_same_model(load_decoder(folder, torch.float32), twin)


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        ({"quant_method": "awq", "bits": 4}, "quantized with awq"),
        ({"load_in_4bit": True}, "a method that its config does not name"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "as pack-quantized"),
        ({"quant_method": "compressed-tensors", "format": "float-quantized", "transform_config": {"a": 1}}, "rotated"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, r"block size of \[128, 128\]"),
        ({"quant_method": "fp8"}, "block size of none"),
    ],
)
def test_another_quantization_is_refused_with_its_cause_and_the_fix(fp8_model, described, cause):
    edit_config(fp8_model, quantization_config=described)
    with pytest.raises(ForgewayError, match=f"{cause}.*Set train.draft_model to an unquantized"):
        load_decoder(fp8_model, torch.float32, setting="train.draft_model")


@pytest.mark.parametrize(("fault", "cause"), [("no scales", "its scales are not in"), ("integers", "to torch.int8")])
def test_a_weight_that_is_not_what_its_config_says_is_refused(fp8_model, fault, cause):
    path, key = Path(fp8_model, "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    if fault == "integers":
        tensors[key] = tensors[key].view(torch.int8)
    else:
        del tensors[f"{key}_scale_inv"]
    save_file(tensors, path)
    with pytest.raises(ForgewayError, match=f"{key} .*{cause}"):
        load_decoder(fp8_model, torch.float32)


def assert_is_not_quantized(folder):
    assert "quantization_config" not in json.loads(Path(folder, "config.json").read_text())
    stored = {key: tensor for file in Path(folder).glob("*.safetensors") for key, tensor in load_file(file).items()}
    assert {tensor.dtype for tensor in stored.values()} == {torch.float32}
    assert not [key for key in stored if "scale" in key or key.endswith("_blocks")]


@pytest.mark.parametrize(("family", "kind", "rank"), [("gpt_oss", "mxfp4", 0), ("minimax_m2", "fp8", 4)])
def test_weights_that_are_trained_from_a_quantized_base_are_written_unquantized(tmp_path, family, kind, rank):
    folder = save_byte_model(tmp_path / "model", family, **GPT_OSS)
    twin = quantize(folder, kind)
    learner = new_learner(Settings(model=folder, home=tmp_path, train={"lora_rank": rank}))
    learner.gradient(TrainBatch.from_groups([random_group(0)], RewardSettings()))
    learner.update(1e-2)
    probe = learner.snapshot()
    assert learner.write(tmp_path / "step") is None

    base = Version(version=0, state="live", name="base", path=None, lora_rank=0, probe=None)
    for version in (base, replace(base, version=1, path=str(tmp_path / "step"), lora_rank=rank)):
        export_weights(folder, version, tmp_path / str(version.version), merge=True, dtype="float32")
        assert_is_not_quantized(tmp_path / str(version.version))
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "0"), twin)
    ids = torch.tensor(probe.ids)
    logprobs = AutoModelForCausalLM.from_pretrained(tmp_path / "1")(ids[None]).logits[0, :-1].log_softmax(-1)
    assert logprobs.gather(-1, ids[1:, None])[:, 0].tolist() == pytest.approx(probe.logprobs, abs=1e-4)


def test_full_weights_of_a_quantized_model_are_refused_if_vllm_would_have_to_load_them(fp8_model, byte_model, tmp_path):
    on_vllm = {"home": tmp_path, "engine": {"urls": ["http://127.0.0.1:8000"]}}
    with pytest.raises(ForgewayError, match=r"vLLM cannot load its trained full weights.*Train an adapter"):
        new_learner(Settings(model=fp8_model, train={"lora_rank": 0}, **on_vllm))
    with pytest.raises(ForgewayError, match=r"unquantized copy as train.draft_model"):
        new_learner(Settings(model=byte_model, train={"draft_model": fp8_model}, **on_vllm))
