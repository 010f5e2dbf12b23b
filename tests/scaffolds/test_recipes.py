"""What holds for every `--scaffold` recipe, without the programs themselves."""

import json
import tomllib
from pathlib import Path

import pytest

from forgeway.adapters.scaffolds import SCAFFOLDS, Connection

URL = "http://127.0.0.1:8400/e/ep-1/v1"


def apply(name, folder, model="policy"):
    variables = SCAFFOLDS[name](Connection(URL, "secret-key", model, 32_768, folder))
    return variables, {path: path.read_text(encoding="utf-8") for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", SCAFFOLDS)
def test_both_sdks_are_pointed_at_the_episode_and_the_key_is_in_no_file(name, tmp_path):
    variables, files = apply(name, tmp_path)
    assert (variables["OPENAI_BASE_URL"], variables["ANTHROPIC_BASE_URL"]) == (URL, URL.removesuffix("/v1"))
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"] == "secret-key"
    assert not any("secret-key" in text for text in files.values())


@pytest.mark.parametrize("name", ["codex", "claude-code", "opencode", "qwen-code"])
def test_a_scaffold_that_compacts_is_told_the_size_of_the_context(name, tmp_path):
    variables, files = apply(name, tmp_path)
    assert any("32768" in text for text in [*variables.values(), *files.values()])


@pytest.mark.parametrize("name", ["codex", "opencode", "qwen-code"])
def test_a_model_name_stays_text_in_a_config_file(name, tmp_path):
    model = 'a"\\\n[b]\x7f😀'
    [(path, text)] = apply(name, tmp_path, model)[1].items()
    config = tomllib.loads(text) if path.suffix == ".toml" else json.loads(text)
    assert config["model"] == model or config["model"] == f"forgeway/{model}" or config["model"]["name"] == model


def test_paths_hold_in_the_episodes_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables, _ = apply("codex", Path("relative"))
    assert Path(variables["CODEX_HOME"]) == tmp_path.resolve() / "relative/codex"
