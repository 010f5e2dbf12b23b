"""The one way to load a model's weights.

Invariant: a decoder is always a plain text model, also where the checkpoint wraps it with a vision or audio tower.
"""

from typing import Any, cast

from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from forgeway.errors import ForgewayError
from forgeway.hub import MODEL_SETTING, load_text_config, loading, local_first
from forgeway.hub.wrappers import KEY_MAPPING

from .quantized import take_quantization
from .reading import reading


def load_decoder(source: str, dtype: Any, *, setting: str = MODEL_SETTING, lazy: bool = False) -> PreTrainedModel:
    """Load a causal language model on the CPU. `dtype` is a `torch.dtype`, or "auto" for the checkpoint's own.

    A quantized checkpoint is dequantized. With `lazy`, the weights are left for `reading.take_reader` to read in shards.
    """
    config = load_text_config(source, setting=setting)
    options = {"config": config, "key_mapping": KEY_MAPPING}
    try:
        with loading(source, setting), reading(take_quantization(config), lazy=lazy):
            load = AutoModelForCausalLM.from_pretrained
            decoder, report = local_first(load, source, dtype=dtype, output_loading_info=True, **options)
    except (SafetensorError, RuntimeError) as error:
        raise ForgewayError(f"the weights of {source!r} are damaged ({error}); fetch or save them again") from None
    # transformers would only warn, and fill a missing weight with random numbers.
    if missing := report["missing_keys"]:
        raise ForgewayError(f"the weights of {source!r} lack {min(missing)}; use a whole checkpoint of a causal model")
    return cast(PreTrainedModel, decoder)
