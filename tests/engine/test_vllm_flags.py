"""A user's flags for vLLM, joined with ours."""

import json
import shlex
from itertools import pairwise

import pytest

from forgeway.engine.vllm_command import vllm_command
from forgeway.errors import ForgewayError
from forgeway.settings import Settings
from tests.support.stack import run_command


def flags(line, lora_rank=16):
    """Each flag's last value, which is the one that vLLM takes."""
    settings = Settings.model_validate({"train": {"lora_rank": lora_rank}})
    return dict(pairwise(vllm_command(settings, host="127.0.0.1", port=8000, own_flags=shlex.split(line)).arguments))


@pytest.mark.parametrize(
    ("line", "theirs"),
    [
        ("", {}),
        ("""--hf-overrides '{"a": {"b": 1}}'""", {"a": {"b": 1}}),
        ("""--hf_overrides='{"a": "x=y.z"}'""", {"a": "x=y.z"}),
        (
            "--hf-overrides.rope.factor 4.0 --hf-overrides.rope.rope_type=yarn",
            {"rope": {"factor": 4, "rope_type": "yarn"}},
        ),
        ("--hf-overrides.architectures+ A,B", {"architectures": ["A", "B"]}),
        ("--hf-overrides.head_dtype model", {"head_dtype": "model"}),
    ],
)
def test_overrides_are_merged_in_each_form_that_vllm_takes(line, theirs):
    assert json.loads(flags(line)["--hf-overrides"]) == {"head_dtype": "float32"} | theirs


@pytest.mark.parametrize("line", ["--hf-overrides {a:1}", "--hf-overrides [1]", "--hf-overrides"])
def test_overrides_that_are_no_json_object_are_refused(line):
    with pytest.raises(ForgewayError, match="give it a JSON object"):
        flags(line)


@pytest.mark.parametrize(
    ("line", "lora_rank", "count"),
    [("", 16, "1"), ("--data-parallel-size 2", 16, "1"), ("-dp 2 --headless", 16, "0"), ("-dp 2", 0, None)],
)
def test_adapters_are_loaded_through_one_api_server(line, lora_rank, count):
    assert flags(line, lora_rank).get("--api-server-count") == count


def test_the_command_takes_flags_for_vllm_after_two_dashes():
    printed = run_command("engine", "--print-vllm-command", "--", "-tp", "2", "--hf-overrides", '{"a": 1}').stdout
    assert shlex.split(printed)[-4:] == ["-tp", "2", "--hf-overrides", '{"head_dtype": "float32", "a": 1}']
