"""How vLLM must be started for given settings. Imports neither torch nor vLLM."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from forgeway.errors import ForgewayError
from forgeway.lora.families import EXPERTS, load_family, load_model_type
from forgeway.mixture.config import load_mixture
from forgeway.settings import Settings

from .vllm_extension.forgeway_flags import joined

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only values that --max-lora-rank takes
_DRAFT_TOKENS = 3
_EXTENSION = Path(__file__).resolve().with_name("vllm_extension")
# With any of these, vLLM refuses to start if it is also asked for routes.
_RULES_OUT_ROUTES = re.compile(
    r"""(?<!\S)(-pp|-dcp|-pcp|--(pipeline|decode.context|prefill.context).parallel.size)[ =](?!1\b)\d+
    | --no.enable.prefix.caching
    | (Nixl\w*|MoRIIO|Mooncake)Connector""",
    re.VERBOSE,
)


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
    # The trainer rebuilds the grammar of a JSON schema with llguidance, and applies it from a reply's first token.
    arguments += ["--structured-outputs-config", json.dumps({"backend": "guidance", "enable_in_reasoning": True})]
    arguments += ["--enable-prompt-tokens-details", "--scheduling-policy", "priority"]
    arguments += ["--enable-scale-out"]  # the route /inference/v1/generate
    if _is_mistrals(settings.model):
        # vLLM would prefer Mistral's own files, whose names and layout are not those that the trainer writes.
        arguments += ["--config-format", "hf", "--load-format", "hf"]
    if _returns_routes(settings, own_flags):
        arguments += ["--enable-return-routed-experts"]
    if rank := settings.train.lora_rank:
        if rank > _LORA_RANKS[-1]:
            raise ForgewayError(f"vLLM serves adapters up to rank {_LORA_RANKS[-1]}; lower train.lora_rank from {rank}")
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        arguments += ["--enable-lora", "--max-loras", "4"]
        arguments += ["--max-lora-rank", str(min(size for size in _LORA_RANKS if size >= rank))]
        if modules := _adapted_modules(settings):
            arguments += ["--lora-target-modules", *modules]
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


def _is_mistrals(model: str) -> bool:
    try:
        return load_model_type(model).startswith(("mistral", "ministral", "mixtral"))
    except ForgewayError:  # the model may be only on vLLM's machine
        return False


def _returns_routes(settings: Settings, own_flags: Sequence[str]) -> bool:
    setting = settings.train.routing_replay
    if setting is False or (setting == "auto" and load_mixture(settings.model) is None):
        return False
    found = _RULES_OUT_ROUTES.search(" ".join(own_flags))
    obstacle = "engine.prefill_urls" if settings.engine.prefill_urls else found and found[0]
    if obstacle and setting is True:
        raise ForgewayError(
            f"vLLM gives no routes with {obstacle}; leave that out, or set train.routing_replay to false"
        )
    return not obstacle


def _adapted_modules(settings: Settings) -> list[str]:
    """Empty if they are not known. vLLM then keeps room for an adapter in every layer, the head and routers included."""
    try:
        family = load_family(settings.model)
    except ForgewayError:  # the model may be only on vLLM's machine
        return []
    if family.linear and family.experts and settings.train.lora_experts:
        return [*family.linear, EXPERTS]
    return list(family.linear)
