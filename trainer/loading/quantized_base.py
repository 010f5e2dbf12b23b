"""Full weights are written dequantized, and vLLM cannot swap them into a model that it loaded quantized.

It would round them to the quantized type and multiply them by the old scales. The built-in engine dequantizes too.
"""

from forgeway.errors import ForgewayError
from forgeway.hub import load_text_config
from forgeway.settings import Settings


def check_engines_can_swap(settings: Settings) -> None:
    if settings.engine.built_in:
        return
    train = settings.train
    if not train.lora_rank:
        _refuse_quantized(settings.model, "`model`", "Train an adapter (train.lora_rank above 0), or use")
    if train.draft_model:
        _refuse_quantized(train.draft_model, "train.draft_model", "Use")


def _refuse_quantized(source: str, setting: str, advice: str) -> None:
    if getattr(load_text_config(source, setting=setting), "quantization_config", None):
        raise ForgewayError(
            f"{source!r} is quantized, and vLLM cannot load its trained full weights, which are not. {advice} an "
            f"unquantized copy as {setting}, for the trainer and the engines. In an experiment whose `model` is this "
            "one, `forgeway export weights --version 0 --to FOLDER` writes such a copy"
        )
