"""Mistakes that a process names at its start, and errors that the stack must pass on."""

import json
import logging
import sys

import pytest
import torch
from huggingface_hub import constants

from forgeway import ForgewayError, logs
from forgeway.engine.weights import load_model
from forgeway.hub import load_tokenizer
from forgeway.modeling.decoder import load_decoder
from forgeway.settings import Settings
from forgeway.trainer.ranks import Ranks
from forgeway.up.children import Child
from forgeway.up.ports import free_port
from forgeway.up.stack import Stack
from tests.support.stack import run_command


@pytest.mark.parametrize("start", [Ranks.join, lambda: load_model("unused")], ids=["trainer", "engine"])
@pytest.mark.parametrize(("build", "cause"), [(None, "built without CUDA"), ("13.0", "update the driver")])
def test_a_gpu_that_is_named_and_missing_is_an_error(monkeypatch, start, build, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(ForgewayError, match=f"names the GPU '0'.*{cause}"):
        start()


@pytest.mark.parametrize("named", ["", "-1"])
def test_without_a_named_gpu_the_cpu_is_used(monkeypatch, named):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", named)
    assert Ranks.join().device.type == "cpu"


def test_up_on_an_adapter_names_the_merged_export_and_starts_nothing(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    done = run_command("up", "--model", "./adapter", "--home", tmp_path / "home", "--port", free_port(), cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("error: './adapter' is a LoRA adapter")
    assert "forgeway export weights --merge" in done.stderr
    assert not (tmp_path / "home/postgres").exists()


@pytest.mark.parametrize(
    "load", [load_tokenizer, lambda name: load_decoder(name, "auto")], ids=["tokenizer", "weights"]
)
def test_an_adapter_from_the_hub_is_refused_too(tmp_path, monkeypatch, load):
    repository, revision = tmp_path / "models--someone--adapter", "0" * 40
    for name, text in (("refs/main", revision), (f"snapshots/{revision}/adapter_config.json", "{}")):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ForgewayError, match="is a LoRA adapter"):
        load("someone/adapter")


@pytest.mark.parametrize("formatter", [logs._TextFormatter, logs._JsonFormatter], ids=["text", "json"])
def test_the_stacks_errors_and_the_cause_of_a_crash_are_shown_in_either_format(tmp_path, monkeypatch, formatter):
    def line(level, message, **more):
        record = logging.makeLogRecord({"levelname": level, "msg": message, **more})
        return formatter("trainer").format(record) + "\n"

    monkeypatch.setattr(sys, "executable", "false")
    child, problems = Child("trainer", {}, tmp_path), []
    child.process.wait()
    failure = (KeyError, KeyError("the cause"), None)
    lines = [line("INFO", "an ERROR in passing"), json.dumps([1]) + "\n", line("ERROR", "long " * 99, exc_info=failure)]
    child.log.write_text("".join(lines))
    stack = Stack(Settings(home=tmp_path), None, lambda _: None, problems.append)
    stack.children["trainer"] = child
    with pytest.raises(ForgewayError, match=r"the trainer stopped \(KeyError: 'the cause'\)"):
        stack.check()
    assert problems == lines[-1].splitlines()[:1]
