"""Loading a model's files, with one message for every way in which the model can be missing. Private."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .errors import ForgewayError

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Wrap a `from_pretrained` call."""
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".") if str(error).strip() else type(error).__name__
        raise ForgewayError(
            f"cannot load the model {model!r}: {reason}. Set `model` (or --model) to a Hugging Face name that this "
            "machine can download, or to a folder that holds the model; a gated model needs HF_TOKEN"
        ) from None


def tokenizer_fingerprint(tokenizer: "Tokenizer") -> str:
    """Equal for tokenizers whose ids mean the same text."""
    vocabulary = sorted(tokenizer.get_vocab(with_added_tokens=True).items())
    return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]
