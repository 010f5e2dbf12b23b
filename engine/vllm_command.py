"""How vLLM must be started for given settings. Imports neither torch nor vLLM."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from forgeway.errors import ForgewayError
from forgeway.settings import Settings

from .vllm_extension.forgeway_flags import joined

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only values that --max-lora-rank takes
_DRAFT_TOKENS = 3
_EXTENSION = Path(__file__).resolve().with_name("vllm_extension")


@dataclass(frozen=True)
class VllmCommand:
    environment: dict[str, str]
    arguments: list[str]
    """What follows `vllm serve`."""

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*variables, shlex.join(["vllm", "serve", *self.arguments])])


def vllm_command(settings: Settings, *, host: str, port: int, own_flags: Sequence[str] = ()) -> VllmCommand:
    environment = {}
    arguments = [settings.model, "--host", host, "--port", str(port)]
    # The trainer scores the distribution that was sampled: no defaults from the checkpoint, and no raw logprobs.
    arguments += ["--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"]
    arguments += ["--hf-overrides", json.dumps({"head_dtype": "float32"})]  # as in the trainer
    arguments += ["--enable-prompt-tokens-details", "--scheduling-policy", "priority"]
    arguments += ["--enable-scale-out"]  # the route /inference/v1/generate
    if rank := settings.train.lora_rank:
        if rank > _LORA_RANKS[-1]:
            raise ForgewayError(f"vLLM serves adapters up to rank {_LORA_RANKS[-1]}; lower train.lora_rank from {rank}")
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        arguments += ["--enable-lora", "--max-loras", "4"]
        arguments += ["--max-lora-rank", str(min(size for size in _LORA_RANKS if size >= rank))]
        # With --data-parallel-size, vLLM would start several API servers, and then refuse to load adapters as it runs.
        arguments += ["--api-server-count", "1"]
    if draft := settings.train.draft_model:
        speculation = {"method": "draft_model", "model": draft, "num_speculative_tokens": _DRAFT_TOKENS}
        environment["PYTHONPATH"] = str(_EXTENSION)
        arguments += ["--speculative-config", json.dumps(speculation)]
        arguments += ["--worker-extension-cls", "forgeway_vllm.Extension"]
    if draft or not rank:
        environment["VLLM_SERVER_DEV_MODE"] = "1"  # the routes that swap weights
    try:
        return VllmCommand(environment, joined(arguments, own_flags))
    except ValueError as error:
        raise ForgewayError(str(error)) from None
