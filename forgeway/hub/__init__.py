"""The one way to find a model's config, tokenizer and files, from a folder or from the Hugging Face Hub. Private.

Invariants:
- A complete local copy is used without asking the Hub, which may be slow or down.
- A model that cannot be loaded raises a `ForgewayError` that names the cause and the fix.
- Nothing here needs torch, which the gateway's install lacks. transformers is imported inside each function, so that
  importing this module is quick.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ..errors import ForgewayError

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedConfig

MODEL_SETTING = "`model` (or --model)"
_ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class UnknownQuantization(Exception):
    """The message completes "because …". `loading` adds the fix."""


def load_text_config(source: str, *, setting: str = MODEL_SETTING) -> "PreTrainedConfig":
    """The config of the decoder that `load_decoder` gives."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    with loading(source, setting):
        config = local_first(AutoConfig.from_pretrained, source)
    text = getattr(config, "text_config", None)
    if text is None or text.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return cast("PreTrainedConfig", config)
    # A wrapper states these for the whole checkpoint, and its text config may leave them out.
    for name in ("tie_word_embeddings", "quantization_config", "dtype"):
        if value := getattr(config, name, None):
            setattr(text, name, value)
    return cast("PreTrainedConfig", text)


def read_config(source: str) -> dict[str, Any]:
    """config.json as it is. transformers would import torch, and add defaults that an engine's copy may not know."""
    with loading(source):
        path = find_file(source, "config.json")
        if path is None:
            raise ValueError("it has no config.json")
        return cast("dict[str, Any]", json.loads(Path(path).read_bytes()))


def weight_files(source: str) -> list[Path]:
    """The files that `load_decoder` reads. Those of a model on the Hub are downloaded if they are not here yet."""
    with loading(source):
        return cast("list[Path]", local_first(_weight_files, source))


def load_tokenizer(source: str, *, setting: str = MODEL_SETTING) -> Any:
    """Load the model's tokenizer.json as it is, so that every process gets the same ids and the same fingerprint."""
    from transformers import PreTrainedTokenizerFast  # AutoTokenizer would import torch

    _refuse_adapter(source, setting)
    # An interrupted download can leave any file missing, the chat template included.
    with suppress(Exception):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(source, local_files_only=True)
        if tokenizer.chat_template:
            return tokenizer
    with loading(source, setting):
        try:
            return PreTrainedTokenizerFast.from_pretrained(source)
        except OSError:
            raise
        except Exception as error:  # the tokenizers library raises nothing narrower for a damaged file
            if find_file(source, "tokenizer.json") is None:
                raise ValueError("it has no tokenizer.json") from None
            raise ValueError(f"its tokenizer files cannot be read ({error})") from None


def load_eos_ids(source: str) -> list[int]:
    """The end-of-sequence ids in the model's generation_config.json, if it has that file."""
    with loading(source):
        path = find_file(source, "generation_config.json")
        eos = path and json.loads(Path(path).read_bytes()).get("eos_token_id")
    if isinstance(eos, int):
        return [eos]
    return eos or []


def find_file(source: str, name: str) -> Any:
    """The local path of one of the model's files, or None if the model has no such file."""
    from transformers.utils.hub import cached_file

    with suppress(OSError):
        return local_first(cached_file, source, filename=name)


def tokenizer_fingerprint(tokenizer: "Tokenizer") -> str:
    """A hash of the vocabulary. It is equal for tokenizers whose ids mean the same text."""
    vocabulary = sorted(tokenizer.get_vocab(with_added_tokens=True).items())
    return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


@contextmanager
def loading(source: str, setting: str = MODEL_SETTING) -> Iterator[None]:
    """Turn the errors of a download or of `from_pretrained` into one message that says how to name a model."""
    _refuse_adapter(source, setting)
    try:
        yield
    except UnknownQuantization as error:
        raise ForgewayError(
            f"cannot load the model {source!r}, because {error}. Set {setting} to an unquantized checkpoint of it, "
            "or to one in FP8 or MXFP4"
        ) from None
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ForgewayError(
            f"cannot load the model {source!r}: {reason}. Set {setting} to a Hugging Face name that this "
            "machine can download, or to a folder that holds the model; a gated model needs HF_TOKEN"
        ) from None


def _refuse_adapter(source: str, setting: str) -> None:
    """transformers would load it on top of its base, which neither the engines nor the trainer can work with."""
    from huggingface_hub import try_to_load_from_cache

    is_adapter = False
    with suppress(OSError, ValueError):  # it is neither a folder nor a name on the Hub
        is_adapter = Path(source, _ADAPTER_CONFIG).is_file() or isinstance(
            try_to_load_from_cache(source, _ADAPTER_CONFIG), str
        )
    if is_adapter:
        raise ForgewayError(
            f"{source!r} is a LoRA adapter, and {setting} must be a whole model. To train on from it, start a new "
            "experiment with its base as `model` and its folder as train.init_from. To make a whole model of it, run "
            "`forgeway export weights --merge --to FOLDER` in the experiment that trained it, or use PEFT's "
            "merge_and_unload"
        )


def _weight_files(source: str, **options: Any) -> list[Path]:
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    for name in _WEIGHT_FILES:
        with suppress(OSError):
            path = str(cached_file(source, name, **options))
            paths = get_checkpoint_shard_files(source, path, **options)[0] if name.endswith(".json") else [path]
            return [Path(each) for each in paths]
    raise OSError(f"it has no {_WEIGHT_FILES[0]}, whole or in shards")


def local_first(load: Callable[..., Any], source: str, **options: Any) -> Any:
    with suppress(OSError, ValueError):
        return load(source, local_files_only=True, **options)
    return load(source, **options)
