"""What a model's config says about the ids and lengths that it can score, which a tiny self-check cannot find."""

import math
from dataclasses import dataclass

from transformers import PreTrainedConfig

from .forest import Forest


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    positions: float
    """The longest call. Static rotary embeddings have no limit."""
    rotary_switch: float
    """LongRoPE changes the frequencies of a whole forward once any of its positions reaches this."""

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Limits":
        rope = getattr(config, "rope_parameters", None) or {}
        ropes = [rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))]
        kinds = {each.get("rope_type"): each for each in ropes}
        # Past its limit, dynamic scaling depends on the forward's length and on those of earlier forwards.
        unbounded = bool(rope) and "dynamic" not in kinds
        positions = getattr(config, "max_position_embeddings", None) or 0
        switch = kinds.get("longrope", {}).get("original_max_position_embeddings", math.inf)
        return cls(config.vocab_size, math.inf if unbounded or positions <= 0 else positions, switch)

    def check(self, forest: Forest) -> None:
        highest = max(forest.ids.max(initial=0), forest.targets().max(initial=0))
        if highest >= self.vocabulary:
            raise ValueError(
                f"token id {highest} is outside the model's vocabulary of {self.vocabulary}; "
                "use the model's own tokenizer"
            )
        if forest.longest > self.positions:
            raise ValueError(
                f"a call of {forest.longest + 1} tokens is longer than the model's {self.positions} positions; "
                "shorten it, or use a model with a longer context"
            )

    def separate(self, forest: Forest) -> list[Forest]:
        """Forests whose calls may share a forward."""
        if forest.longest <= self.rotary_switch:
            return [forest]
        positions = forest.shape.positions
        return [
            forest.only(entry for entry in forest.entries if (positions[entry.last] >= self.rotary_switch) == long)
            for long in (True, False)
        ]
