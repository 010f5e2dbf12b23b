"""Reading a model's tokenizer. A copy that is already here is used without asking the hub, which may be far or down."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

# AutoTokenizer would import torch. This class takes the model's tokenizer.json as it is.
from transformers import PreTrainedTokenizerFast
from transformers.utils.hub import cached_file


def read_tokenizer(model: str) -> Any:
    with suppress(Exception):  # a download may have stopped at any file
        tokenizer = PreTrainedTokenizerFast.from_pretrained(model, local_files_only=True)
        if tokenizer.chat_template:
            return tokenizer
    try:
        return PreTrainedTokenizerFast.from_pretrained(model)
    except (OSError, ValueError) as error:
        if "backend tokenizer" not in str(error):
            raise
        raise ValueError("it has no tokenizer.json") from None
    except Exception as error:  # the tokenizers library raises nothing narrower for a damaged file
        raise ValueError(f"its tokenizer files cannot be read ({error})") from None


def read_eos_ids(model: str) -> list[int]:
    for local_files_only in (True, False):
        with suppress(OSError):
            path = cached_file(model, "generation_config.json", local_files_only=local_files_only)
            eos = json.loads(Path(path).read_bytes()).get("eos_token_id") if path else None
            return [eos] if isinstance(eos, int) else eos or []
    return []
