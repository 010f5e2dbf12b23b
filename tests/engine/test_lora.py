import json

import pytest
from safetensors.torch import load_file, save_file

from forgeway.engine.lora import read_adapter
from forgeway.errors import ForgewayError
from tests.support.tiny_models import tiny_model
from tests.support.vllm import save_random_adapter


@pytest.fixture
def folder(tmp_path):
    save_random_adapter(tiny_model(), tmp_path)
    return tmp_path


def test_an_adapter_whose_keys_name_no_layer_is_refused(folder):
    file = folder / "adapter_model.safetensors"
    save_file({key.replace("model.layers", "wrong.layers"): t.clone() for key, t in load_file(file).items()}, file)
    with pytest.raises(ForgewayError, match=r"wrong\.layers.* fits no linear layer"):
        read_adapter(folder, tiny_model())


def test_an_adapter_of_another_model_is_refused(folder):
    with pytest.raises(ForgewayError, match="serve the model that it was trained on"):
        read_adapter(folder, tiny_model(hidden_size=64))


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_a_file_that_was_cut_short_is_refused(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ForgewayError, match="cannot read the adapter"):
        read_adapter(folder, tiny_model())


def test_a_kind_of_lora_that_would_be_served_wrongly_is_refused(folder):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"alpha_pattern": {"q_proj": 64}}))
    with pytest.raises(ForgewayError, match="uses alpha_pattern"):
        read_adapter(folder, tiny_model())
