"""What stock vLLM lacks for a draft model that keeps up with the policy.

This file runs in vLLM's environment, not in Forgeway's: its folder goes on PYTHONPATH, and vLLM mixes `Extension` into
its workers (`--worker-extension-cls forgeway_vllm.Extension`). It must import nothing from Forgeway.
"""

# mypy: disable-error-code="import-not-found"

import copy
import importlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.platforms import current_platform

_OLD_SAMPLER = "vllm.v1.sample.rejection_sampler"


class Extension:
    vllm_config: Any
    model_runner: Any

    def reload_draft_weights(self, weights_path: str) -> None:
        """Called through `POST /collective_rpc`. vLLM's own `reload_weights` leaves the draft as it is."""
        draft = self.model_runner.get_draft_model()
        if draft is None:
            raise ValueError("this vLLM has no draft model; start it with --speculative-config")
        # A reload that fails midway leaves the draft without weights, and the next request then ends the server.
        if not any(Path(weights_path).glob("*.safetensors")):
            raise ValueError(f"there are no weights in {weights_path}; vLLM must see the trainer's weights folder")
        config = copy.copy(self.vllm_config)
        config.model_config = copy.copy(config.speculative_config.draft_model_config)
        config.lora_config = None
        with set_current_vllm_config(config):
            reload_weights(config, draft, None, weights_path, is_checkpoint_format=True)


def _per_token(
    values: torch.Tensor, ends: torch.Tensor, total: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Give each drafted token its request's value. `ends` says where each request's tokens end."""
    owners = torch.searchsorted(ends.long(), torch.arange(total), right=True)
    return torch.where(values == replace_from, replace_to, values)[owners]


# The CPU's kernel for this writes into an integer copy of its output, so temperatures stay uninitialised: drafts are
# then checked against a wrong distribution, which gives junk tokens and wrong logprobs. vLLM 0.34 no longer has
# that module.
if current_platform.is_cpu() and find_spec(_OLD_SAMPLER):
    vars(importlib.import_module(_OLD_SAMPLER))["expand_batch_to_tokens"] = _per_token
