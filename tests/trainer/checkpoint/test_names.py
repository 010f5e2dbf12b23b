"""Versions and exports have the names, the layout and the files of the checkpoint that they were trained from."""

import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from forgeway.engine.lora import read_adapter, use_adapter
from forgeway.engine.runners import choose_runner
from forgeway.engine.vllm_command import vllm_command
from forgeway.engine.weights import load_model
from forgeway.modeling.decoder import load_decoder
from forgeway.settings import Settings
from forgeway.trainer.checkpoint import folders, model_folder
from forgeway.trainer.checkpoint.export import export_weights
from forgeway.trainer.checkpoint.hf_files import AdapterFiles, ModelFiles
from forgeway.types import Version
from tests.support.published_models import PROCESSOR, WRAPPED, save_published, stored_tensors
from tests.support.training import new_learner, save_byte_model, with_train
from tests.trainer.test_learner import step

WRAPPERS = [name if name == "qwen3_5" else pytest.param(name, marks=pytest.mark.slow) for name in WRAPPED]


def assert_gives(model, probe):
    with torch.no_grad():
        logprobs = model(torch.tensor([probe.ids])).logits[0, :-1].log_softmax(-1)
    assert logprobs[range(len(probe.logprobs)), probe.ids[1:]].tolist() == pytest.approx(probe.logprobs, abs=1e-3)


def trained(settings, folder, family, **train):
    model = save_published(folder / "base", family)
    learner = new_learner(with_train(settings.model_copy(update={"model": model}), **train))
    assert learner.policy.scorer.layout == "tree"
    probe, rank = step(learner, 0, folder / "v"), train["lora_rank"]
    return model, Version(version=1, state="live", name="v1", path=str(folder / "v"), lora_rank=rank, probe=probe)


def written(base, folder, change=torch.Tensor.detach):
    decoder = load_decoder(base, torch.float32)
    files, weights = ModelFiles(decoder, base), {name: change(each) for name, each in decoder.named_parameters()}
    folder.mkdir()
    files.write(folder, weights.items())
    torch.testing.assert_close(dict(files.read(folder)), weights, rtol=0, atol=0)
    return stored_tensors(folder)


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapped_models_adapter_has_the_checkpoints_names_and_opens_everywhere(tiny_settings, tmp_path, family):
    model, version = trained(tiny_settings, tmp_path, family, lora_rank=4, lora_experts=False)
    keys = load_file(Path(version.path, "adapter_model.safetensors"))
    layers = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys}
    assert {f"{layer}.weight" for layer in layers} < set(stored_tensors(model))
    assert all("language_model" in layer for layer in layers)

    served = load_model(model)
    with torch.inference_mode():
        with use_adapter(read_adapter(Path(version.path), served)):
            assert_gives(served, version.probe)
        assert choose_runner(served, 128).capacity >= 128

    export_weights(model, version, tmp_path / "adapter", merge=False, dtype="float32")
    export_weights(model, version, tmp_path / "merged", merge=True, dtype="float32")
    wrapper = AutoModelForImageTextToText.from_pretrained
    assert_gives(PeftModel.from_pretrained(wrapper(model), tmp_path / "adapter"), version.probe)
    assert_gives(wrapper(tmp_path / "merged"), version.probe)
    assert stored_tensors(tmp_path / "merged").keys() == stored_tensors(model).keys()


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapped_models_full_weights_keep_its_towers_its_config_and_its_processor(tiny_settings, tmp_path, family):
    model, version = trained(tiny_settings, tmp_path, family, lora_rank=0)
    export_weights(model, version, tmp_path / "export", merge=False, dtype="float32")
    base, exported = stored_tensors(model), stored_tensors(tmp_path / "export")
    untrained = [key for key in base if "language_model" not in key and "lm_head" not in key]
    assert exported.keys() == base.keys()
    assert untrained and all(torch.equal(base[key], exported[key]) for key in untrained)
    for name in ("config.json", PROCESSOR):
        ours, theirs = (json.loads(Path(folder, name).read_bytes()) for folder in (tmp_path / "export", model))
        ours.get("text_config", {}).pop("dtype", None)
        theirs.get("text_config", {}).pop("dtype", None)
        assert ours == theirs
    assert_gives(AutoModelForImageTextToText.from_pretrained(tmp_path / "export"), version.probe)
    assert_gives(load_model(version.path), version.probe)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "minimax_m2", "granitemoe", "mistral3"])
def test_unchanged_weights_are_written_exactly_as_they_were_published(tmp_path, family):
    base = save_published(tmp_path / "base", family)
    torch.testing.assert_close(written(base, tmp_path / "v"), stored_tensors(base), rtol=0, atol=0)


@pytest.mark.parametrize(("family", "is_told"), [("mistral3", True), ("llama", False)])
def test_vllm_is_told_to_read_the_files_that_the_trainer_reads_where_it_would_prefer_others(tmp_path, family, is_told):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    command = vllm_command(Settings(model=str(tmp_path)), host="127.0.0.1", port=8000)
    assert ("--config-format hf --load-format hf" in str(command)) == is_told


def test_a_tied_head_that_the_checkpoint_stores_is_written_anew(tmp_path):
    base = save_published(tmp_path / "base", "qwen3")
    tensors = {key: tensor.clone() for key, tensor in stored_tensors(base).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, f"{base}/model.safetensors", metadata={"format": "pt"})
    doubled = written(base, tmp_path / "v", lambda weight: 2 * weight.detach())
    assert torch.equal(doubled["lm_head.weight"], 2 * tensors["lm_head.weight"])


def test_a_checkpoint_in_torchs_format_and_without_the_bodys_prefix_is_written_as_safetensors(tmp_path):
    base = Path(save_byte_model(tmp_path / "base", "gpt2"))
    tensors = {key.removeprefix("transformer."): tensor.clone() for key, tensor in stored_tensors(base).items()}
    torch.save(tensors, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    torch.testing.assert_close(written(str(base), tmp_path / "v"), tensors, rtol=0, atol=0)


def test_full_weights_are_written_a_file_at_a_time_and_none_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(model_folder, "FILE_BYTES", 100_000)
    base, folder = save_published(tmp_path / "base", "qwen3_moe"), tmp_path / "v"
    decoder, given, files_so_far = load_decoder(base, torch.float32), [], []
    folder.mkdir()

    def weights():
        for name, weight in decoder.named_parameters():
            assert sum(earlier() is not None for earlier in given) <= 2
            files_so_far.append(len(list(folder.iterdir())))
            whole = weight.detach().clone()
            given.append(weakref.ref(whole))
            yield name, whole

    ModelFiles(decoder, base).write(folder, weights())
    assert files_so_far[-1] >= len(list(folder.glob("*.safetensors"))) - 2 > 2
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), decoder.state_dict())


def test_an_adapter_that_was_saved_on_the_whole_wrapper_is_read_without_its_tower(tmp_path):
    base = save_published(tmp_path / "base", "gemma3")
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert any("vision_tower" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    layers = [f"model.layers.{number}.self_attn.q_proj" for number in range(2)]
    names = {f"base_model.model.{layer}.lora_{side}.default.weight" for layer in layers for side in "AB"}
    assert dict(AdapterFiles(config, base).read(tmp_path / "adapter")).keys() == names
    assert list(read_adapter(tmp_path / "adapter", load_model(base)).layers) == layers


@pytest.mark.parametrize("rank", [2, pytest.param(0, marks=pytest.mark.slow)])
def test_a_checkpoint_that_was_stored_with_its_wrapper_resumes_without_it(tiny_settings, tmp_path, rank):
    """Release 0.1.0 stored Gemma's so."""
    base = save_published(tmp_path / "base", "gemma3")
    model = AutoModelForImageTextToText.from_pretrained(base)
    if rank:
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(model, config)
    weights = {name: weight.data.mul_(0.5) for name, weight in model.named_parameters() if weight.requires_grad}
    state = {f"{kind}:{name}": each.clone() for kind in ("weight", "mean", "square") for name, each in weights.items()}
    (tmp_path / folders.STATE).mkdir()
    save_file(state, tmp_path / folders.STATE / "rank-00000.safetensors", metadata={"updates": "1"})
    settings = with_train(tiny_settings.model_copy(update={"model": base}), lora_rank=rank)
    assert_gives(model, new_learner(settings, tmp_path).snapshot())


@pytest.mark.parametrize("rank", [2, 0])
def test_a_version_that_was_stored_without_its_wrapper_is_exported_with_it(tmp_path, rank):
    """Release 0.1.0 stored Qwen3.5's versions so."""
    base, folder = save_published(tmp_path / "base", "qwen3_5"), tmp_path / "v"
    model = AutoModelForCausalLM.from_pretrained(base)
    if rank:
        model = get_peft_model(model, LoraConfig(r=rank, target_modules=["q_proj"], init_lora_weights=False))
        model.save_pretrained(folder)
    else:
        model.lm_head.weight.data *= 2
        model.save_pretrained(folder, save_original_format=False)
    (folder / folders.STATE).mkdir()
    shutil.copyfile(f"{base}/model.safetensors", folder / folders.STATE / "rank-00000.safetensors")
    folders.seal(folder, {})

    version = Version(version=1, state="live", name="v1", path=str(folder), lora_rank=rank, probe=None)
    export_weights(base, version, tmp_path / "export", merge=False, dtype="float32")
    wrapper = AutoModelForImageTextToText.from_pretrained(base if rank else tmp_path / "export")
    exported = PeftModel.from_pretrained(wrapper, tmp_path / "export") if rank else wrapper
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(exported(ids).logits, model(ids).logits)
