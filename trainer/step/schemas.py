"""Training under a JSON schema: the engine sampled only among the tokens that it allowed, so those are what is scored.

Invariant: masks exist for one micro-batch at a time, on the host, and equal ones are held once.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from forgeway.hub.grammar import allowed_tokens

from ..tree import Forest
from ..tree.head import UNMASKED, Masks
from ..tree.linear_head import FORBIDDEN_LOGIT


def schema_masks(model: str, part: Forest) -> Masks | None:
    """The masks of the part's sampled tokens, over the vocabulary of `model`. None if no call has a schema."""
    calls_by_schema: dict[str, list[int]] = defaultdict(list)
    for number, entry in enumerate(part.entries):
        if entry.json_schema is not None:
            calls_by_schema[entry.json_schema].append(number)
    if not calls_by_schema:
        return None
    distinct: dict[bytes, int] = {}
    indices = [np.full(length, UNMASKED) for length in part.lengths]
    for schema, calls in calls_by_schema.items():
        masks = allowed_tokens(model, schema, (part.entries[call].targets.tolist() for call in calls))
        for call in calls:
            indices[call][:] = [distinct.setdefault(next(masks), len(distinct)) for _ in indices[call]]
    allowed = np.stack([np.frombuffer(mask, np.uint8) for mask in distinct])
    return Masks(torch.from_numpy(allowed), torch.from_numpy(np.concatenate(indices)))


def keeps_to_schema(part: Forest, logprobs: Tensor) -> list[bool]:
    """For each call, whether its masks allowed all of its tokens. If not, its engine had another grammar than ours."""
    if all(entry.json_schema is None for entry in part.entries):
        return [True] * len(part.entries)  # without making the host wait for the device
    is_forbidden = (logprobs < FORBIDDEN_LOGIT / 2).cpu().split(part.lengths)
    return [entry.json_schema is None or not own.any() for entry, own in zip(part.entries, is_forbidden, strict=True)]
