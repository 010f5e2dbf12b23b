"""Where a multimodal wrapper keeps its text model. These are rules about names alone, and need no torch."""

import re
from collections.abc import Iterable

PEFT_PREFIX = "base_model.model."

KEY_MAPPING = {
    r"^model\.language_model\.": "model.",
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
"""From a wrapper's names to the text model's. Checkpoints are published in both layouts."""


def without_wrapper(names: Iterable[str]) -> dict[str, str]:
    """The text model's name for each of a model's or an adapter's tensors. Those of a wrapper's towers are left out."""
    renamed = {name: _text_name(name) for name in names}
    if all(name == text_name for name, text_name in renamed.items()):
        return renamed
    return {
        name: text_name
        for name, text_name in renamed.items()
        if name != text_name or name.removeprefix(PEFT_PREFIX).startswith("lm_head.")
    }


def _text_name(name: str) -> str:
    prefix = PEFT_PREFIX if name.startswith(PEFT_PREFIX) else ""
    name = name.removeprefix(prefix)
    for pattern, replacement in KEY_MAPPING.items():
        name = re.sub(pattern, replacement, name)
    return prefix + name
