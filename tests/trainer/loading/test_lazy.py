from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from forgeway.errors import ForgewayError
from forgeway.modeling.decoder import load_decoder
from forgeway.modeling.expert_files import is_expert_factor
from forgeway.modeling.reading import take_reader
from forgeway.settings import TrainSettings
from forgeway.trainer.model.adapter import with_adapter
from forgeway.trainer.model.trained import TrainedModel
from forgeway.trainer.ranks import Ranks
from tests.support.published_models import PLAIN, WRAPPED, save_published
from tests.support.quantized import GPT_OSS, edit_config, quantize
from tests.support.training import save_byte_model

CPU = torch.device("cpu")


def unread_names(folder, dtype=torch.bfloat16):
    """Loads the model lazily, reads it in three uneven shards, and holds it against the one that is loaded at once."""
    lazy, expected = load_decoder(folder, dtype, lazy=True), load_decoder(folder, dtype)
    assert dict(lazy.named_parameters()).keys() == dict(expected.named_parameters()).keys(), "the ties differ"
    torch.testing.assert_close(dict(lazy.named_buffers()), dict(expected.named_buffers()), atol=0, rtol=0)
    unread = set()
    for name, weight in lazy.named_parameters():
        found = weight
        if read := take_reader(weight):
            unread.add(name)
            assert weight.untyped_storage().nbytes() == weight.element_size()
            shards = torch.arange(len(weight)).chunk(3)
            found = torch.cat([read(int(rows[0]), int(rows[-1]) + 1, CPU) for rows in shards])
            assert (found.shape, found.dtype) == (weight.shape, weight.dtype)
        torch.testing.assert_close(found, expected.get_parameter(name), atol=0, rtol=0)
    return unread, set(dict(lazy.named_parameters()))


@pytest.mark.parametrize("family", [*PLAIN, *WRAPPED])
def test_every_weight_of_a_published_model_can_be_read_by_rows(tmp_path, family):
    unread, every = unread_names(save_published(tmp_path, family))
    assert unread == every


@pytest.mark.parametrize(("family", "kind"), [("minimax_m2", "fp8"), ("llama", "fp8_by_row"), ("gpt_oss", "mxfp4")])
def test_rows_that_cut_a_block_are_dequantized_as_in_the_whole_weight(tmp_path, family, kind):
    folder = save_byte_model(tmp_path / "model", family, **GPT_OSS)
    quantize(folder, kind)
    unread, every = unread_names(folder, torch.float32)
    assert unread == every


def test_a_pytorch_file_is_read_by_rows_too(tmp_path):
    folder = save_byte_model(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    unread, every = unread_names(folder)
    assert unread == every


def test_a_head_that_differs_from_its_tied_embeddings_stays_apart(tmp_path):
    folder = save_byte_model(tmp_path)
    edit_config(folder, tie_word_embeddings=True)
    unread, every = unread_names(folder)
    assert every - unread == {"lm_head.weight", "model.embed_tokens.weight"}


@pytest.mark.parametrize("key", ["self_attn.q_proj.weight", "mlp.experts.3.up_proj.weight"])
@pytest.mark.parametrize("fault", ["missing", "short"])
def test_every_rank_refuses_a_broken_weight_whoever_holds_it(tmp_path, key, fault):
    path = Path(save_byte_model(tmp_path, "qwen3_moe"), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weight = tensors.pop(f"model.layers.1.{key}")
    if fault == "short":
        tensors[f"model.layers.1.{key}"] = weight[:-1]
    save_file(tensors, path)
    with pytest.raises(ForgewayError, match=r"are damaged|lack model.layers.1"):
        load_decoder(str(tmp_path), torch.float32, lazy=True)


@pytest.mark.parametrize(
    ("family", "size", "ranks", "message"),
    [
        ("llama", 2, 2, "this llama model has no experts .* leave it at 1"),
        ("qwen3_moe", 2, 1, r"number of ranks \(1\) and of experts \(4\); set it to 1, or start"),
        ("qwen3_moe", 4, 6, r"number of ranks \(6\) and of experts \(4\); set it to 1 or 2,"),
        ("qwen3_moe", 8, 8, r"number of ranks \(8\) and of experts \(4\); set it to 1 or 2 or 4,"),
    ],
)
def test_expert_parallelism_that_cannot_work_is_refused_with_the_sizes_that_can(tmp_path, family, size, ranks, message):
    folder, train = save_byte_model(tmp_path, family), TrainSettings(expert_parallel=size)
    with pytest.raises(ForgewayError, match=f"train.expert_parallel is {size}, but .*{message}"):
        TrainedModel(folder, load_decoder, train=train, ranks=Ranks(CPU, size=ranks))


@pytest.mark.parametrize("lazy", [False, True])
def test_the_bias_that_steers_a_router_is_not_rounded(tmp_path, lazy):
    path = Path(save_byte_model(tmp_path, "minimax_m2"), "model.safetensors")
    bias = 8 + torch.arange(4) / 100  # in bfloat16 these are all 8
    tensors = {key: (bias if "e_score" in key else tensor).clone() for key, tensor in load_file(path).items()}
    save_file(tensors, path)
    decoder = load_decoder(str(tmp_path), torch.bfloat16, lazy=lazy)
    torch.testing.assert_close(decoder.model.layers[1].mlp.e_score_correction_bias, bias, atol=0, rtol=0)


def test_a_new_adapter_on_experts_is_made_by_rows_as_it_is_made_whole(tmp_path):
    folder = save_byte_model(tmp_path, "qwen3_moe")
    whole, lazy = (
        with_adapter(load_decoder(folder, torch.float32, lazy=lazy), folder, TrainSettings(), lazy=lazy)
        for lazy in (False, True)
    )
    factors = {name: weight for name, weight in lazy.named_parameters() if is_expert_factor(name)}
    for name, weight in factors.items():
        assert weight.untyped_storage().nbytes() == weight.element_size()
        read = take_reader(weight)
        assert torch.equal(torch.cat([read(0, 3, CPU), read(3, 4, CPU)]), whole.get_parameter(name))
    first_values = [whole.get_parameter(name)[:, 0, 0] for name in factors if name.endswith("lora_A")]
    assert len(torch.cat(first_values).unique()) == 2 * 2 * 4, "each layer, projection and expert has its own"
