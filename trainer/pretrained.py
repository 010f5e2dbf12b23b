"""Reading a model's published files. A copy that is already here is used without asking the hub."""

from contextlib import suppress
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from forgeway.errors import ForgewayError
from forgeway.hub import loading


def load_tokenizer(source: str) -> Any:
    """The class that the gateway uses, so that both have the same fingerprint."""
    with loading(source):
        return _load(PreTrainedTokenizerFast, source)


def load_decoder(source: str, dtype: torch.dtype) -> PreTrainedModel:
    try:
        with loading(source):
            decoder, report = _load(AutoModelForCausalLM, source, dtype=dtype, output_loading_info=True)
    except (SafetensorError, RuntimeError) as error:
        raise ForgewayError(f"the weights of {source!r} cannot be read ({error}); fetch or save them again") from None
    if report["missing_keys"]:
        raise ForgewayError(
            f"{source!r} has no weight {min(report['missing_keys'])}; use a whole causal language model"
        )
    assert isinstance(decoder, PreTrainedModel)
    return decoder


def _load(kind: Any, source: str, **options: Any) -> Any:
    with suppress(OSError, ValueError):
        return kind.from_pretrained(source, local_files_only=True, **options)
    return kind.from_pretrained(source, **options)
